"""The download of every backend, whose bytes come from a function in pieces."""

from collections.abc import Callable

from tffs.plugin import Download, Stat
from tffs_fsspec.common.waiter import Waiter

# A library returns a piece as one bytes object, so these two bound the memory in flight.
PIECE_BYTES = 8 << 20
CALLS_AT_ONCE = 16


class PieceDownload(Download):
    """`fetch(start, end)` returns the next bytes, which begin at `start`, or none at the end."""

    def __init__(
        self,
        stat: Stat,
        offset: int,
        length: int,
        waiter: Waiter,
        fetch: Callable[[int, int], bytes],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.stat = stat
        self._position = offset
        self._end = min(offset + length, stat.size)
        self._waiter = waiter
        self._fetch = fetch
        self._on_close = on_close
        self._piece = memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        if not self._piece and self._position < self._end:
            data = self._fetch(self._position, min(self._position + PIECE_BYTES, self._end))
            self._piece = memoryview(data)[: self._end - self._position]
            self._position += len(self._piece)
        count = min(len(buffer), len(self._piece))
        buffer[:count], self._piece = self._piece[:count], self._piece[count:]
        return count

    def interrupt(self) -> None:
        self._waiter.interrupted = True

    def close(self) -> None:
        self._piece = memoryview(b"")
        self._on_close()
