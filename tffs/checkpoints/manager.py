"""Numbered checkpoints in one directory. docs/stored-formats.md defines the layout."""

import contextlib
import json
import operator
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Self

from tffs.checkpoints.background import BackgroundSave
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.reading import load_checkpoint
from tffs.checkpoints.storing import Contents, cleaning_up, write_file, write_small_file
from tffs.checkpoints.writing import pack_state
from tffs.core import FileSystem, components_of, filesystem_or_default, tree
from tffs.core.read import read_bytes, restart_on_change
from tffs.core.runtime import log
from tffs.core.store import Location, PathLike
from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError, path_error
from tffs.formats.errors import Damaged, Refused, blaming
from tffs.formats.strict_json import parse_object

_VERSION = 1
_LARGEST_MANIFEST = 1 << 20
_MANIFEST = re.compile(r"step-(0|[1-9][0-9]*)\.tffs\.json")
_DATA = re.compile(r"step-(0|[1-9][0-9]*)\.[0-9a-f]{16}\.tffs\.safetensors")

_ONE_SAVER = "Another process saves to this directory too. Save from one rank, or give each its own"

# Data files whose manifest this process has yet to write. A signal handler's save must spare them.
_unfinished: set[str] = set()


class CheckpointManager:
    """Saves and restores the steps of one training run. One thread of one process should save.

    A step exists once its manifest does, which is written last. So whenever a job dies, `restore`
    finds a whole step. Leaving a `with` block waits for the save in flight.

    Args:
        keep: How many of the highest steps to keep after each save (None: all).
    """

    def __init__(
        self, directory: PathLike, *, keep: int | None = None, fs: FileSystem | None = None
    ) -> None:
        self._keep = None if keep is None else _whole_number(keep, "keep", 1)
        self._fs = filesystem_or_default(fs)
        self._core = components_of(self._fs)
        self._directory = self._core.locate(directory)
        if self._directory.store.scheme == "file":  # A later chdir must not move the run.
            self._directory = self._core.locate(os.path.join(os.getcwd(), self._directory.path))
        self._in_flight: BackgroundSave | None = None
        self._seen: set[str] = set()  # Data files that this manager's saves wrote or listed.

    def save(
        self, step: int, state: Any, *, wait: bool = True, progress: ProgressOption = False
    ) -> None:
        """Save what `save_checkpoint` takes as `step`, which is replaced if it exists.

        First waits for the save before. If that failed, this step is saved all the same, and then
        the failure is raised. With `wait=False`, returns as soon as the state has been copied.
        """
        step = _whole_number(step, "step", 0)
        if (earlier := self._in_flight) is None:
            self._start(step, state, wait, progress)
            return
        earlier.wait()
        try:
            self._start(step, state, wait, progress)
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
        try:
            steps = self._list()[0]
        except FileNotFoundError as error:
            self._check_store_exists(error)
            return []
        if not steps and self._directory.store.plugin.real_directories:
            steps = self._list()[0]  # A disk's listing can miss both a new step and the pruned one.
        return sorted(steps)

    def restore(
        self,
        step: int | None = None,
        *,
        framework: str | None = None,
        device: Any = None,
        progress: ProgressOption = False,
    ) -> tuple[int, Any]:
        """Load a step, by default the highest, as `load_checkpoint` does. Returns (step, state).

        Raises FileNotFoundError only if the store answers that there is no such step, and
        FileChangedError if a saver keeps pruning steps before they can be read.
        """
        wanted = None if step is None else _whole_number(step, "step", 0)
        if (save := self._in_flight) is not None:
            save.wait()

        def attempt() -> tuple[int, Any]:
            steps = self.steps()
            if not steps or (wanted is not None and wanted not in steps):
                what = "No checkpoint" if wanted is None else f"No step {wanted}"
                raise path_error(FileNotFoundError, self._directory.path, f"{what} has been saved")
            chosen = steps[-1] if wanted is None else wanted
            name = None
            try:
                name = self._data_name(chosen)
                path = self._directory.child(name).path
                return chosen, load_checkpoint(
                    path, framework=framework, device=device, progress=progress, fs=self._fs
                )
            except FileNotFoundError as error:
                manifest = self._manifest(chosen).path
                if name is None or name != self._data_in_use(chosen):
                    cause = "The step was pruned or replaced while it was being read"
                    raise path_error(FileChangedError, manifest, cause) from error
                cause = f"The step's file {error.filename!r} is missing"
                raise path_error(CorruptFileError, manifest, cause) from error

        return restart_on_change(attempt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __reduce__(self) -> Any:
        return _unpickle, (self._directory.path, self._keep, self._fs)

    def _start(self, step: int, state: Any, wait: bool, progress: ProgressOption) -> None:
        contents = [pack_state(state, snapshot=not wait)]

        def work() -> None:
            self._save(step, contents.pop(), progress)

        if wait:
            work()
        else:
            self._in_flight = BackgroundSave(f"step {step} in {self._directory.path!r}", work)

    def _save(self, step: int, contents: Contents, progress: ProgressOption) -> None:
        if not self._seen:  # What is there before the first save is not a rival's.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnsupportedError):
                self._seen.update(*self._list()[1].values())
        name = f"step-{step}.{secrets.token_hex(8)}.tffs.safetensors"
        self._seen.add(name)
        try:
            _unfinished.add(name)
            with reporting(progress, f"step {step}", contents.nbytes) as report:
                write_file(self._core.uploads, self._directory.child(name), contents, report)
            replaced = {self._data_in_use(step)} - {""}
            manifest = json.dumps({"version": _VERSION, "step": step, "file": name}) + "\n"
            write_small_file(self._core.uploads, self._manifest(step), manifest.encode())
        finally:
            _unfinished.discard(name)
        is_lost = False
        with cleaning_up():  # The step is saved, and the next save prunes again.
            spared = _unfinished.copy()
            steps, data = self._list()
            is_lost = name not in data[step] and self._remove_if_broken(step)
            if not is_lost:
                if (data[step] | replaced) - self._seen:
                    log.warning(
                        "Step %d of %s was saved twice. %s", step, self._directory.path, _ONE_SAVER
                    )
                self._seen.update(*data.values())
                self._prune(step, steps, {n: names - spared for n, names in data.items()}, replaced)
        if is_lost:
            cause = f"Step {step} was pruned while it was being saved. {_ONE_SAVER}"
            raise path_error(FileChangedError, self._directory.path, cause)

    def _prune(
        self, saved: int, steps: set[int], data: dict[int, set[str]], unused: set[str]
    ) -> None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        old = set(sorted(steps)[: -self._keep] if self._keep else ()) - {saved}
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
        self._remove(self._directory.child(name).path for name in unused)
        # An orphan may have got its manifest since the listing, if another process was saving it.
        suspects = [step for step, names in orphans.items() if names]
        if any(list(self._core.tasks.map(self._remove_if_broken, suspects))):
            log.warning(
                "A step of %s was pruned as it was saved. %s", self._directory.path, _ONE_SAVER
            )

    def _remove_if_broken(self, step: int) -> bool:
        """Unlist a step whose data is gone. Saver and pruner both check last, so one sees it."""
        name = self._data_in_use(step)
        if not name or self._directory.child(name).find(fresh=True) is not None:
            return False
        self._remove([self._manifest(step).path])
        return True

    def _remove(self, paths: Iterable[str]) -> None:
        tree.remove_files(self._core.tasks, self._directory, list(paths))

    def _list(self) -> tuple[set[int], defaultdict[int, set[str]]]:
        """The steps that have a manifest, and the data files of any step."""
        steps, data = set(), defaultdict(set)
        entries = tree.children(self._directory, "step-")
        for name in (name for name, stat in entries if not stat.is_dir):
            if match := _MANIFEST.fullmatch(name):
                steps.add(int(match[1]))
            elif match := _DATA.fullmatch(name):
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

    def _data_in_use(self, step: int) -> str:
        """Empty if the step has no manifest that this process can read and understand."""
        with contextlib.suppress(
            FileNotFoundError, PermissionError, CorruptFileError, UnsupportedError
        ):
            return self._data_name(step)
        return ""

    def _data_name(self, step: int) -> str:
        location = self._manifest(step)
        location.invalidate()
        data = read_bytes(self._core.snapshots, location, 0, _LARGEST_MANIFEST)
        with blaming(location.path):
            manifest = parse_object(data, "The manifest")
            version, name = manifest.get("version"), manifest.get("file")
            if type(version) is int and version > _VERSION:
                raise Refused(
                    f"The manifest is in format version {version}, which needs a newer tffs"
                )
            match = _DATA.fullmatch(name) if isinstance(name, str) else None
            if version != _VERSION or match is None or int(match[1]) != step:
                raise Damaged(f"The manifest does not name a data file of step {step}")
        return match[0]


def _whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number


def _unpickle(directory: str, keep: int | None, fs: FileSystem) -> CheckpointManager:
    return CheckpointManager(directory, keep=keep, fs=fs)
