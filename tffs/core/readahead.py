"""How far ahead of a sequential reader to fetch.

The window starts at nothing, grows with what the reader has consumed in order, and ends at a
seek. Readers that are on the move share a quarter of the budget. The blocks belong to the cache,
which may evict them: a reader that finds its read-ahead gone uses a smaller window.
"""

import math
from collections.abc import Callable

from tffs.core.cached import CachedSnapshot

# The window, as a multiple of the bytes read in order. Also the most that an early stop wastes.
# In a sweep, 4 to 16 streamed alike.
_GROWTH = 8

# Covers 25 ms of latency plus the transfer at 90 MB/s a connection, at 1.5 GB/s in all.
# In a sweep on two cores, half of it streamed as fast, and a quarter was slower.
_LARGEST_WINDOW = 128 << 20

# Each connection is capped, so a window needs many. In a sweep, 16 to 64 streamed alike.
_REQUESTS_PER_WINDOW = 32
_SMALLEST_REQUEST = 1 << 20

# A reader that has not reached a new block for this long gives up its share.
_IDLE_SECONDS = 5.0


class Streams:
    """The sequential readers of one FileSystem. Its single dict operations need no lock."""

    def __init__(self, capacity: int, clock: Callable[[], float]) -> None:
        self._budget = capacity // 4
        self._clock = clock
        self._last_moved: dict[int, float] = {}
        self._next_sweep = -math.inf

    def share(self, reader: int) -> int:
        """Note that `reader` is moving, and return the bytes that it may fetch ahead."""
        now = self._last_moved[reader] = self._clock()
        if now >= self._next_sweep:
            self._next_sweep = now + 1.0
            for other, moved in self._last_moved.copy().items():
                if now - moved > _IDLE_SECONDS:
                    self.leave(other)
        return min(self._budget // (len(self._last_moved) or 1), _LARGEST_WINDOW)

    def leave(self, reader: int) -> None:
        self._last_moved.pop(reader, None)


class ReadAhead:
    """One reader's window. All positions and sizes are in blocks."""

    def __init__(self, snapshot: CachedSnapshot, streams: Streams, *, eager: bool) -> None:
        self._snapshot = snapshot
        self._streams = streams
        self._block_size = snapshot.blocks.block_size
        self._ceiling = math.inf
        self._fetched_to = 0
        self.streak = _LARGEST_WINDOW if eager else 0
        self.last = -1 if eager else -2

    def advance(self, first: int, last: int) -> None:
        """Note a read of blocks `first` to `last`, before it is made."""
        previous, self.last = self.last, last
        if previous <= first <= previous + 1:
            self.streak += last - previous
        elif not previous < first < self._fetched_to:  # A short skip stays inside the window.
            if self.streak:
                self.stop()
            return
        if last > previous:
            self._top_up(last + 1)

    def stop(self) -> None:
        self.streak = self._fetched_to = 0
        self._streams.leave(id(self))
        self._snapshot.stop_fetching()

    def _top_up(self, following: int) -> None:
        snapshot, block_size = self._snapshot, self._block_size
        if following <= self._fetched_to and not snapshot.blocks.has(snapshot.file, following - 1):
            self._ceiling = max((self._fetched_to - following) / 2, 1)
            self._fetched_to = following
        self._ceiling += 0.125
        share = self._streams.share(id(self)) // block_size
        window = int(min(self.streak * _GROWTH, share, self._ceiling))
        request = max(
            window // _REQUESTS_PER_WINDOW, min(window // 2, _SMALLEST_REQUEST // block_size), 1
        )
        start = max(self._fetched_to, following)
        count = (following + window - start) // request * request
        if count > 0 and start * block_size < snapshot.file.size:
            self._fetched_to = start + count
            snapshot.start_fetching(start * block_size, count * block_size, request * block_size)
