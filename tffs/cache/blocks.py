"""The memory tier: blocks of file versions, within a budget of bytes.

Invariants:
- A block is in `_files` and in exactly one of two LRU orders. It starts in `_probation`, and moves
  to `_protected` when bytes of it are read a second time. Eviction takes from `_probation` first,
  so a scan, however it is cut into reads, cannot flush the hot set.
- A block is charged from the moment it is claimed, so read-ahead in flight counts, and `used` never
  exceeds the capacity. Evicting a claimed block does not stop its `Arrival` from serving waiters.
- With a `max_age`, `_added` orders the filled blocks least recently added first.
- `_lock` guards every field here and in `_Block`, and is never held while waiting.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from tffs._forks import repair_after_fork

# The share of the capacity that re-read blocks can hold. The rest must fit all read-ahead.
_PROTECTED_SHARE = 0.65

# A block's bookkeeping takes about this many bytes, which bounds the number of tiny files.
_LEAST_CHARGE = 1024

# As `read_up_to`: the block's miss is counted, so the read that it was fetched for is no hit.
_JUST_MISSED = -1

Name = tuple[str, str]
"""(store, path)"""


class FileKey(NamedTuple):
    """One version of one file."""

    name: Name
    version: str
    size: int


class Fetcher(Protocol):
    """The work that will fill an arrival."""

    done: bool

    def run(self) -> None:
        """Do the work in this thread, unless another has started it."""


class _Block:
    __slots__ = ("arrival", "charge", "data", "file", "index", "protected", "read_up_to")

    def __init__(self, file: FileKey, index: int, charge: int) -> None:
        self.file = file
        self.index = index
        self.charge = charge
        self.data: bytes | None = None
        self.arrival: Arrival | None = None
        self.protected = False
        self.read_up_to = 0


class Arrival:
    """A block on its way. Whoever claimed it sets `fetcher`, and then fills or fails it."""

    __slots__ = ("_gate", "block", "data", "done", "error", "fetcher", "index")

    def __init__(self, block: _Block) -> None:
        self.block = block
        self.index = block.index
        self.fetcher: Fetcher | None = None
        self.data: bytes | None = None
        self.error: Exception | None = None
        self.done = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def wait(self) -> None:
        """Return once the block has come or failed, or nobody is left to bring it."""
        while not self.done:
            fetcher = self.fetcher
            if fetcher is not None:
                fetcher.run()
            if self._gate.acquire(timeout=1.0):
                self._gate.release()
            elif self.fetcher is fetcher and (fetcher is None or fetcher.done):
                return  # The claimant was interrupted at just the wrong moment.


class BlockCache:
    def __init__(
        self,
        capacity: int,
        block_size: int,
        *,
        max_age: float | None,
        clock: Callable[[], float],
    ) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.max_age = max_age
        self._clock = clock
        self._protected_capacity = int(capacity * _PROTECTED_SHARE)
        self._lock = threading.Lock()
        self.hits = self.misses = self.evictions = 0
        self.admitted = 0  # Bytes ever charged: a clock that runs on the cache's turnover.
        self._reset()
        repair_after_fork(self)

    def read(self, file: FileKey, index: int, start: int, end: int) -> bytes | None:
        """Bytes `start` to `end` of a block, if it is here now."""
        with self._lock:
            if self.max_age is not None:
                self._expire(self.max_age)
            try:
                block = self._files[file.name][file.version, index]
            except KeyError:
                return None
            data = block.data
            if data is None:
                return None
            self.hits += 1
            if block.protected:
                self._protected.move_to_end(block)
            else:
                self._touch(block, start, end)
        return data[start:end]

    def claim(
        self, file: FileKey, offset: int, end: int, *, reading: bool
    ) -> tuple[list[bytes | Arrival], list[Arrival]]:
        """Look up the blocks that cover a byte range.

        Returns each block's bytes or arrival, and the arrivals that the caller must now fetch.
        Read-ahead is not `reading`: it leaves the order and the counts of hits alone.
        """
        found: list[bytes | Arrival] = []
        claimed: list[Arrival] = []
        size = self.block_size
        with self._lock:
            if self.max_age is not None:
                self._expire(self.max_age)
            for index in range(offset // size, (end - 1) // size + 1):
                block = self._find(file, index)
                if block is None:
                    block = self._admit(file, index)
                    arrival = Arrival(block)
                    if self._find(file, index) is block:
                        block.arrival = arrival
                    claimed.append(arrival)
                    found.append(arrival)
                    self.misses += reading
                else:
                    found.append(block.arrival or block.data or b"")
                    self.hits += reading
                if reading and self._find(file, index) is block:
                    self._touch(block, max(offset - index * size, 0), end - index * size)
        return found, claimed

    def fill(self, arrival: Arrival, data: bytes) -> None:
        with self._lock:
            if arrival.block.arrival is arrival:
                self._set_data(arrival.block, data)
            self._finish(arrival, data, None)

    def fail(self, arrival: Arrival, error: Exception | None) -> None:
        """Give up a claim, unless it was filled. No `error` means that it was never tried."""
        with self._lock:
            if arrival.block.arrival is arrival:
                self._remove(arrival.block)
            self._finish(arrival, None, error)

    def put(self, file: FileKey, index: int, data: bytes) -> None:
        """Add a block that was fetched before its version was known, and so without a claim."""
        with self._lock:
            self.misses += 1
            if self._find(file, index) is None:
                block = self._admit(file, index)
                if self._find(file, index) is block:
                    block.read_up_to = _JUST_MISSED
                    self._set_data(block, data)

    def peek(self, file: FileKey) -> dict[int, bytes]:
        """The blocks of `file` that are here now, by index. Leaves their order alone."""
        with self._lock:
            if self.max_age is not None:
                self._expire(self.max_age)
            return {
                block.index: block.data
                for block in self._files.get(file.name, {}).values()
                if block.data is not None and block.file == file
            }

    def has(self, file: FileKey, index: int) -> bool:
        """Whether a block is here or on its way."""
        return self._find(file, index) is not None

    def holds(self, name: Name) -> bool:
        """Whether any block of any version of a path is here."""
        return name in self._files

    def drop(self, name: Name) -> None:
        with self._lock:
            self._remove_all(self._files.get(name, {}).values())

    def drop_where(self, matches: Callable[[Name], bool]) -> None:
        with self._lock:
            for name in [name for name in self._files if matches(name)]:
                self._remove_all(self._files[name].values())

    def prune(self) -> None:
        """Drop what is over the age limit, without waiting for a read to notice."""
        if self.max_age is not None:
            with self._lock:
                self._expire(self.max_age)

    def _reset(self) -> None:
        self._files: dict[Name, dict[tuple[str, int], _Block]] = {}
        self._probation: OrderedDict[_Block, None] = OrderedDict()
        self._protected: OrderedDict[_Block, None] = OrderedDict()
        self._added: OrderedDict[_Block, float] = OrderedDict()
        self._protected_used = 0
        self.used = 0

    def _find(self, file: FileKey, index: int) -> _Block | None:
        blocks = self._files.get(file.name)
        return None if blocks is None else blocks.get((file.version, index))

    def _admit(self, file: FileKey, index: int) -> _Block:
        """Make a block, and keep it if it can fit at all."""
        size = min(self.block_size, max(file.size - index * self.block_size, _LEAST_CHARGE))
        block = _Block(file, index, size)
        if size <= self.capacity:
            while self.used + size > self.capacity:
                self._remove(next(iter(self._probation or self._protected)))
                self.evictions += 1
            self._files.setdefault(file.name, {})[file.version, index] = block
            self._probation[block] = None
            self.used += size
            self.admitted += size
        return block

    def _set_data(self, block: _Block, data: bytes) -> None:
        block.data, block.arrival = data, None
        if self.max_age is not None:
            self._added[block] = self._clock()

    @staticmethod
    def _finish(arrival: Arrival, data: bytes | None, error: Exception | None) -> None:
        if not arrival.done:
            arrival.data, arrival.error, arrival.done, arrival.fetcher = data, error, True, None
            arrival._gate.release()

    def _touch(self, block: _Block, start: int, end: int) -> None:
        if block.protected:
            self._protected.move_to_end(block)
        elif start >= block.read_up_to or block.charge > self._protected_capacity:
            # A first read leaves read-ahead in its place, so that it goes before what is unread.
            if block.read_up_to > 0:
                self._probation.move_to_end(block)
            elif block.read_up_to == _JUST_MISSED:
                self.hits -= 1
            block.read_up_to = end
        else:
            del self._probation[block]
            self._protected[block] = None
            block.protected = True
            self._protected_used += block.charge
            while self._protected_used > self._protected_capacity:
                oldest, _ = self._protected.popitem(last=False)
                self._probation[oldest] = None
                oldest.protected = False
                self._protected_used -= oldest.charge

    def _expire(self, max_age: float) -> None:
        """Drop each file whose least recently added block is too old."""
        now = self._clock()
        while self._added:
            oldest, added = next(iter(self._added.items()))
            if now - added <= max_age:
                return
            blocks = self._files[oldest.file.name].values()
            self._remove_all(block for block in blocks if block.data is not None)

    def _remove_all(self, blocks: Iterable[_Block]) -> None:
        for block in list(blocks):
            self._remove(block)

    def _remove(self, block: _Block) -> None:
        blocks = self._files[block.file.name]
        del blocks[block.file.version, block.index]
        if not blocks:
            del self._files[block.file.name]
        if block.protected:
            del self._protected[block]
            self._protected_used -= block.charge
        else:
            del self._probation[block]
        self._added.pop(block, None)
        self.used -= block.charge
        block.arrival = block.data = None

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            blocks = (*self._probation, *self._protected)
            self._remove_all(block for block in blocks if block.data is None)
        else:  # A thread was part-way through a change.
            self._reset()
        self._lock = threading.Lock()
        self.hits = self.misses = self.evictions = 0
