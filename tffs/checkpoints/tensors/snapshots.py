"""Wrappers of a Snapshot: for very many files, for many small reads, and for a part of a file."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tffs.core.read import (
    LocalSnapshot,
    Piece,
    ReadAhead,
    RemoteSnapshot,
    SequentialReaders,
    Snapshot,
    Snapshots,
)
from tffs.core.runtime import Bulk, Progress, TaskGroup
from tffs.core.store import Location
from tffs.errors import FileChangedError, path_error

# Reads this close count as sequential. It is the gap that one request reads through.
_NEAR = 128 << 10

# One tensor can take three reads in an .npz, and should still cost only its own bytes.
_EXACT_READS = 3


def descriptors_are_scarce(file: Snapshot) -> bool:
    """Whether half of the process's descriptors are in use. A new one is the lowest free."""
    return isinstance(file, LocalSnapshot) and 0 < os.sysconf("SC_OPEN_MAX") <= 2 * file.descriptor


class ReopeningSnapshot(Snapshot):
    """A local file that holds a descriptor only during a read, and so notices being replaced."""

    def __init__(self, file: Snapshot, location: Location, snapshots: Snapshots) -> None:
        self.path, self.stat, self.buffer_size = file.path, file.stat, file.buffer_size
        self._location = Location(location.store, os.path.realpath(location.path))
        self._snapshots = snapshots
        file.close()

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        with self._open() as file:
            return file.read_into(pieces, progress, bulk=bulk)

    def read(self, offset: int, length: int) -> bytes:
        with self._open() as file:
            return file.read(offset, length)

    def close(self) -> None:
        pass

    def _open(self) -> Snapshot:
        try:
            return self._snapshots.pin(self._location, stat=self.stat)
        except FileNotFoundError:
            raise path_error(FileChangedError, self.path, "The file was deleted") from None


class ReadAheadSnapshot(Snapshot):
    """Serves a run of small, neighbouring bulk reads as a file object would: from read-ahead.

    Threads may garble the counts, which only changes how much is fetched.
    """

    def __init__(self, file: RemoteSnapshot, readers: SequentialReaders) -> None:
        self.path, self.stat, self.buffer_size = file.path, file.stat, file.buffer_size
        self._file = file
        self._window = ReadAhead(file, readers, eager=False)
        self._end = self._run = 0

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        block_size = self._file.budget.block_size
        start = min((offset for offset, _ in pieces), default=0)
        end = max((offset + len(view) for offset, view in pieces), default=0)
        if start < end:
            is_small, is_near = end - start <= block_size, abs(start - self._end) <= _NEAR
            self._end, self._run = end, (self._run if is_near else 0) + 1 if is_small else 0
            if self._run > _EXACT_READS:
                self._window.advance(start // block_size, (end - 1) // block_size)
                bulk = None
            else:
                self._window.stop()
        return self._file.read_into(pieces, progress, bulk=bulk, tasks=tasks)

    def read(self, offset: int, length: int) -> bytes:
        return self._file.read(offset, length)

    def discard(self, offset: int, length: int) -> None:
        self._file.discard(offset, length)

    def close(self) -> None:
        self._window.stop()
        self._file.close()


class FileWindow(Snapshot):
    """A run of a file's bytes, as a file. Reads that lie within `held` make no request."""

    def __init__(self, file: Snapshot, start: int, size: int) -> None:
        self.path, self.stat, self.buffer_size = file.path, replace(file.stat, size=size), 0
        self.held: list[Piece] = []
        self._file = file
        self._start = start

    def read(self, offset: int, length: int) -> bytes:
        length = max(min(length, self.stat.size - offset), 0)
        held = self._held_at(offset, length)
        return self._file.read(self._start + offset, length) if held is None else bytes(held)

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        missing, done = [], 0
        for offset, view in pieces:
            if bulk and offset + len(view) > self.stat.size:
                raise ValueError(f"A piece lies outside the item: {self.path!r}")
            view = view[: max(self.stat.size - offset, 0)]
            if (held := self._held_at(offset, len(view))) is None:
                missing.append((self._start + offset, view))
            else:
                view[:] = held
                done += len(view)
        if progress is not None:
            progress(done)
        if missing:
            done += self._file.read_into(
                missing, progress, bulk=bulk, request_size=request_size, tasks=tasks
            )
        return done

    def close(self) -> None:
        pass

    def _held_at(self, offset: int, length: int) -> memoryview | None:
        for start, view in self.held:
            if start <= offset and offset + length <= start + len(view):
                return view[offset - start : offset - start + length]
        return None
