"""The files of a dataset, each fixed at the version that it had when the dataset was made."""

import contextlib
import hashlib
import os
import time
from functools import cached_property

from tffs.core import Components, FileSystem, components_of, filesystem_or_default
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location, as_text
from tffs.datasets.files.finder import Paths, Role, find_files, is_pattern
from tffs.errors import FileChangedError, path_error
from tffs.formats.urls import base_name, split_query
from tffs.plugin import Stat

# The kernel dates files by a clock that moves on at least this often.
_TICK_SECONDS = 0.011


class PinnedFiles:
    """A file is known by its number. Reading one that has changed raises FileChangedError."""

    def __init__(
        self,
        paths: Paths,
        fs: FileSystem | None,
        *,
        role: Role = "shards",
        keep_order: bool = False,
    ) -> None:
        # The default is settled here, so that its settings travel to spawned workers.
        self._fs = filesystem_or_default(fs)
        if not isinstance(paths, str | bytes | os.PathLike):
            paths = list(map(as_text, paths))
        found = find_files(self.core, paths, role=role, keep_order=keep_order)
        is_literal = isinstance(paths, list) and not any(map(is_pattern, paths))
        self._query = None if is_literal or role == "any" else (paths, keep_order)
        self.paths, self.sizes, self._versions = found.paths, found.sizes, found.versions
        is_relative = any(not path.startswith("/") and ":/" not in path for path in self.paths)
        self._directory = os.getcwd() if is_relative else ""
        self._change_times: dict[int, int] = {}

    @property
    def core(self) -> Components:
        return components_of(self._fs)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the base names and sizes only, so that it survives a move of the data."""
        digest = hashlib.sha256()
        for path, size in zip(self.paths, self.sizes, strict=True):
            digest.update(f"{size}/{base_name(path)}/".encode(errors="surrogatepass"))
        return digest.hexdigest()[:16]

    def as_released(self) -> "PinnedFiles":
        """Lists the files again by the rules of tffs 0.2, for a state that it saved."""
        if self._query is None:
            return self
        return PinnedFiles(self._query[0], self._fs, role="any", keep_order=self._query[1])

    def matching(self, fingerprint: object) -> "PinnedFiles":
        """These files, unless only `as_released` has the fingerprint of a saved state."""
        if fingerprint != self.fingerprint:
            with contextlib.suppress(OSError):  # Then the state is of other files.
                if (released := self.as_released()).fingerprint == fingerprint:
                    return released
        return self

    def locate(self, index: int) -> Location:
        store, path = self.core.locate(self.paths[index])
        return Location(
            store, os.path.join(self._directory, path) if store.scheme == "file" else path
        )

    def identity(self, index: int) -> tuple[str, int, str]:
        """The full path, size and version. A URL's query is left out, as it may be signed."""
        store, path = self.locate(index)
        size, version = self.sizes[index], self._versions[index]
        if store.scheme != "file":
            return split_query(path)[0], size, version
        if index not in self._change_times:
            self._change_times[index] = _change_time(path)
        return os.path.normpath(path), size, f"{version}-{self._change_times[index]:x}"

    def open(self, index: int, tasks: TaskGroup | None = None) -> Snapshot:
        """The file at its pinned version. Opening it makes no request."""
        location = self.locate(index)
        stat = Stat(self.sizes[index], 0, is_dir=False, version=self._versions[index])
        try:
            return self.core.snapshots.pin(location, stat=stat, tasks=tasks)
        except FileNotFoundError:
            raise path_error(FileChangedError, location.path, "The file was deleted") from None


def _change_time(path: str) -> int:
    """Unlike the time in a local file's version, no program can set this one back."""
    try:
        changed = os.stat(path).st_ctime_ns
    except FileNotFoundError:  # Reading it will say so.
        return 0
    # Until the clock moves on, another write would get the same time.
    if 0 <= (age := (time.time_ns() - changed) / 1e9) < _TICK_SECONDS:
        time.sleep(_TICK_SECONDS - age)
    return changed
