"""The memory tier: serves cached blocks, and has each missing one fetched once for all readers."""

import contextlib
import copy
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from tffs._interpreter.forks import repair_after_fork
from tffs._interpreter.new_bytes import grow_heap
from tffs.cache.blocks import BlockCache, Slots
from tffs.cache.names import Name
from tffs.cache.pending import PendingBlock
from tffs.cache.served import Source
from tffs.core.read import planner
from tffs.core.read.planner import Piece
from tffs.core.read.tiers import CacheTier, RemoteFile, Tier, size_of
from tffs.core.runtime import Budget, Cancelled, Progress, Served, Task, TaskGroup


class MemoryTier:
    """A block's fetch serves whoever waits for it, so it runs in a group that no call owns."""

    limit = "memory_cache_size"
    _fetches: TaskGroup

    def __init__(self, blocks: BlockCache, below: Tier, tasks: TaskGroup, budget: Budget) -> None:
        self.blocks = blocks
        self._below = below
        self._root = tasks
        self._largest_piece = budget.cached_read
        self._metrics = tasks.metrics
        self._after_fork()
        repair_after_fork(self)

    def may_hold(self, name: Name) -> bool:
        return self.blocks.holds(name) or self._below.may_hold(name)

    def read_spans(
        self,
        file: RemoteFile,
        spans: Sequence[tuple[int, int]],
        known: Mapping[int, bytes],
        served: Served,
    ) -> list[Iterator[bytes | memoryview]]:
        """The parts of each (start, end). `known` has blocks that need no fetching."""
        found: list[Slots] = [[] for _ in spans]
        claimed: dict[int, PendingBlock] = {}
        for slots, (offset, end) in zip(found, spans, strict=True):
            if end <= offset:
                continue
            slots[:], new = self.blocks.claim(file.key, offset, end, served)
            for pending in new:
                if pending.index in known:
                    self.blocks.fill(pending, known[pending.index], "store")
                elif claimed.setdefault(pending.index, pending) is not pending:
                    self.blocks.fail(pending, None)  # Evicted since an earlier span claimed it.
        self._fetch_now(file, list(claimed.values()))
        return [
            self._parts(file, *span, slots, served)
            for span, slots in zip(spans, found, strict=True)
        ]

    def read_ahead(
        self, owner: TaskGroup, file: RemoteFile, offset: int, end: int, request_size: int
    ) -> None:
        """Start to fetch a range. Cancelling `owner` drops the requests that have not begun."""
        _, claimed = self.blocks.claim(file.key, offset, end, None)
        for task, run in self._plan(file, claimed, request_size, owner):
            self._start(file, task, run)

    def read_into(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        pieces: list[Piece],
        known: dict[int, bytes],
        progress: Progress,
        request_size: int | None,
    ) -> None:
        """Uses what is here or `known`, and adds no block.

        A dataset's pieces may be kept just as they were read, since its next epoch asks for the
        same ones. Whole blocks would fetch other ranks' samples too.
        """
        key, size, served = file.key, file.block_size, tasks.served
        total = size_of(pieces)
        if file.bulk == "samples":
            pieces = [piece for piece in pieces if not self._copy_piece(file, piece, served)]
        pieces, copied = planner.copy_from_blocks(known, size, pieces)
        served.credit("store", copied)
        spans = (range(at // size, -(-(at + len(view)) // size)) for at, view in pieces)
        held = self.blocks.peek(key, chain.from_iterable(spans))
        missing, copied = planner.copy_from_blocks(held, size, pieces)
        served.credit("memory", copied)
        if found := total - size_of(missing):
            progress(found)
        self._below.read_into(tasks, file, missing, progress, request_size)
        if file.bulk == "samples" and missing:
            for offset, view in pieces:
                if 0 < len(view) <= self._largest_piece:
                    self.blocks.offer(key, offset, view)

    def discard(self, file: RemoteFile, blocks: range) -> None:
        self._below.discard(file, blocks)
        self.blocks.drop_blocks(file.key, blocks)

    def lowest_cache(self) -> CacheTier:
        return self._below.lowest_cache() or self

    def room(self) -> int:
        return self.blocks.capacity

    def charges(self, file: RemoteFile) -> Iterator[int]:
        return (self.blocks.charge(file.key, index) for index in file.indices)

    def prefetch(
        self, tasks: TaskGroup, file: RemoteFile, blocks: range, progress: Progress
    ) -> None:
        def fetch(group: TaskGroup, run: range) -> None:
            size = file.block_size
            end = min(run.stop * size, file.key.size)
            slots, claimed = self.blocks.claim(file.key, run.start * size, end, None, insist=True)
            self._fetch_now(file, claimed)
            for slot in slots:
                progress(len(self._wait_for(file, slot)[0]))

        limit = planner.part_size(len(blocks) * file.block_size, file.requests_at_once())
        runs = planner.plan_runs(blocks, limit // file.block_size)
        tasks.run_all(fetch, runs, at_once=file.requests_at_once)

    def drop_if_held_below(self, name: Name) -> None:
        if self._below.may_hold(name):
            self.blocks.drop(name)

    def start_pruning(self) -> None:
        """Start the thread that drops old blocks, if they have an age limit and it has not."""
        if self.blocks.max_age is not None and self._pruning.acquire(blocking=False):
            arguments = (weakref.ref(self.blocks), self._closed)
            thread = threading.Thread(target=_prune, args=arguments, name="tffs-prune", daemon=True)
            with contextlib.suppress(RuntimeError):  # Out of threads, or exiting. Reads prune too.
                thread.start()

    def stop_fetching(self) -> None:
        """Cancel the fetches under way. Whoever still needs a block fetches it again."""
        fetches, self._fetches = self._fetches, self._root.child()
        fetches.cancel()

    def close(self) -> None:
        self.stop_fetching()
        self._closed.set()

    def _copy_piece(self, file: RemoteFile, piece: Piece, served: Served) -> bool:
        offset, view = piece
        data = self.blocks.read(file.key, (offset, len(view)), 0, len(view), served)
        if data is not None:
            view[:] = data
        return data is not None

    def _parts(
        self, file: RemoteFile, offset: int, end: int, slots: Slots, served: Served
    ) -> Iterator[bytes | memoryview]:
        start = offset - offset % file.block_size
        for slot in slots:
            block, source = self._wait_for(file, slot)
            if block is not slot:  # `claim` has credited the blocks that were here.
                served.credit(source, min(end, start + len(block)) - max(offset, start))
            if offset <= start and start + len(block) <= end:
                yield block
            else:
                yield memoryview(block)[max(offset - start, 0) : end - start]
            start += file.block_size

    def _wait_for(self, file: RemoteFile, slot: bytes | PendingBlock) -> tuple[bytes, Source]:
        """The block and its source. A cancelled or interrupted fetch is made again."""
        while not isinstance(slot, bytes):
            self._metrics.waiting_for(slot.wait)
            if slot.data is not None:
                return slot.data, slot.block.source
            if slot.error is not None:
                # Each waiter raises its own copy, since a traceback belongs to one thread.
                raise copy.copy(slot.error) from slot.error.__cause__
            self.blocks.fail(slot, None)
            start = slot.index * file.block_size
            [slot], claimed = self.blocks.claim(file.key, start, start + 1, None)
            self._fetch_now(file, claimed)
        return slot, "memory"

    def _fetch_now(self, file: RemoteFile, claimed: list[PendingBlock]) -> None:
        """Fetch the first run in this thread, and the others in the pool."""
        if claimed:
            size = planner.part_size(len(claimed) * file.block_size, file.requests_at_once())
            (first, _), *others = self._plan(file, claimed, size, self._root)
            for task, run in others:
                self._start(file, task, run)
            self._metrics.waiting_for(first.run)

    def _plan(
        self, file: RemoteFile, claimed: list[PendingBlock], request_size: int, owner: TaskGroup
    ) -> list[tuple[Task[None], list[PendingBlock]]]:
        """A task for each run of neighbouring blocks. Whoever waits for a block can run it."""
        by_index = {pending.index: pending for pending in claimed}
        fetches = []
        for indices in planner.plan_runs(sorted(by_index), request_size // file.block_size):
            run = [by_index[index] for index in indices]
            task = Task(partial(self._fetch, file, indices, run, owner))
            for pending in run:
                pending.fetcher = task
            fetches.append((task, run))
        return fetches

    def _start(self, file: RemoteFile, task: Task[None], run: list[PendingBlock]) -> None:
        # glibc gives each thread an arena, which grows to the most that it ever held. If the
        # pool's threads allocated the blocks, a long scan would take nearly twice the budget.
        grow_heap(len(run) * file.block_size)
        for pending in tuple(run):
            pending.keep_buffer(file.new_block(pending.index))
        self._root.pool.start(task)

    def _fetch(
        self, file: RemoteFile, indices: range, run: list[PendingBlock], owner: TaskGroup
    ) -> None:
        waiting = deque(run)
        run.clear()  # A delivered block is the cache's alone to keep or drop.
        failure = None
        try:
            owner.check()
            self._below.read_blocks(
                self._fetches,
                file,
                indices,
                lambda index, data, source: self.blocks.fill(waiting.popleft(), data, source),
                lambda i: waiting[i - waiting[0].index].take_buffer() or file.new_block(i),
            )
        except Cancelled:
            pass
        except Exception as error:
            failure = error
        finally:
            for pending in waiting:
                self.blocks.fail(pending, failure)

    def _after_fork(self) -> None:
        self._fetches = self._root.child()
        self._closed = threading.Event()
        # Acquired once and never released, so that only one pruning thread starts.
        self._pruning = threading.Lock()


def _prune(cache: "weakref.ref[BlockCache]", closed: threading.Event) -> None:
    while not closed.wait(1.0) and (blocks := cache()) is not None:
        blocks.prune()
        del blocks
