"""`load_tensors(mmap=True)`: tensors that are views of local files, which processes share."""

import mmap
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy

from tffs.checkpoints.archive import Files
from tffs.checkpoints.batch import Batch
from tffs.checkpoints.checked import CheckedRegion
from tffs.checkpoints.entries import Entry, Stored, read_entries
from tffs.checkpoints.frameworks import in_groups
from tffs.checkpoints.strided import view_in
from tffs.core import Components
from tffs.core.read import LocalSnapshot, Snapshot
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import path_error
from tffs.formats.arrays import Array

# Tensors that have checksums are read this much at a time to check them, and then let go.
_CHECK_BYTES = 32 << 20


class MappedFiles(Files):
    """Opens a remote file's local copy in its place. That is held for as long as it is mapped."""

    def __init__(self, core: Components) -> None:
        super().__init__(core.snapshots, core.tasks, None, None, may_guess=False)
        self._core = core
        self._memory: dict[Snapshot, Array] = {}

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        if location.store.is_local:
            return self._map(location, location.path)[0]
        if (stat := location.stat()).is_dir:
            raise path_error(IsADirectoryError, location.path)
        path, release = self._core.local_copies().hold_file(self.tasks, location, stat)
        try:
            file, memory = self._map(location, path)
        except BaseException:
            release()
            raise
        weakref.finalize(file if memory is None else memory, release).atexit = False
        file.path, file.stat = location.path, replace(file.stat, version=stat.version)
        return file

    def views(self, entries: Sequence[Entry], path: str) -> list[Array]:
        """An entry whose bytes are not its elements as they lie is read into memory instead."""
        stored = [entry for entry in entries if isinstance(entry, Stored) and _lies_plain(entry)]
        batch = Batch(self.tasks)
        for entry in stored:
            batch.want_pieces(entry.region, [])  # Which finds where a zip's member starts.
        batch.run()
        checked = [e for e in stored if e.checksum or isinstance(e.region, CheckedRegion)]
        for group in in_groups(checked, lambda entry: entry.layout.nbytes, _CHECK_BYTES):
            read_entries(self.tasks, group, None)
        arrays = {
            id(e): view_in(self._memory[e.region.file], e.layout, e.region.start + e.layout.offset)
            for e in stored
        }
        others = [entry for entry in entries if id(entry) not in arrays]
        if size := sum(entry.info.nbytes for entry in others):
            message = "%d bytes of %s cannot be mapped as they are stored, so they are not shared"
            log.warning(message, size, path)
        arrays |= zip(map(id, others), read_entries(self.tasks, others, None), strict=True)
        return [arrays[id(entry)] for entry in entries]

    def close(self) -> None:
        super().close()
        self._memory.clear()

    def _map(self, location: Location, path: str) -> tuple[Snapshot, mmap.mmap | None]:
        local = self._core.locate(path)
        file = LocalSnapshot(local, None, self._core.metrics, follow=False, may_stream=False)
        self.opened.append((location, file))
        if not file.stat.size:
            return file, None
        memory = mmap.mmap(file.descriptor, file.stat.size, access=mmap.ACCESS_COPY)
        self._memory[file] = numpy.frombuffer(memory, numpy.uint8)
        return file, memory


def _lies_plain(entry: Stored) -> bool:
    return entry.region.is_seekable and not entry.layout.swapped and entry.layout.nbytes > 0
