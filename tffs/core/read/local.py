"""Snapshots of files that the kernel caches, read through a descriptor."""

import io
import os
from collections.abc import Sequence
from stat import S_ISREG

from tffs.core.read.planner import Piece
from tffs.core.read.snapshot import Snapshot
from tffs.core.runtime import Bulk, NewBytes, Progress, Served, TaskGroup
from tffs.core.store import Location
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Stat

# Keeps Ctrl-C prompt on a slow disk, and stays under the 2 GiB that one system call moves.
_LARGEST_READ = 32 << 20


class LocalSnapshot(Snapshot):
    """A rename or delete cannot disturb it, and a write in place is a FileChangedError.

    With `follow`, it allows such writes, and follows a file that grows as built-in `open` does.
    """

    buffer_size = 32 << 10
    descriptor = -1

    def __init__(
        self,
        location: Location,
        expected: Stat | None,
        served: Served,
        *,
        follow: bool,
        may_stream: bool,
    ) -> None:
        self.descriptor, self.stat = location.store.plugin.open_descriptor(location.path)
        self.path = location.path
        self._follow = follow
        self._served = served
        if expected is not None and self.stat.version != expected.version:
            self.close()
            raise path_error(FileChangedError, self.path, "The file has changed")
        # Files under /proc claim a size of 0 whatever they hold.
        if not self.stat.size and (
            not S_ISREG(os.fstat(self.descriptor).st_mode) or os.pread(self.descriptor, 1, 0)
        ):
            if may_stream:
                raise NotRegularFile(self)
            self.close()
            raise path_error(UnsupportedError, self.path, "Not a regular file")

    def read(self, offset: int, length: int) -> bytes:
        if length > self.buffer_size:
            length = max(min(length, self.current_size() - offset), self.buffer_size)
        if length > _LARGEST_READ:
            result = NewBytes(length)
            count = self.read_into([(offset, result.view)])
            return result.finish()[:count]
        try:
            data = os.pread(self.descriptor, length, offset)
            while len(data) < length and (
                more := os.pread(self.descriptor, length - len(data), offset + len(data))
            ):
                data += more
        except OSError as error:
            error.filename = self.path
            raise
        self._served.credit("local", len(data))
        if not self._follow:
            self._check_unchanged()
        return data

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        total = 0
        for offset, view in pieces:
            count = self._fill(offset, view, progress)
            if bulk and count < len(view):
                raise path_error(FileChangedError, self.path, "The file shrank while open")
            total += count
        if not self._follow:
            self._check_unchanged()
        return total

    def current_size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close

    def _fill(self, offset: int, buffer: memoryview, progress: Progress | None) -> int:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(
                    self.descriptor, [buffer[done : done + _LARGEST_READ]], offset + done
                )
            except OSError as error:
                error.filename = self.path
                raise
            if not count:
                break
            done += count
            if progress is not None:
                progress(count)
        self._served.credit("local", done)
        return done

    def _check_unchanged(self) -> None:
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.stat.size, self.stat.mtime_ns):
            raise path_error(
                FileChangedError, self.path, "The file was changed in place while open"
            )


class NotRegularFile(Exception):
    """Hands an open pipe or device to a caller that passed `may_stream`. Never reaches a user."""

    def __init__(self, source: LocalSnapshot) -> None:
        self._source = source

    def as_stream(self) -> io.BufferedReader:
        """Read it as built-in `open` does. Opening it a second time could lose its bytes."""
        with self._source as source:
            raw = io.FileIO(os.dup(source.descriptor))
            raw.name = source.path
            return io.BufferedReader(raw)
