"""How far ahead of a sequential reader to fetch.

The window starts at nothing, grows with what the reader has consumed in order, and ends at a
seek. Readers that are on the move share a quarter of the budget, or up to a third on a wide link.
The blocks belong to the cache, which may evict them: a reader that finds its read-ahead gone uses a
smaller window.
"""

import math
import sys
from collections.abc import Callable

from tffs.core.read.remote import RemoteSnapshot
from tffs.core.runtime import Budget

# The window, as a multiple of the bytes read in order. Also the most that an early stop wastes.
# In a sweep, 4 to 16 streamed alike. It is more on a wide link, where bytes cost less than waits.
_GROWTH, _MOST_GROWTH = 8, 32

# A window has a request for each connection of a transfer, so that no other read queues behind it.
# But it has a few in any case, so that some arrive while the reader works on others.
_LEAST_REQUESTS = 4

# 32 of the largest cover 25 ms and 1.5 GB/s. In a sweep, a quarter of that streamed more slowly.
_SMALLEST_REQUEST, _LARGEST_REQUEST = 1 << 20, 4 << 20

# A reader that has not reached a new block for this long gives up its share.
_IDLE_SECONDS = 5.0


class SequentialReaders:
    """Shares out one FileSystem's read-ahead. Its single dict operations need no lock."""

    def __init__(self, budget: Budget, clock: Callable[[], float]) -> None:
        self._budget = budget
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
        budget = self._budget
        total = min(budget.widened(budget.read_ahead), budget.widest_read_ahead)
        return total // (len(self._last_moved) or 1)

    def leave(self, reader: int) -> None:
        self._last_moved.pop(reader, None)


class ReadAhead:
    """One reader's window. All positions and sizes are in blocks."""

    def __init__(
        self, snapshot: RemoteSnapshot, readers: SequentialReaders, *, eager: bool
    ) -> None:
        self._snapshot = snapshot
        self._readers = readers
        self._block_size = snapshot.blocks.block_size
        self._ceiling = math.inf
        self._fetched_to = 0
        self._planned_at = self._plan_every = 0
        self.in_order = sys.maxsize if eager else 0  # Blocks read since the last seek.
        self.last = -1 if eager else -2  # The block read last. With -2, block 0 is not "next".

    def advance(self, first: int, last: int) -> None:
        """Note a read of blocks `first` to `last`, before it is made."""
        previous, self.last = self.last, last
        if previous <= first <= previous + 1:
            self.in_order += last - previous
        elif not previous < first < self._fetched_to:  # A short skip stays inside the window.
            if self.in_order:
                self.stop()
            return
        if last > previous and last + 1 >= self._planned_at + self._plan_every:
            self._top_up(last + 1)

    def stop(self) -> None:
        self.in_order = self._fetched_to = self._planned_at = self._plan_every = 0
        self._readers.leave(id(self))
        self._snapshot.stop_reading_ahead()

    def _top_up(self, following: int) -> None:
        snapshot, key, block_size = self._snapshot, self._snapshot.file.key, self._block_size
        if following <= self._fetched_to and not snapshot.blocks.has(key, following - 1):
            self._ceiling = max((self._fetched_to - following) / 2, 1)
            self._fetched_to = following
        self._ceiling += max(self._plan_every, 1) / 8
        requests = max(snapshot.file.requests_at_once(), _LEAST_REQUESTS)
        share = min(self._readers.share(id(self)), requests * max(_LARGEST_REQUEST, block_size))
        share //= block_size
        growth = min(max(requests // 4, _GROWTH), _MOST_GROWTH)
        window = int(min(self.in_order * growth, share, self._ceiling))
        # A growing window will have doubled before these requests end.
        request = min(2 * window, share, self._ceiling) // requests
        request = int(max(request, min(window // 2, _SMALLEST_REQUEST // block_size), 1))
        self._planned_at, self._plan_every = following, request // 4
        start = max(self._fetched_to, following)
        count = (following + window - start) // request * request
        if count > 0 and start * block_size < key.size:
            self._fetched_to = start + count
            snapshot.read_ahead(start * block_size, count * block_size, request * block_size)
