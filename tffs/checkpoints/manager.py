"""Numbered checkpoints in one directory. docs/stored-formats.md defines the layout."""

import contextlib
import json
import logging
import operator
import os
import re
import secrets
from collections import defaultdict
from typing import Any, Self

from tffs.checkpoints.background import BackgroundSave
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.reading import load_checkpoint
from tffs.checkpoints.storing import Contents, remove_quietly, write_file, write_small_file
from tffs.checkpoints.writing import pack_state
from tffs.core import FileSystem, components_of, filesystem_or_default, tree
from tffs.core.read import read_bytes, restart_on_change
from tffs.core.store import Location, PathLike
from tffs.errors import CorruptFileError, UnsupportedError, path_error
from tffs.formats.errors import Damaged, Refused, blaming
from tffs.formats.strict_json import parse_object

_VERSION = 1
_LARGEST_MANIFEST = 1 << 20
_MANIFEST = re.compile(r"step-(0|[1-9][0-9]*)\.tffs\.json")
_DATA = re.compile(r"step-(0|[1-9][0-9]*)\.[0-9a-f]{16}\.tffs\.safetensors")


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

    def save(
        self, step: int, state: Any, *, wait: bool = True, progress: ProgressOption = False
    ) -> None:
        """Save what `save_checkpoint` takes as `step`, which is replaced if it exists.

        First waits for the save before, and raises its failure. With `wait=False`, returns as
        soon as the state has been copied.
        """
        step = _whole_number(step, "step", 0)
        self.wait()
        contents = [pack_state(state, snapshot=not wait)]

        def work() -> None:
            self._commit(step, contents.pop(), progress)

        if wait:
            work()
        else:
            self._in_flight = BackgroundSave(f"step {step} in {self._directory.path!r}", work)

    def wait(self) -> None:
        """Return once no save is in flight. Raises its failure, once."""
        if (save := self._in_flight) is not None:
            save.wait()
            self._in_flight = None
            save.raise_failure()

    def steps(self) -> list[int]:
        """The whole steps in the store now, ascending."""
        return sorted(self._list()[0])

    def restore(
        self,
        step: int | None = None,
        *,
        framework: str | None = None,
        device: Any = None,
        progress: ProgressOption = False,
    ) -> tuple[int, Any]:
        """Load a step, by default the highest, as `load_checkpoint` does. Returns (step, state).

        Raises FileNotFoundError only if the store answers that there is no such step.
        """
        wanted = None if step is None else _whole_number(step, "step", 0)
        if (save := self._in_flight) is not None:
            save.wait()
        missing: list[str] = []

        def attempt() -> tuple[int, Any]:
            steps = self.steps()
            if not steps or (wanted is not None and wanted not in steps):
                what = "No checkpoint" if wanted is None else f"No step {wanted}"
                raise path_error(FileNotFoundError, self._directory.path, f"{what} has been saved")
            chosen = steps[-1] if wanted is None else wanted
            try:
                path = self._directory.child(self._data_name(chosen)).path
                return chosen, load_checkpoint(
                    path, framework=framework, device=device, progress=progress, fs=self._fs
                )
            except FileNotFoundError as error:
                cause = f"The step's file {error.filename!r} is missing"
                raise path_error(CorruptFileError, self._manifest(chosen).path, cause) from error

        def may_be_pruned(error: OSError) -> bool:
            """The saver may just have pruned or replaced the step, unless a file stays missing."""
            gone = error.__cause__
            if not isinstance(gone, FileNotFoundError) or gone.filename in missing:
                return False
            missing.append(gone.filename)
            return True

        return restart_on_change(attempt, may_be_pruned)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def __reduce__(self) -> Any:
        return _unpickle, (self._directory.path, self._keep, self._fs)

    def _commit(self, step: int, contents: Contents, progress: ProgressOption) -> None:
        name = f"step-{step}.{secrets.token_hex(8)}.tffs.safetensors"
        with reporting(progress, f"step {step}", contents.nbytes) as report:
            write_file(self._core.uploads, self._directory.child(name), contents, report)
        manifest = json.dumps({"version": _VERSION, "step": step, "file": name}) + "\n"
        replaced = []
        with contextlib.suppress(FileNotFoundError, CorruptFileError, UnsupportedError):
            replaced.append(self._data_name(step))
        write_small_file(self._core.uploads, self._manifest(step), manifest.encode())
        try:
            self._prune(step, replaced)
        except OSError as error:  # The step is saved, and the next save prunes again.
            logging.getLogger("tffs").warning("Could not delete old checkpoints: %s", error)

    def _prune(self, saved: int, unused: list[str]) -> None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        steps, data = self._list()
        old = set(sorted(steps)[: -self._keep] if self._keep else ()) - {saved}
        for step in sorted(old):
            try:
                self._data_name(step)
            except (CorruptFileError, UnsupportedError):  # Not ours, or not ours to judge.
                old.remove(step)
                data.pop(step, None)
            else:
                tree.remove_file(self._manifest(step))
        for step, names in data.items():
            if step in old or (step < saved and step not in steps):
                unused += names
            elif step < saved and len(names) > 1:
                in_use = self._data_name(step)
                unused += [name for name in names if name != in_use]
        remove_quietly(self._core.tasks, [self._directory.child(name) for name in set(unused)])

    def _list(self) -> tuple[set[int], dict[int, list[str]]]:
        """The steps that have a manifest, and the data files of any step."""
        steps, data = set(), defaultdict(list)
        try:
            entries = list(tree.children(self._directory, "step-"))
        except FileNotFoundError as error:
            self._check_store_exists(error)
            entries = []
        for name in (name for name, stat in entries if not stat.is_dir):
            if match := _MANIFEST.fullmatch(name):
                steps.add(int(match[1]))
            elif match := _DATA.fullmatch(name):
                data[int(match[1])].append(name)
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
