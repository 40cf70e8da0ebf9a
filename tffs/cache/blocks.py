"""The memory tier: blocks of file versions, and pieces of datasets, within a budget of bytes.

Invariants:
- A block is in `_files` and in one of the `_queues`. One that was not admitted stays in `arriving`
  until it is both filled and read. Only a second read of the same bytes makes it count as hit.
- A block is charged from the moment it is claimed, so read-ahead in flight counts, and `used` never
  exceeds the capacity. Evicting a claimed block does not keep it from those who wait for it.
- With a `max_age`, `_added` orders the filled blocks least recently added first.
- Every field here and in `Block` changes under the guard, which is never held while waiting. The
  exceptions are single atomic steps: noting a read of a block that is here, filling one that has
  not been asked for yet, and the setting and taking of `buffer`.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator

from tffs.cache.guarded import Guarded, Reentered, this_thread
from tffs.cache.names import Directories, FileKey, Name, Part
from tffs.cache.pending import Block, PendingBlock
from tffs.cache.queues import Queue, Queues
from tffs.cache.served import Served, Source

# A file's bookkeeping, here and in the stat cache, takes up to this many bytes. It is charged once
# there are so many files that it matters, so that a few files can fill the capacity exactly.
_FILE_BYTES = 2048
_UNCHARGED_FILES = 256

# The bookkeeping of a piece, of which one file can have very many.
_PIECE_BYTES = 512

# As `read_up_to`: the block's miss is counted, so the read that it was fetched for is no hit.
_JUST_MISSED = -1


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
        self._budget = capacity
        self.block_size = block_size
        self.max_age = max_age
        self._clock = clock
        self.hits = self.misses = self.evictions = 0
        self._loans: dict[object, int] = {}
        self._reset()

    @property
    def capacity(self) -> int:
        return self._queues.capacity

    @property
    def used(self) -> int:
        return self._queues.size

    def read(self, file: FileKey, part: Part, start: int, end: int, served: Served) -> bytes | None:
        """Bytes `start` to `end` of a block or piece, if it is here now."""
        if self.max_age is not None:
            self.prune()
        try:
            block = self._files[file.name][file.version, part]
            data = block.data
            if data is None:
                return None
            source: Source = "memory"
            block.queue.order.move_to_end(block)
            block.last_use = self._queues.now
            if not block.was_hit:
                source = _source_of(block, start)
                self._note_read(block, start, end)
                if block.queue is self._queues.arriving:
                    self._change_soon(self._leave_arriving, block)
        except KeyError:
            return None
        self.hits += 1
        data = data[start:end]
        for tally in served.tallies:  # As `credit` does, but a call would slow a hit.
            tally[source] += len(data)
        return data

    def claim(
        self, file: FileKey, offset: int, end: int, served: Served | None, *, insist: bool = False
    ) -> tuple[Slots, list[PendingBlock]]:
        """Look up the blocks that cover a byte range, and credit those that are here to `served`.

        Returns each block's bytes or `PendingBlock`, and those of the latter that are now the
        caller's to fetch. Read-ahead has no `served`: it leaves the order and the counts of hits
        alone. `insist` admits the blocks with no trial.
        """
        indices = range(offset // self.block_size, (end - 1) // self.block_size + 1)
        try:
            return self._change(self._claim, file, indices, offset, end, served, insist)
        except Reentered:
            unshared = [PendingBlock(Block(file, index, 0), index) for index in indices]
            return list(unshared), unshared

    def fill(self, pending: PendingBlock, data: bytes, source: Source) -> None:
        block = pending.block
        try:
            block.source = source
            # Read-ahead stays in its queue. No call comes between this test and the change.
            if block.pending is pending and not block.read_up_to and self.max_age is None:
                block.data, block.pending, block.buffer = data, None, None
            else:
                self._change_soon(self._settle, pending, data)
        finally:
            pending.finish(data, None)

    def fail(self, pending: PendingBlock, error: Exception | None) -> None:
        """Give up a claim, unless it was filled. No `error` means that it was never tried."""
        try:
            self._change_soon(self._settle, pending, None)
        finally:
            pending.finish(None, error)

    def put(self, file: FileKey, index: int, data: bytes, *, is_read: bool = False) -> None:
        """Add a block that was fetched before its version was known, and so without a claim.

        `is_read` says that the caller has handed it out already.
        """
        if not this_thread.is_changing:
            self._change(self._put, file, index, data, len(data) if is_read else _JUST_MISSED)

    def offer(self, file: FileKey, offset: int, piece: memoryview) -> None:
        """Keep a copy of a piece that has just been read, if it is admitted or there is room."""
        if sum(list(self._loans.values())) >= self._budget:  # What is left is for reading ahead.
            return
        part = offset, len(piece)
        block = Block(file, part, self.charge(file, part))
        if not this_thread.is_changing and self._change(self._wants_piece, block):
            self._change(self._put_piece, block, bytes(piece))

    def peek(self, file: FileKey, indices: Iterable[int]) -> dict[int, bytes]:
        """Those of the blocks that are here now, by index, for a bulk read to use."""
        self.prune()
        found, version = {}, file.version
        blocks = self._files.get(file.name, {})
        for index in indices if blocks else ():
            if (block := blocks.get((version, index))) and (data := block.data):
                found[index] = data
                self._change_soon(self._touch, block, 0, len(data))
        return found

    def has(self, file: FileKey, index: int) -> bool:
        """Whether a block is here or on its way."""
        return self._find(file, index) is not None

    def has_data(self, file: FileKey, index: int) -> bool:
        return (block := self._find(file, index)) is not None and block.data is not None

    def holds(self, name: Name) -> bool:
        """Whether any block of any version of a path is here."""
        return name in self._files

    def holds_below(self, directory: str) -> bool:
        return directory in self._directories

    def charge(self, file: FileKey, part: Part) -> int:
        """What a block or piece takes of the capacity."""
        if isinstance(part, int):
            size = min(self.block_size, file.size - part * self.block_size)
        else:
            size = part[1] + _PIECE_BYTES
        return size if len(self._files) < _UNCHARGED_FILES else size + _FILE_BYTES

    @contextlib.contextmanager
    def lending(self, size: int) -> Iterator[None]:
        """Hold `size` bytes fewer meanwhile, for memory that counts against the same budget."""
        loan = object()
        try:
            self._loans[loan] = size
            self._change_soon(self._fit_loans)
            yield
        finally:
            self._loans.pop(loan, None)
            self._change_soon(self._fit_loans)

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
        self,
        file: FileKey,
        indices: range,
        offset: int,
        end: int,
        served: Served | None,
        insist: bool,
    ) -> tuple[Slots, list[PendingBlock]]:
        if self.max_age is not None:
            self._expire(self.max_age)
        found: Slots = []
        claimed: list[PendingBlock] = []
        for index in indices:
            block = self._find(file, index)
            slot = None if block is None else block.pending or block.data
            if block is None or slot is None:
                block = Block(file, index, self.charge(file, index))
                slot = PendingBlock(block, index)
                if self._add_on_trial(block):
                    block.pending = slot
                claimed.append(slot)
                self.misses += served is not None
            else:
                self.hits += served is not None
            found.append(slot)
            if served is not None:
                base = index * self.block_size
                start = max(offset - base, 0)
                if isinstance(slot, bytes):
                    served.credit(_source_of(block, start), min(end - base, len(slot)) - start)
                self._touch(block, start, end - base)
            elif insist and self._is_held(block):
                block.read_up_to = self.block_size  # So that its reads are credited to memory.
                self._queues.move(block, self._queues.main)
        return found, claimed

    def _settle(self, pending: PendingBlock, data: bytes | None) -> None:
        block = pending.block
        if block.pending is pending and self._is_held(block):
            if data is None:
                self._remove(block)
            else:
                self._set_data(block, data)
                self._leave_arriving(block)

    def _put(self, file: FileKey, index: int, data: bytes, read_up_to: int) -> None:
        self.misses += 1
        block = Block(file, index, self.charge(file, index))
        if self._find(file, index) is None and self._add_on_trial(block):
            block.read_up_to, block.source = read_up_to, "store"
            self._set_data(block, data)
            self._leave_arriving(block)

    def _wants_piece(self, block: Block) -> bool:
        """A refused piece is not worth a copy that the window would soon drop."""
        self.misses += 1
        return self._queues.admits(block) or self.used + block.charge <= self.capacity

    def _put_piece(self, block: Block, data: bytes) -> None:
        if self._find(block.file, block.part) is None and self._add(block, self._queues.main):
            block.read_up_to = len(data)
            self._set_data(block, data)

    def _reset(self) -> None:
        self._files: dict[Name, dict[tuple[str, Part], Block]] = {}
        self._directories = Directories()
        self._queues: Queues[Block] = Queues(self._budget)
        self._added: OrderedDict[Block, float] = OrderedDict()
        self._fit_loans()

    def _fit_loans(self) -> None:
        self._queues.reserve(sum(self._loans.values()))
        self._make_room(0)

    def _make_room(self, charge: int) -> None:
        for victim in self._queues.victims(charge):
            self._remove(victim)
            self.evictions += 1

    def _find(self, file: FileKey, part: Part) -> Block | None:
        blocks = self._files.get(file.name)
        return None if blocks is None else blocks.get((file.version, part))

    def _is_held(self, block: Block) -> bool:
        return self._find(block.file, block.part) is block

    def _add_on_trial(self, block: Block) -> bool:
        queues = self._queues
        return self._add(block, queues.main if queues.admits(block) else queues.arriving)

    def _add(self, block: Block, queue: Queue) -> bool:
        """Keep a block, if it can fit at all."""
        queues = self._queues
        if block.charge > queues.capacity:
            return False
        if queues.size + block.charge > queues.capacity:
            self._make_room(block.charge)
        name = block.file.name
        if name not in self._files:
            self._files[name] = {}
            self._directories.add(name[1])
        self._files[name][block.file.version, block.part] = block
        queues.add(block, queue)
        return True

    def _set_data(self, block: Block, data: bytes) -> None:
        block.data, block.pending, block.buffer = data, None, None
        if self.max_age is not None:
            self._added[block] = self._clock()

    def _touch(self, block: Block, start: int, end: int) -> None:
        if self._is_held(block):
            self._note_read(block, start, end)
            block.queue.order.move_to_end(block)
            block.last_use = self._queues.now
            self._leave_arriving(block)

    def _note_read(self, block: Block, start: int, end: int) -> None:
        self.hits -= block.read_up_to == _JUST_MISSED
        block.was_hit |= start < block.read_up_to
        block.read_up_to = end

    def _leave_arriving(self, block: Block) -> None:
        if block.queue is self._queues.arriving and block.data and block.read_up_to > 0:
            self._queues.move(block, self._queues.window)

    def _expire(self, max_age: float) -> None:
        """Drop each file whose least recently added block is too old."""
        now = self._clock()
        while self._added:
            oldest, added = next(iter(self._added.items()))
            if now - added <= max_age:
                return
            blocks = self._files[oldest.file.name].values()
            self._remove_all(block for block in blocks if block.data is not None)

    def _remove_all(self, blocks: Iterable[Block]) -> None:
        for block in list(blocks):
            self._remove(block)

    def _remove(self, block: Block) -> None:
        blocks = self._files[block.file.name]
        del blocks[block.file.version, block.part]
        if not blocks:
            del self._files[block.file.name]
            self._directories.remove(block.file.name[1])
        self._queues.remove(block)
        self._added.pop(block, None)
        block.pending = block.data = block.buffer = None

    def _after_fork(self) -> None:
        super()._after_fork()
        blocks = (block for file in self._files.values() for block in file.values())
        self._remove_all(block for block in blocks if block.data is None)
        self.hits = self.misses = self.evictions = 0


def _source_of(block: Block, start: int) -> Source:
    return "memory" if block.was_hit or start < block.read_up_to else block.source
