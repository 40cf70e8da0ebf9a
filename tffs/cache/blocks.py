"""The memory tier: blocks of file versions, within a budget of bytes.

Invariants:
- A block is in `_files` and in exactly one of two LRU orders. It starts in `_probation`, and moves
  to `_protected` when bytes of it are read a second time. Eviction takes from `_probation` first,
  so a scan, however it is cut into reads, cannot flush the hot set.
- A block is charged from the moment it is claimed, so read-ahead in flight counts, and `used` never
  exceeds the capacity. Evicting a claimed block does not keep it from those who wait for it.
- With a `max_age`, `_added` orders the filled blocks least recently added first.
- Every field here and in `_Block` changes under the guard, which is never held while waiting. The
  exceptions are single atomic steps: a hit on a protected block, the first read of a `put`, and the
  setting and taking of `buffer`.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from tffs.cache.guarded import Guarded, Reentered, this_thread
from tffs.cache.names import Directories, Name

# The share of the capacity that re-read blocks can hold. The rest must fit all read-ahead.
_PROTECTED_SHARE = 0.65

# A file's bookkeeping, here and in the stat cache, takes up to this many bytes. It is charged once
# there are so many files that it matters, so that a few files can fill the capacity exactly.
_FILE_BYTES = 2048
_UNCHARGED_FILES = 256

# As `read_up_to`: the block's miss is counted, so the read that it was fetched for is no hit.
_JUST_MISSED = -1

# A claim that has no fetcher after this long never will: its claimant was interrupted.
_ORPHAN_SECONDS = 1.0


class FileKey(NamedTuple):
    """One version of one file."""

    name: Name
    version: str
    size: int


class Fetcher(Protocol):
    """The work that will fill a pending block."""

    def run(self) -> None:
        """Do the work in this thread, unless another has started it."""

    def is_running_elsewhere(self) -> bool: ...


class _Block:
    __slots__ = ("buffer", "charge", "data", "file", "index", "pending", "protected", "read_up_to")

    def __init__(self, file: FileKey, index: int, charge: int) -> None:
        self.file = file
        self.index = index
        self.charge = charge
        self.data: bytes | None = None
        self.pending: PendingBlock | None = None
        self.protected = False
        self.read_up_to = 0
        self.buffer: Any = None


class PendingBlock:
    """A block on its way. Whoever claimed it sets `fetcher`, and then fills or fails it."""

    __slots__ = ("_claimed_at", "_gate", "block", "data", "done", "error", "fetcher", "index")

    def __init__(self, block: _Block) -> None:
        self.block = block
        self.index = block.index
        self.fetcher: Fetcher | None = None
        self.data: bytes | None = None
        self.error: Exception | None = None
        self.done = False
        self._claimed_at = time.monotonic()
        self._gate = threading.Lock()
        self._gate.acquire()

    def keep_buffer(self, buffer: object) -> None:
        """Keep memory for the block while it is charged, so that an eviction frees it."""
        if self.block.pending is self:
            self.block.buffer = buffer

    def take_buffer(self) -> Any:
        buffer, self.block.buffer = self.block.buffer, None
        return buffer

    def wait(self) -> None:
        """Return once the block has come or failed, or nobody is left to bring it."""
        while not self.done:
            fetcher = self.fetcher
            if fetcher is not None:
                fetcher.run()
                if not fetcher.is_running_elsewhere():
                    return
            elif time.monotonic() - self._claimed_at > _ORPHAN_SECONDS:
                return
            if self._gate.acquire(timeout=0.25):
                self._gate.release()

    def _finish(self, data: bytes | None, error: Exception | None) -> None:
        if not self.done:  # With no call before it is set, only one thread gets past.
            self.data, self.error, self.done = data, error, True
            self._gate.release()
            self.fetcher = None


Slots = list[bytes | PendingBlock]


class BlockCache(Guarded):
    def __init__(
        self,
        capacity: int,
        block_size: int,
        *,
        max_age: float | None,
        clock: Callable[[], float],
    ) -> None:
        super().__init__()
        self.capacity = capacity
        self.block_size = block_size
        self.max_age = max_age
        self._clock = clock
        self._protected_capacity = int(capacity * _PROTECTED_SHARE)
        self.hits = self.misses = self.evictions = 0
        self._reset()

    def read(self, file: FileKey, index: int, start: int, end: int) -> bytes | None:
        """Bytes `start` to `end` of a block, if it is here now."""
        if self.max_age is not None:
            self.prune()
        try:
            block = self._files[file.name][file.version, index]
            data = block.data
            if data is None:
                return None
            if block.protected:
                self._protected.move_to_end(block)
            elif block.read_up_to == _JUST_MISSED:
                block.read_up_to = end
                return data[start:end]
            else:
                self._change_soon(self._touch, block, start, end)
        except KeyError:
            return None
        self.hits += 1
        return data[start:end]

    def claim(
        self, file: FileKey, offset: int, end: int, *, reading: bool
    ) -> tuple[Slots, list[PendingBlock]]:
        """Look up the blocks that cover a byte range.

        Returns each block's bytes or `PendingBlock`, and those of the latter that are now the
        caller's to fetch.
        Read-ahead is not `reading`: it leaves the order and the counts of hits alone.
        """
        indices = range(offset // self.block_size, (end - 1) // self.block_size + 1)
        try:
            return self._change(self._claim, file, indices, offset, end, reading)
        except Reentered:
            unshared = [PendingBlock(_Block(file, index, 0)) for index in indices]
            return list(unshared), unshared

    def fill(self, pending: PendingBlock, data: bytes) -> None:
        try:
            self._change_soon(self._settle, pending, data)
        finally:
            pending._finish(data, None)

    def fail(self, pending: PendingBlock, error: Exception | None) -> None:
        """Give up a claim, unless it was filled. No `error` means that it was never tried."""
        try:
            self._change_soon(self._settle, pending, None)
        finally:
            pending._finish(None, error)

    def put(self, file: FileKey, index: int, data: bytes) -> None:
        """Add a block that was fetched before its version was known, and so without a claim."""
        if not this_thread.is_changing:
            self._change(self._put, file, index, data)

    def peek(self, file: FileKey) -> dict[int, bytes]:
        """The blocks of `file` that are here now, by index. Leaves their order alone."""
        self.prune()
        return {
            block.index: data
            for block in self._files.get(file.name, {}).copy().values()
            if (data := block.data) is not None and block.file == file
        }

    def has(self, file: FileKey, index: int) -> bool:
        """Whether a block is here or on its way."""
        return self._find(file, index) is not None

    def holds(self, name: Name) -> bool:
        """Whether any block of any version of a path is here."""
        return name in self._files

    def holds_below(self, directory: str) -> bool:
        return directory in self._directories

    def room(self) -> int:
        """What new blocks can take without evicting each other."""
        return self.capacity - self._protected_used

    def room_for(self, file: FileKey, index: int) -> int:
        """How much of `room` a block needs."""
        block = self._find(file, index)
        return 0 if block is not None and block.protected else self._charge(file, index)

    def drop(self, name: Name) -> None:
        self._change_soon(lambda: self._remove_all(self._files.get(name, {}).values()))

    def drop_blocks(self, file: FileKey, indices: range) -> None:
        found = (self._find(file, index) for index in indices)
        self._change_soon(lambda: self._remove_all(filter(None, found)))

    def drop_where(self, matches: Callable[[Name], bool]) -> None:
        def drop() -> None:
            for name in [name for name in self._files if matches(name)]:
                self._remove_all(self._files[name].values())

        self._change_soon(drop)

    def prune(self) -> None:
        """Drop what is over the age limit."""
        if self.max_age is not None:
            self._change_soon(self._expire, self.max_age)

    def _claim(
        self, file: FileKey, indices: range, offset: int, end: int, reading: bool
    ) -> tuple[Slots, list[PendingBlock]]:
        if self.max_age is not None:
            self._expire(self.max_age)
        found: Slots = []
        claimed: list[PendingBlock] = []
        for index in indices:
            block = self._find(file, index)
            slot = None if block is None else block.pending or block.data
            if block is None or slot is None:
                block = self._admit(file, index)
                slot = PendingBlock(block)
                if self._is_held(block):
                    block.pending = slot
                claimed.append(slot)
                self.misses += reading
            else:
                self.hits += reading
            found.append(slot)
            if reading:
                base = index * self.block_size
                self._touch(block, max(offset - base, 0), end - base)
        return found, claimed

    def _settle(self, pending: PendingBlock, data: bytes | None) -> None:
        block = pending.block
        if block.pending is pending and self._is_held(block):
            if data is None:
                self._remove(block)
            else:
                self._set_data(block, data)

    def _put(self, file: FileKey, index: int, data: bytes) -> None:
        self.misses += 1
        if self._find(file, index) is None and self._is_held(block := self._admit(file, index)):
            block.read_up_to = _JUST_MISSED
            self._set_data(block, data)

    def _reset(self) -> None:
        self._files: dict[Name, dict[tuple[str, int], _Block]] = {}
        self._directories = Directories()
        self._probation: OrderedDict[_Block, None] = OrderedDict()
        self._protected: OrderedDict[_Block, None] = OrderedDict()
        self._added: OrderedDict[_Block, float] = OrderedDict()
        self._protected_used = 0
        self.used = 0

    def _find(self, file: FileKey, index: int) -> _Block | None:
        blocks = self._files.get(file.name)
        return None if blocks is None else blocks.get((file.version, index))

    def _is_held(self, block: _Block) -> bool:
        return block in self._probation or block in self._protected

    def _charge(self, file: FileKey, index: int) -> int:
        size = min(self.block_size, file.size - index * self.block_size)
        return size if len(self._files) < _UNCHARGED_FILES else size + _FILE_BYTES

    def _admit(self, file: FileKey, index: int) -> _Block:
        """Make a block, and keep it if it can fit at all."""
        size = self._charge(file, index)
        block = _Block(file, index, size)
        if size <= self.capacity:
            while self.used + size > self.capacity:
                if not self._probation:
                    self._demote_oldest()
                self._remove(next(iter(self._probation)))
                self.evictions += 1
            if file.name not in self._files:
                self._files[file.name] = {}
                self._directories.add(file.name[1])
            self._files[file.name][file.version, index] = block
            self._probation[block] = None
            self.used += size
        return block

    def _set_data(self, block: _Block, data: bytes) -> None:
        block.data, block.pending, block.buffer = data, None, None
        if self.max_age is not None:
            self._added[block] = self._clock()

    def _touch(self, block: _Block, start: int, end: int) -> None:
        if block.protected:
            if block in self._protected:
                self._protected.move_to_end(block)
        elif block not in self._probation:
            return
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
                self._demote_oldest()

    def _demote_oldest(self) -> None:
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
            self._directories.remove(block.file.name[1])
        if block.protected:
            del self._protected[block]
            self._protected_used -= block.charge
        else:
            del self._probation[block]
        self._added.pop(block, None)
        self.used -= block.charge
        block.pending = block.data = block.buffer = None

    def _after_fork(self) -> None:
        super()._after_fork()
        blocks = (*self._probation, *self._protected)
        self._remove_all(block for block in blocks if block.data is None)
        self.hits = self.misses = self.evictions = 0
