"""Binary file objects for reading."""

import io
import operator
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tffs._interpreter.forks import repair_after_fork
from tffs.core.read.local import LocalSnapshot
from tffs.core.read.pinning import Snapshots, restart_on_change
from tffs.core.read.readahead import ReadAhead, SequentialReaders
from tffs.core.read.remote import RemoteSnapshot
from tffs.core.read.snapshot import Snapshot
from tffs.core.runtime import byte_view
from tffs.core.store import Location
from tffs.errors import FileChangedError, UnsupportedError, path_error

Result = TypeVar("Result")

# Reads of this size skip the file object's own buffer.
_DIRECT_SIZE = 2048

# A read above this size asks again for what the buffer holds, to save copying all the rest.
_LARGEST_JOIN = 4 << 20


class Reader(io.BufferedIOBase):
    """A position and a small buffer over a snapshot. Threads and forked children may share it."""

    # Python looks up the other attributes of an `io` class several times more slowly.
    __slots__ = (
        "_buffer",
        "_buffer_start",
        "_direct_size",
        "_lock",
        "_open",
        "_pinned",
        "_position",
    )

    mode = "rb"

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self.name = name
        self._snapshot = snapshot
        self._lock = threading.RLock()
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._direct_size = _DIRECT_SIZE
        self._open = True
        self._pinned = True  # False while the file may still move on to a newer version.
        repair_after_fork(self)

    def readable(self) -> bool:
        self._check_open()
        return True

    seekable = readable

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if whence == 0 and type(offset) is int and offset >= 0 and self._open:
            self._position = offset
            return offset
        offset = operator.index(offset)
        with self._lock:
            self._check_open()
            if whence == os.SEEK_CUR:
                offset += self._position
            elif whence == os.SEEK_END:
                offset += self._size()
            elif whence != os.SEEK_SET:
                raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}: {self.name!r}")
            if offset < 0:
                raise path_error(UnsupportedError, self.name, "Cannot seek before the start")
            self._position = offset
            return offset

    def read(self, size: int | None = -1, /) -> bytes:
        size = _as_limit(size)
        with self._lock:
            start = self._position - self._buffer_start
            if start >= 0 and start + size <= len(self._buffer) and self._open:
                self._position += size
                return self._buffer[start : start + size]
            self._check_open()
            if not self._pinned:  # The loop below may fetch twice, and both must be one version.
                return self._first_read(lambda: self.read(size))
            data = self._buffer[start:] if start >= 0 and size <= _LARGEST_JOIN else b""
            position = self._position + len(data)
            while len(data) < size:
                left = size - len(data)
                if left >= self._direct_size:
                    data += self._read_at(position, left)
                    break
                more = self._refill(position)[:left]
                if not more:
                    break
                data += more
                position += len(more)
            self._position += len(data)
            return data

    def read1(self, size: int | None = -1, /) -> bytes:
        size = _as_limit(size)
        with self._lock:
            # A text file would follow a short first read with another, which could not restart.
            if size < sys.maxsize and (size >= self._snapshot.buffer_size or not self._pinned):
                return self.read(size)
            start = self._buffered()
            data = self._buffer[start : start + size]
            self._position += len(data)
            return data

    def peek(self, size: int = 0, /) -> bytes:
        with self._lock:
            start = self._buffered()
            return self._buffer[start:]

    def readinto(self, buffer: Any, /) -> int:
        view = byte_view(buffer, writable=True)
        with self._lock:
            if len(view) < self._direct_size:
                data = self.read(len(view))
                view[: len(data)] = data
                return len(data)
            self._check_open()
            count = self._read_into_at(self._position, view)
            self._position += count
            return count

    def readline(self, size: int | None = -1, /) -> bytes:
        left = _as_limit(size)
        with self._lock:
            if not self._pinned:
                return self._first_read(lambda: self.readline(size))
            origin = self._position
            parts = []
            try:
                while True:
                    start = self._buffered()
                    end = self._buffer.find(b"\n", start) + 1
                    part = self._buffer[start : min(end or len(self._buffer), start + left)]
                    self._position += len(part)
                    left -= len(part)
                    parts.append(part)
                    if end or not part or not left:
                        return b"".join(parts)
            except BaseException:
                self._position = origin  # So that another try gets the whole line.
                raise

    def readlines(self, hint: int = -1, /) -> list[bytes]:
        with self._lock:
            origin = self._position

            def read() -> list[bytes]:
                self._position = origin
                return io.BufferedIOBase.readlines(self, hint)

            return read() if self._pinned else self._first_read(read)

    def close(self) -> None:
        with self._lock:
            self._open = False
            self._buffer = b""
            self._snapshot.close()
            super().close()

    def __del__(self) -> None:
        """Take no locks during garbage collection: a descriptor closes by itself."""

    def __repr__(self) -> str:
        return f"<tffs file {self.name!r}, mode 'rb'>"

    def _buffered(self) -> int:
        """Where the position is in the buffer, which is first refilled if need be."""
        start = self._position - self._buffer_start
        if 0 <= start < len(self._buffer):
            return start
        self._check_open()
        self._refill(self._position)
        return 0

    def _refill(self, position: int) -> bytes:
        # Ending on a multiple of the buffer's size keeps a small read within one block.
        size = self._snapshot.buffer_size
        data = self._read_at(position, size - position % size)
        self._buffer, self._buffer_start = data, position
        return data

    def _read_at(self, position: int, size: int) -> bytes:
        return self._snapshot.read(position, size)

    def _read_into_at(self, position: int, view: memoryview) -> int:
        return self._snapshot.read_into([(position, view)])

    def _first_read(self, read: Callable[[], Result]) -> Result:
        try:
            self._pinned = True
            return restart_on_change(read, self._follow_change)
        except BaseException:
            self._pinned, self._buffer = False, b""
            raise

    def _follow_change(self, error: OSError) -> bool:
        """Move on to the current version if `error` calls for that, and return whether it did."""
        return False

    def _size(self) -> int:
        return self._snapshot.stat.size

    def _check_open(self) -> None:
        if not self._open:
            raise ValueError(f"I/O operation on closed file: {self.name!r}")

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


class LocalReader(Reader):
    _snapshot: LocalSnapshot

    def fileno(self) -> int:
        self._check_open()
        # Reads here never move the descriptor's own position, which its next user will expect.
        os.lseek(self._snapshot.descriptor, self._position, os.SEEK_SET)
        return self._snapshot.descriptor

    def _size(self) -> int:
        return self._snapshot.current_size()


class RemoteReader(Reader):
    """Reads ahead. Given `snapshots`, it follows a changed file until it has handed out a byte."""

    __slots__ = ("_ahead", "_block_size", "_blocks", "_hit_limit", "_key", "_served")

    _snapshot: RemoteSnapshot

    def __init__(
        self,
        snapshot: RemoteSnapshot,
        name: str,
        readers: SequentialReaders,
        *,
        snapshots: Snapshots | None = None,
        eager: bool = False,
    ) -> None:
        super().__init__(snapshot, name)
        self._readers = readers
        self._snapshots = snapshots
        self._eager = eager
        self._pinned = snapshots is None
        self._size_was_told = False
        self._block_size = snapshot.file.block_size
        self._served = snapshot.served
        self._blocks = snapshot.blocks
        # How far into a block a read may go without the snapshot, which is what keeps the trace.
        self._hit_limit = self._block_size if snapshot.trace is None else 0
        self._switch_to(snapshot)
        if not snapshot.budget.keeps_blocks:
            self._direct_size = snapshot.buffer_size

    def read(self, size: int | None = -1, /) -> bytes:
        # A read inside one cached block has to keep up with built-in `open`, so `_announce` and
        # the snapshot's `read` are spelled out for it. Anything else takes the general way.
        if type(size) is int and size >= _DIRECT_SIZE and self._pinned:
            with self._lock:
                position = self._position
                index = position // self._block_size
                start = position % self._block_size
                end = start + size
                if (
                    end <= self._hit_limit
                    and not 0 <= position - self._buffer_start < len(self._buffer)
                    and (data := self._blocks.read(self._key, index, start, end, self._served))
                ):
                    ahead = self._ahead
                    if ahead.in_order or index == ahead.last + 1:
                        ahead.advance(index, index)
                    else:
                        ahead.last = index
                    self._position = position + len(data)
                    return data
        return super().read(size)

    def fileno(self) -> int:
        raise path_error(UnsupportedError, self.name, "A remote file has no descriptor")

    def close(self) -> None:
        with self._lock:
            self._hit_limit = 0
            self._ahead.stop()
            super().close()

    def _switch_to(self, snapshot: RemoteSnapshot) -> None:
        if snapshot.budget.keeps_blocks:
            snapshot.take_first_blocks()  # An idle file must hold no block outside the budget.
        self._snapshot, self._buffer = snapshot, b""
        self._key = snapshot.file.key
        self._ahead = ReadAhead(snapshot, self._readers, eager=self._eager)

    def _read_at(self, position: int, size: int) -> bytes:
        if not self._pinned:
            return self._first_read(lambda: self._read_at(position, size))
        self._announce(position, size)
        return self._snapshot.read(position, size)

    def _read_into_at(self, position: int, view: memoryview) -> int:
        if not self._pinned:
            return self._first_read(lambda: self._read_into_at(position, view))
        self._announce(position, len(view))
        return self._snapshot.read_into([(position, view)])

    def _announce(self, position: int, size: int) -> None:
        end = min(position + size, self._key.size)
        if end > position and (last := (end - 1) // self._block_size) != self._ahead.last:
            self._ahead.advance(position // self._block_size, last)

    def _size(self) -> int:
        # A size cannot be taken back, so check a remembered one first, with the block that a
        # reader who seeks to the end nearly always wants.
        if not self._pinned and not self._size_was_told:
            if not self._snapshot.is_fresh:
                self._first_read(
                    lambda: self._snapshot.read(max(self._snapshot.stat.size - 1, 0), 1)
                )
                self._pinned = False
            self._size_was_told = True
        return self._snapshot.stat.size

    def _follow_change(self, error: OSError) -> bool:
        if self._snapshots is None or not isinstance(error, FileChangedError):
            return False
        self._ahead.stop()
        location, wanted = self._snapshot.file.location, [(self._position, 1)]
        current = restart_on_change(partial(self._snapshots.pin, location, wanted))
        assert isinstance(current, RemoteSnapshot)
        if self._size_was_told and current.stat.size != self._snapshot.stat.size:
            return False
        self._switch_to(current)
        return True


def open_reader(
    snapshots: Snapshots, readers: SequentialReaders, location: Location, name: str
) -> Reader:
    """Open a file as `FileSystem.open` does."""
    snapshot = restart_on_change(lambda: snapshots.pin(location, follow=True, may_stream=True))
    if isinstance(snapshot, RemoteSnapshot):
        return RemoteReader(snapshot, name, readers, snapshots=snapshots)
    return LocalReader(snapshot, name)


def reader_of(snapshot: Snapshot, readers: SequentialReaders, *, eager: bool = False) -> Reader:
    """A file object over exactly this version, which closes the snapshot with itself.

    `eager` is for a reader that will go from start to end: read-ahead begins at full size.
    """
    if isinstance(snapshot, RemoteSnapshot):
        return RemoteReader(snapshot, snapshot.path, readers, eager=eager)
    return LocalReader(snapshot, snapshot.path)


def _as_limit(size: int | None) -> int:
    return sys.maxsize if size is None or size < 0 else operator.index(size)
