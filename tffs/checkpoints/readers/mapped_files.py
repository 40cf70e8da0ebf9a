"""`load_tensors(mmap=True)`: tensors that are views of local files, which processes share."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy

from tffs.checkpoints.readers.files import Access, OpenFiles
from tffs.checkpoints.tensors.batch import ReadBatch, in_groups, view_of
from tffs.checkpoints.tensors.checked_region import CheckedRegion
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, read_entries
from tffs.checkpoints.tensors.patched_file import PatchedRegion
from tffs.checkpoints.tensors.strided import view_in
from tffs.checkpoints.tensors.zip_regions import SplitStorage
from tffs.core import Components
from tffs.core.read import LocalSnapshot, Snapshot
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import path_error
from tffs.formats.arrays import Array
from tffs.plugin import Stat

# Tensors that have checksums are read this much at a time to check them, and then let go.
_CHECK_BYTES = 32 << 20


_Hold = Callable[[], None]
"""Keeps a local copy from being evicted, for as long as it is alive."""


class _Mapping(mmap.mmap):
    hold: _Hold | None = None


class MappedFiles(OpenFiles):
    """Opens a remote file's local copy in its place. That is held for as long as it is mapped."""

    def __init__(self, core: Components) -> None:
        super().__init__(core, Access.MAPPED)
        self._memory: dict[Snapshot, Array] = {}
        self._copies: dict[Location, tuple[str, str, _Hold]] = {}  # With its path and version.

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        if location.store.is_local:
            return self._map(location, location.path, None)
        if location not in self._copies:
            if (stat := location.stat()).is_dir:
                raise path_error(IsADirectoryError, location.path)
            self._copy(location, {location: stat})
        path, version, hold = self._copies[location]
        file = self._map(location, path, hold)
        file.path, file.stat = location.path, replace(file.stat, version=version)
        return file

    def expect_shards(self, index: Location, shards: Sequence[Location]) -> None:
        """Copy them all at once, so that a model that cannot fit is refused before any download."""
        if shards and not index.store.is_local:
            stats = {}
            for shard, stat in zip(shards, self.tasks.map(Location.find, shards), strict=True):
                if stat is None or stat.is_dir:
                    self.open_named(shard, index.path)  # Raises, unless it has just appeared.
                else:
                    stats[shard] = stat
            self._copy(index, stats)

    def views(self, entries: Sequence[Entry], path: str) -> list[Array]:
        """An array for each entry. One that cannot be mapped is read into memory instead."""
        stored = [
            entry for entry in entries if isinstance(entry, StoredTensor) and _can_be_mapped(entry)
        ]
        batch = ReadBatch(self.tasks)
        for entry in stored:
            batch.want_pieces(entry.region, [])  # Running this finds where a zip's member starts.
        batch.run()
        checked = [e for e in stored if e.checksum or isinstance(e.region, CheckedRegion)]
        for group in in_groups(checked, lambda entry: entry.layout.nbytes, _CHECK_BYTES):
            read_entries(self.tasks, group, None)
        for region in {entry.region for entry in stored}:
            if isinstance(region, SplitStorage):
                region.check(
                    [view_of(self._memory[region.file][region.start :][: region.member.size])]
                )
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
        self._copies.clear()

    def _discard(self, location: Location, file: Snapshot) -> None:
        self._core.local_copies().discard(location, file.stat)

    def _copy(self, top: Location, stats: dict[Location, Stat]) -> None:
        paths, hold = self._core.local_copies().hold_files(self.tasks, top, stats)
        for (location, stat), path in zip(stats.items(), paths, strict=True):
            self._copies[location] = path, stat.version, hold

    def _map(self, location: Location, path: str, hold: _Hold | None) -> Snapshot:
        local = self._core.locate(path)
        file = LocalSnapshot(local, None, self._core.tasks.served, follow=False, may_stream=False)
        self.opened.append((location, file))
        if file.stat.size:
            memory = _Mapping(file.descriptor, file.stat.size, access=mmap.ACCESS_COPY)
            memory.hold = hold
            self._memory[file] = numpy.frombuffer(memory, numpy.uint8)
        return file


def _can_be_mapped(entry: StoredTensor) -> bool:
    is_as_stored = entry.region.is_seekable and not isinstance(entry.region, PatchedRegion)
    return is_as_stored and not entry.layout.swapped and entry.layout.nbytes > 0
