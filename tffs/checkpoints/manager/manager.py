"""Numbered checkpoints in one directory."""

import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from tffs.checkpoints.api.load import checked_keys
from tffs.checkpoints.distributed.process_groups import ranks_of
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest
from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.manager.background import BackgroundSave
from tffs.checkpoints.manager.delta_saver import DeltaSaver
from tffs.checkpoints.manager.following import follow_steps
from tffs.checkpoints.manager.retention import Retention, whole_number
from tffs.checkpoints.manager.step_files import StepFiles
from tffs.checkpoints.manager.step_saver import StepSaver
from tffs.checkpoints.progress import ProgressOption
from tffs.checkpoints.restore.differing import CopyChooser
from tffs.checkpoints.restore.matching import IntoOptions
from tffs.checkpoints.restore.state import restore_state
from tffs.checkpoints.save.prepare import prepare_save
from tffs.checkpoints.save.state_file import HostMemory
from tffs.core import FileSystem, components_of, filesystem_or_default
from tffs.core.read import restart_on_change
from tffs.core.runtime import log
from tffs.core.store import Location, PathLike
from tffs.errors import CorruptFileError, FileChangedError, path_error

# A load opens this many files at worst, and a manifest names them.
_MOST_DELTAS = 1000


class CheckpointManager:
    """Saves and restores the steps of one training run. One thread should save.

    A step exists once its manifest does, which is written last. So whenever a job dies, `restore`
    finds a whole step. Leaving a `with` block waits for the save in flight.

    Each save prunes the steps that no rule keeps, but never the highest. With no rule, all stay.

    Args:
        keep: Keep this many of the highest steps.
        keep_every: Keep each step that is a multiple of this.
        keep_best: Keep this many steps with the best value of the metric named `monitor`. Of
            equals the earliest is best, and NaN never is. Until a step has a value, none is pruned.
        mode: Whether the best is the "min" or the "max".
        deltas: So many steps in a row may store only what changed since the step before. For that,
            a copy of the state stays on the host until the `with` block ends.
        group: A torch.distributed group. All of its ranks then call `save`, `wait` and `restore`,
            and any one of them may call the rest. Such a manager does not pickle, and a signal
            handler may not save during its `wait=True` save.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        monitor: str | None = None,
        mode: str = "min",
        deltas: int = 0,
        group: Any = None,
        fs: FileSystem | None = None,
    ) -> None:
        self._retention = Retention(keep, keep_every, keep_best, monitor, mode)
        self._deltas = whole_number(deltas, "deltas", 0)
        if self._deltas > _MOST_DELTAS:
            raise ValueError(f"deltas must be at most {_MOST_DELTAS}, not {deltas}")
        self._ranks = ranks_of(group, own=True)
        self._host_memory = HostMemory()
        self._fs = filesystem_or_default(fs)
        self._core = components_of(self._fs)
        self._directory = self._core.locate(directory)
        if self._directory.store.scheme == "file":  # A later chdir must not move the run.
            self._directory = self._core.locate(os.path.join(os.getcwd(), self._directory.path))
        if self._ranks.is_group:  # This sets the client up, with no request, before training waits.
            self._directory.store.name_of(self._directory.path)
        self._in_flight: BackgroundSave | None = None
        self._files = StepFiles(self._core, self._directory)
        self._saver = StepSaver(self._core, self._files, self._retention, self._ranks)
        self._delta_saver = DeltaSaver(self._core.tasks, self._saver, self._ranks, self._deltas)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        wait: bool = True,
        progress: ProgressOption = False,
    ) -> None:
        """Save what `save_checkpoint` takes as `step`, which is replaced if it exists.

        Raises FileExistsError if there is a later step, which `rewind` would delete, and
        FileChangedError if another process saves the same step.

        First waits for the save before. If that failed, this step is saved all the same, and then
        the failure is raised. With `wait=False`, returns as soon as the state has been copied.
        The copy's memory is reused until the `with` block ends, and the interpreter's exit waits
        for the save. `metrics` maps names to numbers. In a group, each comes from the lowest rank
        that passes it.
        """
        if (earlier := self._in_flight) is None:
            self._start(step, state, metrics, wait, progress)
            return
        earlier.wait()
        try:
            self._start(step, state, metrics, wait, progress)
        except Exception as error:
            self._in_flight = None
            earlier.raise_failure(f"The save of step {step} failed too: {error}")
            raise
        if self._in_flight is earlier:
            self._in_flight = None
        earlier.raise_failure(f"Step {step} is {'saved' if wait else 'being saved'} all the same")

    def wait(self) -> None:
        """Return once no save is in flight. Raises its failure, once."""
        if (save := self._in_flight) is not None:
            save.wait()
            self._in_flight = None
            save.raise_failure()

    def steps(self) -> list[int]:
        """The whole steps in the store now, ascending."""
        return sorted(self._files.look().steps)

    def restore(
        self,
        step: int | None = None,
        *,
        keys: Iterable[str] | None = None,
        into: Any = None,
        since: int | None = None,
        strict: bool = True,
        cast: bool = False,
        differing: str = "error",
        skip_damaged: bool = False,
        framework: str | None = None,
        device: Any = None,
        progress: ProgressOption = False,
    ) -> tuple[int, Any]:
        """Load a step, by default the highest, as `load_checkpoint` does. Returns (step, state).

        Raises FileNotFoundError only if the store answers that there is no such step, and
        FileChangedError if a saver keeps pruning steps before they can be read, or prunes the one
        that `into` was being filled from.

        `since` is the step that `into` holds. Only what it lacks is then fetched, and all of that
        before anything is changed. The result is right even if it holds something else.

        With `skip_damaged`, a damaged step gets a warning, and the one before it is tried. If none
        is sound, that is a CorruptFileError. The next save unlists the skipped steps above it.
        """
        self._await_save()
        ranks, path = self._ranks, self._directory.path
        which = "the newest step" if step is None else f"step {step}"
        how = ", or a sound one" * bool(skip_damaged) + ", with since=" * (since is not None)
        with ranks.call(f"restoring {which} of {path!r}{how}"):
            held = None if since is None else whole_number(since, "since", 0)
            if held is not None and into is None:
                raise ValueError("since= needs into=, the state that holds that step")
            wanted = None if step is None else whole_number(step, "step", 0)
            options = IntoOptions(checked_keys(keys), strict, cast)
            destination, copies = Destination(framework, device), CopyChooser(differing, ranks)
            begun: list[Location] = []
            # A step that is named is tried with no listing, whose cost grows with the run.
            unlisted = [] if wanted is None or skip_damaged else [[wanted]]

            def read(location: Location) -> Any:
                begun.append(location)
                return restore_state(
                    self._core, ranks, location, into, options, destination, progress, copies, held
                )

            def attempt() -> tuple[int, Any]:
                steps = unlisted.pop() if unlisted else ranks.from_first(self.steps)
                if not steps or (wanted is not None and wanted not in steps):
                    raise self._not_saved(wanted)
                for chosen in (n for n in reversed(steps) if wanted is None or n <= wanted):
                    try:
                        return chosen, self._read_step(chosen, read)
                    except CorruptFileError as error:
                        self._delta_saver.clear()  # The next step must not be made from it.
                        if not skip_damaged:
                            raise
                        self._saver.damaged.add(chosen)
                        log.warning("Skipped step %d of %s: %s", chosen, path, error)
                raise path_error(CorruptFileError, path, "Every step is damaged")

            try:
                return restart_on_change(attempt)
            except FileNotFoundError as error:
                if into is None or held is not None or not begun:
                    raise
                # A caller would take "no such step" to mean that its tensors are untouched.
                cause = "The step was pruned while it was being read, so into= is partly filled"
                raise path_error(FileChangedError, begun[-1].path, cause) from error

    def path(self, step: int) -> str:
        """The step's path for `load_checkpoint`, `open_tensors` and the command line."""
        return self._directory.child(self._saved(step).file).path

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that the step was saved with."""
        return self._saved(step).metrics

    def best(self) -> int:
        """The step with the best value of `monitor`. FileNotFoundError if no step has a value."""
        if (monitor := self._retention.monitor) is None:
            raise ValueError("best() needs a CheckpointManager that was made with monitor=")
        self._await_save()
        if ranked := self._retention.ranked(self._files.all_metrics(self._files.look())):
            return ranked[0]
        cause = f"No step has been saved with a number for the metric {monitor!r}"
        raise path_error(FileNotFoundError, self._directory.path, cause)

    def delete(self, step: int) -> None:
        """Delete a step, even a damaged one."""
        step = whole_number(step, "step", 0)
        self._await_save()
        listing = self._files.look()
        if step not in listing.steps:
            raise self._not_saved(step)
        self._saver.delete([step], listing)

    def rewind(self, step: int) -> None:
        """Delete every step after `step`, so that the run can go on from there."""
        step = whole_number(step, "step", 0)
        self._await_save()
        listing = self._files.look()
        self._saver.delete([later for later in listing.steps if later > step], listing)

    def follow(self, *, latest: bool = False, timeout: float | None = None) -> Iterator[int]:
        """Yield the steps that exist, lowest first, and then each one that is saved or replaced.

        Polls every 0.1 to 5 s, and skips a step that is pruned before its turn. With `latest`,
        yields only the highest step each time, and polls at least every 0.25 s. Ends once it has
        waited `timeout` seconds for the next (None: never).
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more, not {timeout}")
        timeout = math.inf if timeout is None else timeout
        return follow_steps(self._files, latest=latest, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._host_memory.clear()
            self._delta_saver.clear()

    def __reduce__(self) -> Any:
        if self._ranks.is_group:
            raise TypeError("A CheckpointManager cannot be pickled if it has a group")
        options = {**vars(self._retention), "deltas": self._deltas, "fs": self._fs}
        return partial(CheckpointManager, self._directory.path, **options), ()

    def _await_save(self) -> None:
        """Wait for the save in flight. Its failure is left for `wait` or the next save to raise."""
        if (save := self._in_flight) is not None:
            save.wait()

    def _read_step(self, step: int, read: Callable[[Location], Any]) -> Any:
        name, files = None, self._files
        try:
            name = self._ranks.from_first(lambda: files.read_manifest(step).file)
            return read(self._directory.child(name))
        except (FileNotFoundError, CorruptFileError) as error:
            manifest, is_missing = files.manifest(step).path, isinstance(error, FileNotFoundError)
            if name is None and not is_missing:
                raise
            if name is None or name != self._ranks.from_first(lambda: files.data_in_use(step)):
                cause = "The step was pruned or replaced while it was being read"
                raise path_error(FileChangedError, manifest, cause) from error
            if not is_missing:
                raise
            cause = f"The step's file {error.filename!r} is missing"
            raise path_error(CorruptFileError, manifest, cause) from error

    def _start(
        self, step: int, state: Any, metrics: Any, wait: bool, progress: ProgressOption
    ) -> None:
        description, memory = f"step {step} in {self._directory.path!r}", None
        with self._ranks.call(f"saving {description}", wait=False):
            step = whole_number(step, "step", 0)
            metrics = step_manifest.checked_metrics(metrics)
            group, file = prepare_save(self._core.tasks, self._ranks, state)
            if not wait:
                file, memory = file.copied(self._host_memory)

        def work() -> None:
            with self._ranks.resumed(f"writing {description}"):
                # Here, so that training waits for no other rank's copy.
                merged = self._ranks.decide(metrics, lambda each: dict(ChainMap(*each)))
                saver = self._delta_saver if self._deltas else self._saver
                saver.save(step, file, group, merged, progress)
            if memory is not None:
                self._host_memory.give_back(memory)

        if wait:
            work()
        else:
            self._in_flight = BackgroundSave(description, work)

    def _not_saved(self, step: int | None) -> OSError:
        what = "No checkpoint" if step is None else f"No step {step}"
        return path_error(FileNotFoundError, self._directory.path, f"{what} has been saved")

    def _saved(self, step: int) -> StepManifest:
        step = whole_number(step, "step", 0)
        self._await_save()
        try:
            return self._files.read_manifest(step)
        except FileNotFoundError as error:
            self._files.check_store_exists(error)
            raise self._not_saved(step) from None
