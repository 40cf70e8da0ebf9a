"""Replays a trace through tffs's own block cache, and through the policies it is compared with."""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks.sizing.traces import Read
from tffs.cache.blocks import BlockCache, FileKey
from tffs.cache.served import Served

Block = tuple[FileKey, int]


class Outcome(NamedTuple):
    hit_ratio: float
    bytes_fetched: int


class _Access(NamedTuple):
    block: Block
    size: int
    start: int
    end: int
    bulk: bool


Policy = Callable[[Sequence[_Access], int, int], Iterator[bool]]


def replay(reads: Sequence[Read], capacity: int, block_size: int) -> dict[str, Outcome]:
    """Every policy's result. Read-ahead is left out: it changes when a block comes, not whether."""
    accesses = list(_cut(reads, capacity, block_size))
    outcomes = {}
    for name, policy in POLICIES.items():
        hits = list(policy(accesses, capacity, block_size))
        missed = [access for access, hit in zip(accesses, hits, strict=True) if not hit]
        fetched = sum(each.end - each.start if each.bulk else each.size for each in missed)
        outcomes[name] = Outcome(sum(hits) / len(hits), fetched)
    return outcomes


def _cut(reads: Sequence[Read], capacity: int, block_size: int) -> Iterator[_Access]:
    for file, offset, length, bulk in reads:
        bulk = bulk or length > max(capacity // 4, block_size)
        for index in range(offset // block_size, (offset + length - 1) // block_size + 1):
            base = index * block_size
            size = min(block_size, file.size - base)
            span = max(offset, base), min(offset + length, base + size)
            yield _Access((file, index), size, *span, bulk)


def _tffs(accesses: Sequence[_Access], capacity: int, block_size: int) -> Iterator[bool]:
    cache = BlockCache(capacity, block_size, max_age=None, clock=time.monotonic)
    for (file, index), _, start, end, bulk in accesses:
        if bulk:
            yield cache.has(file, index)
            continue
        _, claimed = cache.claim(file, start, end, Served())
        for pending in claimed:
            cache.fill(pending, b"x", "store")  # A block is charged by its place in its file.
        yield not claimed


def _queue(
    accesses: Sequence[_Access], capacity: int, block_size: int, *, hits_count: bool
) -> Iterator[bool]:
    held: OrderedDict[Block, int] = OrderedDict()
    used = 0
    for access in accesses:
        hit = access.block in held
        yield hit
        if hit and hits_count:
            held.move_to_end(access.block)
        elif not hit and not access.bulk:
            held[access.block] = access.size
            used += access.size
            while used > capacity:
                used -= held.popitem(last=False)[1]


def _belady(accesses: Sequence[_Access], capacity: int, block_size: int) -> Iterator[bool]:
    """Evicts what is needed last. The optimum for blocks of one size, and close to it otherwise."""
    next_uses: list[float] = []
    upcoming: dict[Block, int] = {}
    for position in reversed(range(len(accesses))):
        next_uses.append(upcoming.get(accesses[position].block, math.inf))
        upcoming[accesses[position].block] = position
    held: dict[Block, int] = {}  # The position of each block's latest access.
    farthest: list[tuple[float, int]] = []
    used = 0
    for position, access in enumerate(accesses):
        hit, next_use = access.block in held, next_uses.pop()
        yield hit
        if hit or not access.bulk:
            used += 0 if hit else access.size
            held[access.block] = position
            heapq.heappush(farthest, (-next_use, position))
        while used > capacity:
            _, entered = heapq.heappop(farthest)
            if held.get(accesses[entered].block) == entered:
                del held[accesses[entered].block]
                used -= accesses[entered].size


POLICIES: dict[str, Policy] = {
    "tffs": _tffs,
    "LRU": partial(_queue, hits_count=True),
    "least recently added": partial(_queue, hits_count=False),
    "Belady's optimum": _belady,
}
