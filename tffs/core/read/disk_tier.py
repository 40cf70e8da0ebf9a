"""The disk tier: reads the blocks that it has, and keeps those that come from below."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from tffs.cache.admission import Demand
from tffs.cache.names import Name
from tffs.cache.served import Source
from tffs.core.read import planner
from tffs.core.read.planner import Piece
from tffs.core.read.tiers import (
    Allocate,
    BlocksOfPieces,
    CacheTier,
    Deliver,
    LowerTier,
    RemoteFile,
    size_of,
)
from tffs.core.runtime import Budget, Metrics, NewBytes, Progress, TaskGroup, no_progress

if TYPE_CHECKING:  # Few programs need SQLite, and it is slow to import.
    from tffs.cache.disk.tier import Claim, DiskCache

# Another process's download that receives nothing for this long is stopped or stalled.
_LONGEST_WAIT_SECONDS = 3.0

# A waiter sleeps for about half of what the rest takes on one connection. Waking for each block
# cost four processes more CPU than the download did.
_FOLLOWED_BYTES_PER_SECOND = 200e6

# Threads that fill neighbouring memory slow each other: in a sweep, 16 MiB each cost a tenth more.
_READ_BYTES = 64 << 20


class DiskTier:
    limit = "disk_cache_size"

    def __init__(
        self, cache: "DiskCache", below: LowerTier, budget: Budget, metrics: Metrics
    ) -> None:
        self._cache = cache
        self._below = below
        self._reads_at_once = budget.disk_reads_at_once
        self._metrics = metrics

    def may_hold(self, name: Name) -> bool:
        return True

    def read_blocks(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        run: range,
        deliver: Deliver,
        allocate: Allocate,
        pieces: BlocksOfPieces | None = None,
        *,
        insist: bool = False,
    ) -> None:
        """Blocks of a bulk read may go straight to its `pieces`. `insist` admits all blocks."""
        samples = pieces if file.bulk == "samples" else None
        # Several reads of an epoch share a block. Only the one that wants its start visits it.
        unvisited = {index for index in run if samples and not samples.wants_start(index)}
        demand = Demand(insist, samples is not None, unvisited)

        def fetch(claim: "Claim") -> None:
            blocks = run[: claim.count]
            if samples and not claim.is_kept:
                # Rounding out to blocks would fetch a seventh more, only to drop it soon.
                self._below.read_into(tasks, file, samples.within(blocks), no_progress, sys.maxsize)
                for index in blocks:
                    claim.store(b"".join(samples.destination(index)) or None)
            else:
                keep = partial(_store_and_deliver, claim.store, deliver)
                self._below.read_blocks(tasks, file, blocks, keep, allocate, claim.beat)

        entries = self._cache.entries(file.key, file.block_size)
        heartbeat = None
        while run and entries is not None:
            stop = self.read_stored(tasks, file, run, deliver, allocate, pieces)
            if stop > run.start:
                run, heartbeat = range(stop, run.stop), None
                continue
            if (count := self._cache.claim(entries, run, fetch, demand)) is not None:
                run = run[count:]
                continue
            # Another process is fetching the first block.
            heartbeat = heartbeat or self._cache.heartbeat(entries)
            if heartbeat.silent_seconds >= _LONGEST_WAIT_SECONDS:
                break
            tasks.check()
            heartbeat.wait(len(run) * file.block_size / _FOLLOWED_BYTES_PER_SECOND)
        if run:
            self._below.read_blocks(tasks, file, run, deliver, allocate)

    def read_into(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        pieces: list[Piece],
        progress: Progress,
        request_size: int | None,
    ) -> None:
        """First what is on disk, on a few threads, and then the rest, on many."""
        blocks = BlocksOfPieces(file, pieces)
        missing: list[int] = []

        def from_disk(group: TaskGroup, run: range) -> None:
            deliver = partial(blocks.deliver, group)
            stop = self.read_stored(group, file, run, deliver, file.new_block, blocks)
            progress(blocks.size(range(run.start, stop)))
            missing.extend(range(stop, run.stop))

        def from_anywhere(group: TaskGroup, run: range) -> None:
            deliver = partial(blocks.deliver, group)
            insist = file.bulk == "model"
            self.read_blocks(group, file, run, deliver, file.new_block, blocks, insist=insist)
            progress(blocks.size(run))

        wanted = blocks.indices()
        # The last runs are short, so that the cores finish together.
        tail = max(len(wanted) - self._reads_at_once * _READ_BYTES // file.block_size, 0)
        runs = _runs(file, wanted[:tail], _READ_BYTES) + _runs(
            file, wanted[tail:], _READ_BYTES // 8
        )
        tasks.run_all(from_disk, runs, at_once=self._reads_at_once)
        limit = request_size or planner.part_size(size_of(pieces), file.requests_at_once())
        runs = _runs(file, sorted(missing), limit)
        tasks.run_all(from_anywhere, runs, at_once=file.requests_at_once)

    def discard(self, file: RemoteFile, blocks: range) -> None:
        if entries := self._cache.entries(file.key, file.block_size):
            entries.spoil(blocks)
        self._below.discard(file, blocks)

    def lowest_cache(self) -> CacheTier | None:
        return self if self._cache.is_writable() else self._below.lowest_cache()

    def room(self) -> int:
        return self._cache.room()

    def charges(self, file: RemoteFile) -> Iterator[int]:
        entries = self._cache.entries(file.key, file.block_size)
        return map(file.block_length if entries is None else entries.charge, file.indices)

    def prefetch(
        self, tasks: TaskGroup, file: RemoteFile, blocks: range, progress: Progress
    ) -> None:
        def fetch(group: TaskGroup, run: range) -> None:
            self.read_blocks(group, file, run, lambda *block: None, file.new_block, insist=True)
            progress(sum(map(file.block_length, run)))

        limit = planner.part_size(len(blocks) * file.block_size, file.requests_at_once())
        tasks.run_all(fetch, _runs(file, blocks, limit), at_once=file.requests_at_once)
        self._cache.note_seen(file.key)

    def read_stored(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        indices: range,
        deliver: Deliver,
        allocate: Allocate,
        pieces: BlocksOfPieces | None = None,
    ) -> int:
        """Read blocks as far as the disk has them. Returns the index of the first that it lacks."""
        entries = self._cache.entries(file.key, file.block_size)
        if entries is None:
            return indices.start
        for run in entries.split(indices):
            blocks = [pieces.destination(index) if pieces else [] for index in run]
            new: dict[int, NewBytes] = {}
            for index, views in zip(run, blocks, strict=True):
                if not views:
                    if not new and not entries.may_have(index):
                        return run.start
                    new[index] = allocate(index)
                    blocks[index - run.start] = [new[index].view]
            # A block that a neighbouring run brought is no sign that its entry is being reused.
            is_edge = file.bulk == "samples" and len(new) == len(run)
            now = None if is_edge and pieces and pieces.has_whole_block() else self._cache.clock()
            stop = run.start + tasks.guard(None, entries.read_into, run.start, blocks, now)
            size = min(stop * file.block_size, file.key.size) - run.start * file.block_size
            self._metrics.bytes_from_disk += size
            for index in range(run.start, stop):
                if index in new:
                    deliver(index, new[index].finish(), "disk")
                else:
                    tasks.served.credit("disk", file.block_length(index))
            if stop < run.stop:
                return stop
        return indices.stop


def _runs(file: RemoteFile, indices: Iterable[int], size: int) -> list[range]:
    return list(planner.plan_runs(indices, size // file.block_size))


def _store_and_deliver(
    store: Callable[[bytes], None], deliver: Deliver, index: int, data: bytes, source: Source
) -> None:
    store(data)  # First, since a worker may exit as soon as it has its last block.
    deliver(index, data, source)
