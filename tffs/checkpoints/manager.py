"""Numbered checkpoints in one directory. docs/stored-formats.md defines the layout."""

import contextlib
import math
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

from tffs.checkpoints.background import BackgroundSave
from tffs.checkpoints.frameworks import Destination
from tffs.checkpoints.group_saves import GroupSave, prepare_save, remove_rank_files
from tffs.checkpoints.packing import HostMemory, Packed
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.reading import checked_keys, read_state
from tffs.checkpoints.retention import Metrics, Retention, whole_number
from tffs.checkpoints.storing import cleaning_up, write_file, write_small_file
from tffs.checkpoints.torch_groups import ranks_of
from tffs.core import FileSystem, components_of, filesystem_or_default, tree
from tffs.core.read import read_bytes, restart_on_change
from tffs.core.runtime import log
from tffs.core.store import Location, PathLike
from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError, path_error
from tffs.formats import step_manifest
from tffs.formats.errors import blaming
from tffs.formats.step_manifest import Manifest
from tffs.plugin import Stat

# `follow` sleeps for a tenth of the time that it has waited so far, within these seconds.
_SHORTEST_POLL, _LONGEST_POLL = 0.1, 5.0

_ONE_SAVER = "Another process saves to this directory too. Pass group=, or give each its own"

# Data files whose manifest this process has yet to write. A signal handler's save must spare them.
_unfinished: set[str] = set()


class CheckpointManager:
    """Saves and restores the steps of one training run. One thread should save.

    A step exists once its manifest does, which is written last. So whenever a job dies, `restore`
    finds a whole step. Leaving a `with` block waits for the save in flight.

    Each save prunes the steps that no rule keeps, but never the highest. With no rule, all stay.

    Args:
        keep: Keep this many of the highest steps.
        keep_every: Keep each step that is a multiple of this.
        keep_best: Keep this many steps with the best value of the metric named `monitor`.
        mode: Whether the best is the "min" or the "max".
        group: A torch.distributed group. All of its ranks then call `save`, `wait` and `restore`,
            and any one of them may call the rest.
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
        group: Any = None,
        fs: FileSystem | None = None,
    ) -> None:
        self._retention = Retention(keep, keep_every, keep_best, monitor, mode)
        self._ranks = ranks_of(group, own=True)
        self._host_memory = HostMemory()
        self._fs = filesystem_or_default(fs)
        self._core = components_of(self._fs)
        self._directory = self._core.locate(directory)
        if self._directory.store.scheme == "file":  # A later chdir must not move the run.
            self._directory = self._core.locate(os.path.join(os.getcwd(), self._directory.path))
        self._in_flight: BackgroundSave | None = None
        self._seen: set[str] = set()  # Data files that this manager's saves wrote or listed.
        self._last_begun = ""  # The data file of its latest save.
        self._manifests: dict[int, Manifest] = {}  # As `_all_metrics` last read them.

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

        First waits for the save before. If that failed, this step is saved all the same, and then
        the failure is raised. With `wait=False`, returns as soon as the state has been copied.
        `metrics` maps names to numbers.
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
        return sorted(self._look()[0])

    def restore(
        self,
        step: int | None = None,
        *,
        keys: Iterable[str] | None = None,
        into: Any = None,
        skip_damaged: bool = False,
        framework: str | None = None,
        device: Any = None,
        progress: ProgressOption = False,
    ) -> tuple[int, Any]:
        """Load a step, by default the highest, as `load_checkpoint` does. Returns (step, state).

        Raises FileNotFoundError only if the store answers that there is no such step, and
        FileChangedError if a saver keeps pruning steps before they can be read.

        With `skip_damaged`, a damaged step gets a warning, and the one before it is tried. If none
        is sound, that is a CorruptFileError.
        """
        self._await_save()
        ranks, path = self._ranks, self._directory.path
        which = "the newest step" if step is None else f"step {step}"
        with ranks.call(f"restoring {which} of {path!r}{', or a sound one' * bool(skip_damaged)}"):
            wanted = None if step is None else whole_number(step, "step", 0)
            names, destination = checked_keys(keys), Destination(framework, device)

            def read(location: Location) -> Any:
                return read_state(self._core, ranks, location, names, into, destination, progress)

            def attempt() -> tuple[int, Any]:
                steps = ranks.from_first(self.steps)
                if not steps or (wanted is not None and wanted not in steps):
                    raise self._not_saved(wanted)
                for chosen in (n for n in reversed(steps) if wanted is None or n <= wanted):
                    try:
                        return chosen, self._read_step(chosen, read)
                    except CorruptFileError as error:
                        if not skip_damaged:
                            raise
                        log.warning("Skipped step %d of %s: %s", chosen, path, error)
                raise path_error(CorruptFileError, path, "Every step is damaged")

            return restart_on_change(attempt)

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
        if ranked := self._retention.ranked(self._all_metrics(*self._look())):
            return ranked[0]
        cause = f"No step has been saved with a number for the metric {monitor!r}"
        raise path_error(FileNotFoundError, self._directory.path, cause)

    def delete(self, step: int) -> None:
        """Delete a step, even a damaged one."""
        step = whole_number(step, "step", 0)
        self._await_save()
        steps, data = self._look()
        if step not in steps:
            raise self._not_saved(step)
        self._delete([step], data)

    def rewind(self, step: int) -> None:
        """Delete every step after `step`, so that the run can go on from there."""
        step = whole_number(step, "step", 0)
        self._await_save()
        steps, data = self._look()
        self._delete([later for later in steps if later > step], data)

    def follow(self, *, timeout: float | None = None) -> Iterator[int]:
        """Yield the steps that exist, lowest first, and then each one that is saved or replaced.

        Ends once it has waited `timeout` seconds for the next (None: never).
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more, not {timeout}")
        return self._follow(math.inf if timeout is None else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._host_memory.clear()

    def __reduce__(self) -> Any:
        if self._ranks.is_group:
            raise TypeError("A CheckpointManager cannot be pickled if it has a group")
        retention = vars(self._retention).copy()
        return _unpickle, (self._directory.path, retention.pop("keep"), self._fs, retention)

    def _await_save(self) -> None:
        """Its failure is left for `wait` or the next save to raise."""
        if (save := self._in_flight) is not None:
            save.wait()

    def _follow(self, timeout: float) -> Iterator[int]:
        given: dict[int, Stat] = {}
        since = time.monotonic()
        while True:
            steps = self._look()[0]  # For each step, as others may be pruned while it is used.
            if new := [step for step, stat in steps.items() if given.get(step) != stat]:
                step = min(new)
                given[step] = steps[step]
                yield step
                since = time.monotonic()
            elif (waited := time.monotonic() - since) < timeout:
                time.sleep(min(max(waited / 10, _SHORTEST_POLL), _LONGEST_POLL, timeout - waited))
            else:
                return

    def _read_step(self, step: int, read: Callable[[Location], Any]) -> Any:
        name = None
        try:
            name = self._ranks.from_first(lambda: self._read_manifest(step).file)
            return read(self._directory.child(name))
        except (FileNotFoundError, CorruptFileError) as error:
            manifest, is_missing = self._manifest(step).path, isinstance(error, FileNotFoundError)
            if name is None and not is_missing:
                raise
            if name is None or name != self._ranks.from_first(lambda: self._data_in_use(step)):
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
        with self._ranks.call(f"saving {description}"):
            step = whole_number(step, "step", 0)
            metrics = step_manifest.checked_metrics(metrics)
            group, packed = prepare_save(self._ranks, state, description)
            if not wait:
                packed, memory = packed.copied(self._host_memory)

        def work() -> None:
            with self._ranks.resumed(f"writing {description}"):
                self._save(step, packed, group, metrics, progress)
            if memory is not None:
                self._host_memory.give_back(memory)

        if wait:
            work()
        else:
            self._in_flight = BackgroundSave(description, work)

    def _save(
        self,
        step: int,
        packed: Packed,
        group: GroupSave | None,
        metrics: dict[str, float],
        progress: ProgressOption,
    ) -> None:
        """Every rank writes its data, and rank 0 does the rest."""
        core, is_first = self._core, not self._ranks.rank
        if is_first and not self._seen:  # What is there before the first save is not a rival's.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnsupportedError):
                self._seen.update(*self._list()[1].values())
        token = group.token if group else secrets.token_hex(8)
        name = step_manifest.data_name(step, token, by_ranks=group is not None)
        data_file = self._directory.child(name)
        self._seen.add(name)
        self._last_begun = name
        try:
            _unfinished.add(name)
            with reporting(progress, f"step {step}", packed.nbytes) as report:
                if group is None:
                    packed.write(core.tasks, partial(write_file, core.uploads, data_file), report)
                else:
                    folder = self._directory.child(name.removesuffix(".json"))
                    group.write(core, packed, folder, report)
                    if not is_first:
                        return
                    group.write_index(core, data_file, folder)
            replaced = {self._data_in_use(step)} - {""}
            manifest = step_manifest.build(step, Manifest(name, metrics))
            write_small_file(self._core.uploads, self._manifest(step), manifest)
        finally:
            _unfinished.discard(name)
        is_lost = False
        with cleaning_up():  # The step is saved, and the next save prunes again.
            spared = _unfinished.copy()
            steps, data = self._list()
            is_whole = name in data[step] and self._has_rank_files(name)
            is_lost = not is_whole and self._remove_if_broken(step)
            if not is_lost:
                if (data[step] | replaced) - self._seen:
                    log.warning(
                        "Step %d of %s was saved twice. %s", step, self._directory.path, _ONE_SAVER
                    )
                if self._last_begun == name:  # Or else a signal handler has saved since.
                    self._warn_of_later_steps(step, steps)
                self._seen.update(*data.values())
                self._prune(step, steps, {n: names - spared for n, names in data.items()}, replaced)
        if is_lost:
            cause = f"Step {step} was pruned while it was being saved. {_ONE_SAVER}"
            raise path_error(FileChangedError, self._directory.path, cause)

    def _warn_of_later_steps(self, step: int, steps: Collection[int]) -> None:
        if (highest := max(steps, default=step)) > step:
            log.warning(
                "Step %d of %s was saved below step %d, which restore() and pruning take for the "
                "newest. To go on from an earlier step, first call rewind() with it",
                step,
                self._directory.path,
                highest,
            )

    def _prune(
        self, saved: int, steps: Collection[int], data: dict[int, set[str]], unused: set[str]
    ) -> None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        retention = self._retention
        metrics = self._all_metrics(steps, data) if retention.keep_best else {}
        old = retention.unwanted(steps, metrics) - {saved}
        if old and metrics.get(saved) and not retention.ranked(metrics):
            log.warning(
                "keep_best keeps no step of %s: none has a number for %r. Step %d has %s",
                self._directory.path,
                retention.monitor,
                saved,
                metrics[saved],
            )
        to_read = old | {step for step in steps if step < saved and len(data.get(step, ())) > 1}
        in_use = dict(zip(to_read, self._core.tasks.map(self._data_in_use, to_read), strict=True))
        old = {step for step in old if in_use[step]}  # The others are not ours to judge.
        orphans = {
            step: names - {in_use.get(step)}
            for step, names in data.items()
            if in_use.get(step) or (step < saved and step not in steps)
        }
        self._remove(self._manifest(step).path for step in sorted(old))
        unused = unused.union((in_use[step] for step in old), *orphans.values())
        self._remove_data(unused)
        # An orphan may have got its manifest since the listing, if another process was saving it.
        suspects = [step for step, names in orphans.items() if names]
        if any(list(self._core.tasks.map(self._remove_if_broken, suspects))):
            log.warning(
                "A step of %s was pruned as it was saved. %s", self._directory.path, _ONE_SAVER
            )

    def _remove_if_broken(self, step: int) -> bool:
        """Unlist a step whose data is gone. Saver and pruner both check last, so one sees it."""
        name = self._data_in_use(step)
        if not name or (
            self._directory.child(name).find(fresh=True) and self._has_rank_files(name)
        ):
            return False
        self._remove([self._manifest(step).path])
        return True

    def _has_rank_files(self, name: str) -> bool:
        """Only the saver knows how many there should be. A pruner leaves none."""
        if not (folder := step_manifest.folder_of(name)):
            return True
        count = self._ranks.size if name == self._last_begun else 1
        with contextlib.suppress(FileNotFoundError):
            return len(list(tree.children(self._directory.child(folder), "rank-"))) >= count
        return False

    def _delete(self, steps: list[int], data: dict[int, set[str]]) -> None:
        self._remove(self._manifest(step).path for step in steps)
        self._remove_data({name for step in steps for name in data[step]} - _unfinished)

    def _remove_data(self, names: Collection[str]) -> None:
        self._remove(self._directory.child(name).path for name in names)
        folders = map(self._directory.child, filter(None, map(step_manifest.folder_of, names)))
        self._core.tasks.run_all(lambda _, folder: remove_rank_files(self._core, folder), folders)

    def _remove(self, paths: Iterable[str]) -> None:
        tree.remove_files(self._core.tasks, self._directory, list(paths))

    def _look(self) -> tuple[dict[int, Stat], defaultdict[int, set[str]]]:
        """Like `_list`, for a directory that may not exist yet, or that another is saving to."""
        try:
            steps, data = self._list()
        except FileNotFoundError as error:
            self._check_store_exists(error)
            return {}, defaultdict(set)
        if not steps and self._directory.store.plugin.real_directories:
            return self._list()  # A disk's listing can miss both a new step and the pruned one.
        return steps, data

    def _list(self) -> tuple[dict[int, Stat], defaultdict[int, set[str]]]:
        """The manifest of each step that has one, and the data files of any step."""
        steps, data = {}, defaultdict(set)
        entries = tree.children(self._directory, "step-")
        for name, stat in entries:
            if stat.is_dir:  # The ranks' files count as their index, which may never be written.
                if match := step_manifest.DATA_NAME.fullmatch(f"{name}.json"):
                    data[int(match[1])].add(match[0])
            elif match := step_manifest.NAME.fullmatch(name):
                steps[int(match[1])] = stat
            elif match := step_manifest.DATA_NAME.fullmatch(name):
                data[int(match[1])].add(name)
        return steps, data

    def _check_store_exists(self, error: FileNotFoundError) -> None:
        """A mistyped bucket must not pass for a run that has yet to start."""
        top = self._directory
        while (parent := top.parent()) is not None:
            top = parent
        if not top.store.plugin.real_directories and top.find(fresh=True) is None:
            raise path_error(OSError, self._directory.path, error.strerror) from error

    def _manifest(self, step: int) -> Location:
        return self._directory.child(f"step-{step}.tffs.json")

    def _not_saved(self, step: int | None) -> OSError:
        what = "No checkpoint" if step is None else f"No step {step}"
        return path_error(FileNotFoundError, self._directory.path, f"{what} has been saved")

    def _saved(self, step: int) -> Manifest:
        step = whole_number(step, "step", 0)
        self._await_save()
        try:
            return self._read_manifest(step)
        except FileNotFoundError as error:
            self._check_store_exists(error)
            raise self._not_saved(step) from None

    def _all_metrics(self, steps: Collection[int], data: dict[int, set[str]]) -> Metrics:
        """A manifest is read again only if its step's data has changed."""

        def read(step: int) -> Manifest | None:
            known = self._manifests.get(step)
            return known if known and data.get(step) == {known.file} else self._try_manifest(step)

        found = zip(steps, self._core.tasks.map(read, steps), strict=True)
        self._manifests = manifests = {step: manifest for step, manifest in found if manifest}
        return {step: manifest.metrics for step, manifest in manifests.items()}

    def _data_in_use(self, step: int) -> str:
        return manifest.file if (manifest := self._try_manifest(step)) else ""

    def _try_manifest(self, step: int) -> Manifest | None:
        """None if the step has no manifest that this process can read and understand."""
        with contextlib.suppress(
            FileNotFoundError, PermissionError, CorruptFileError, UnsupportedError
        ):
            return self._read_manifest(step)
        return None

    def _read_manifest(self, step: int) -> Manifest:
        location = self._manifest(step)
        location.invalidate()
        data = read_bytes(self._core.snapshots, location, 0, step_manifest.MAX_SIZE)
        with blaming(location.path):
            return step_manifest.parse(data, step)


def _unpickle(
    directory: str, keep: int | None, fs: FileSystem, options: dict[str, Any] | None = None
) -> CheckpointManager:
    return CheckpointManager(directory, keep=keep, fs=fs, **(options or {}))
