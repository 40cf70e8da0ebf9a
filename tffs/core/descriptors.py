"""Snapshots of files that the kernel caches, read through a descriptor."""

import os
from collections.abc import Sequence

from tffs.core.buffers import NewBytes
from tffs.core.metrics import Counters
from tffs.core.planner import Piece
from tffs.core.snapshot import Progress, Snapshot
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Stat

# Keeps Ctrl-C prompt on a slow disk, and stays under the 2 GiB that one system call moves.
_LARGEST_READ = 32 << 20


class DescriptorSnapshot(Snapshot):
    """A rename or delete cannot disturb it. A write in place is noticed, if it is `strict`.

    A file object's snapshot is not strict: like built-in `open`, it follows a file that grows.
    """

    buffer_size = 32 << 10

    def __init__(self, path: str, descriptor: int, stat: Stat, counters: Counters) -> None:
        self.descriptor = descriptor
        self.path = path
        self.stat = stat
        self.strict = True
        self._counters = counters

    def read(self, offset: int, length: int) -> bytes:
        if length > self.buffer_size:
            length = max(min(length, self.current_size() - offset), self.buffer_size)
        if length > _LARGEST_READ:
            result = NewBytes(length)
            count = self.read_into(offset, result.view)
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
        self._counters.bytes_served += len(data)
        if self.strict:
            self._check_unchanged()
        return data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = self._fill(offset, buffer, None)
        if self.strict:
            self._check_unchanged()
        return count

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(offset, length) for offset, length in ranges]

    def scatter(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        request_size: int | None = None,
    ) -> None:
        for offset, view in pieces:
            if self._fill(offset, view, progress) < len(view):
                raise path_error(FileChangedError, self.path, "The file shrank while open")
        self._check_unchanged()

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
        self._counters.bytes_served += done
        return done

    def _check_unchanged(self) -> None:
        now = os.fstat(self.descriptor)
        if (now.st_size, now.st_mtime_ns) != (self.stat.size, self.stat.mtime_ns):
            raise path_error(
                FileChangedError, self.path, "The file was changed in place while open"
            )
