"""The files of a dataset, each fixed at the version that it had when the dataset was made."""

import hashlib
import os
from functools import cached_property

from tffs.core import Components, FileSystem, components_of, filesystem_or_default
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.datasets.files.finder import Paths, find_files
from tffs.errors import FileChangedError, path_error
from tffs.formats.urls import base_name, split_query
from tffs.plugin import Stat


class PinnedFiles:
    """A file is known by its number. Reading one that has changed raises FileChangedError."""

    def __init__(self, paths: Paths, fs: FileSystem | None, *, keep_order: bool = False) -> None:
        # The default is settled here, so that its settings travel to spawned workers.
        self._fs = filesystem_or_default(fs)
        found = find_files(self.core, paths, keep_order=keep_order)
        self.paths, self.sizes, self._versions = found.paths, found.sizes, found.versions
        is_relative = any(not path.startswith("/") and ":/" not in path for path in self.paths)
        self._directory = os.getcwd() if is_relative else ""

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

    def locate(self, index: int) -> Location:
        store, path = self.core.locate(self.paths[index])
        return Location(
            store, os.path.join(self._directory, path) if store.scheme == "file" else path
        )

    def identity(self, index: int) -> tuple[str, int, str]:
        """The full path, size and version. A URL's query is left out, as it may be signed."""
        store, path = self.locate(index)
        path = os.path.normpath(path) if store.scheme == "file" else split_query(path)[0]
        return path, self.sizes[index], self._versions[index]

    def open(self, index: int, tasks: TaskGroup | None = None) -> Snapshot:
        """The file at its pinned version. Opening it makes no request."""
        location = self.locate(index)
        stat = Stat(self.sizes[index], 0, is_dir=False, version=self._versions[index])
        try:
            return self.core.snapshots.pin(location, stat=stat, tasks=tasks)
        except FileNotFoundError:
            raise path_error(FileChangedError, location.path, "The file was deleted") from None
