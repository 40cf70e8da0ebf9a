"""Replays reads through a cache of any size: with tffs's policy, with LRU and with the optimum.

Read-ahead is left out, since it changes when a block comes, and not whether.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tffs.cache.names import FileKey, hash_of
from tffs.cache.queues import Item, Queues
from tffs.cache.traces import Read


class Access(NamedTuple):
    """A use of one block, or of a part of one that lies between the edges of bulk reads."""

    key: int
    size: int
    is_model: bool


class Outcome(NamedTuple):
    hit_ratio: float  # Of the bytes.
    bytes_fetched: int


def accesses_of(reads: Sequence[Read], block_size: int) -> list[Access]:
    """A read that goes on inside the block where the last one ended is no new use of it."""
    accesses = []
    edges = _edges_of_bulk_reads(reads)
    ends: dict[tuple[int, FileKey], int] = {}
    for file, offset, length, bulk, process in reads:
        first, end, cuts = offset // block_size, offset + length, edges.get(file, [])
        if not bulk and offset % block_size and ends.get((process, file)) == offset:
            first += 1
        ends[process, file] = 0 if bulk else end
        for start in range(first * block_size, end, block_size):
            stop = min(start + block_size, file.size)
            low, high = (max(start, offset), min(stop, end)) if bulk else (start, stop)
            inside = cuts[bisect_right(cuts, low) : bisect_left(cuts, high)]
            for part in pairwise([low, *inside, high]):
                accesses.append(Access(hash_of(file, part), part[1] - part[0], bulk == "model"))
    return accesses


def _edges_of_bulk_reads(reads: Sequence[Read]) -> dict[FileKey, list[int]]:
    """Every read is cut at all of these, so that a byte has one key however it is read."""
    edges: defaultdict[FileKey, set[int]] = defaultdict(set)
    for read in reads:
        if read.bulk:
            edges[read.file] |= {read.offset, read.offset + read.length}
    return {file: sorted(offsets) for file, offsets in edges.items()}


def replay(accesses: Sequence[Access], capacity: int, policy: str) -> Outcome:
    """`policy` is a key of `POLICIES`. The cache starts empty."""
    hits = POLICIES[policy](accesses, capacity)
    fetched = sum(access.size for access, hit in zip(accesses, hits, strict=True) if not hit)
    return Outcome(1 - fetched / sum(access.size for access in accesses), fetched)


class _Resident(Item):
    __slots__ = ("key",)

    def __init__(self, key: int, size: int) -> None:
        super().__init__(size)
        self.key = key

    def history_key(self) -> int:
        return self.key


def _tffs(accesses: Sequence[Access], capacity: int) -> Iterator[bool]:
    queues: Queues[_Resident] = Queues(capacity)
    held: dict[int, _Resident] = {}
    for key, size, is_model in accesses:
        yield key in held
        if resident := held.get(key):
            resident.was_hit = True
            queues.move(resident, resident.queue)
        elif size <= queues.capacity:
            resident = _Resident(key, size)
            queue = queues.main if queues.admits(resident) or is_model else queues.window
            for victim in queues.victims(size):
                queues.remove(held.pop(victim.key))
            held[key] = resident
            queues.add(resident, queue)


def _lru(accesses: Sequence[Access], capacity: int) -> Iterator[bool]:
    held: OrderedDict[int, int] = OrderedDict()
    used = 0
    for key, size, _ in accesses:
        yield key in held
        used += size - held.pop(key, 0)
        held[key] = size
        while used > capacity:
            used -= held.popitem(last=False)[1]


def _optimum(accesses: Sequence[Access], capacity: int) -> Iterator[bool]:
    """Belady's: evict what is needed last. Exact for blocks of one size, and close otherwise."""
    next_uses = []
    upcoming: dict[int, int] = {}
    for position in reversed(range(len(accesses))):
        next_uses.append(upcoming.get(accesses[position].key, len(accesses)))
        upcoming[accesses[position].key] = position
    held: dict[int, int] = {}
    # A hit leaves its old entry here. That one's use is past, so all that are held come before it.
    farthest: list[tuple[int, int]] = []
    used = 0
    for key, size, _ in accesses:
        yield key in held
        used += size - held.get(key, 0)
        held[key] = size
        heapq.heappush(farthest, (-next_uses.pop(), key))
        while used > capacity:
            used -= held.pop(heapq.heappop(farthest)[1])


POLICIES: dict[str, Callable[[Sequence[Access], int], Iterator[bool]]] = {
    "tffs": _tffs,
    "LRU": _lru,
    "optimum": _optimum,
}
