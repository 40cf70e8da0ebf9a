"""Which files of a stream go to which rank and worker. Each process works out its own share."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tffs.datasets.order.seeds import shuffled


class FilePart(NamedTuple):
    """Of one file's samples, those at `first`, `first + step` and so on."""

    file: int
    size: int
    first: int = 0
    step: int = 1

    def shared(self, index: int, count: int) -> "FilePart":
        return FilePart(self.file, self.size, self.first + index * self.step, self.step * count)


class StreamSettings(NamedTuple):
    """All that decides the order of one process's samples, but for the epoch."""

    files: str
    shuffle: bool
    seed: int
    shuffle_buffer: int
    samples_per_rank: int | None
    rank: int
    world_size: int
    worker: int
    num_workers: int


def rank_share(sizes: Iterable[int], settings: StreamSettings, epoch: int) -> list[FilePart]:
    parts = whole_files(sizes)
    # A rank keeps its files from epoch to epoch, so that its machine's caches go on hitting.
    if settings.shuffle:
        parts = shuffled(parts, settings.seed, "ranks")
    parts = _split(parts, settings.rank, settings.world_size)
    if settings.shuffle:
        parts = shuffled(parts, settings.seed, epoch, settings.rank, "files")
    return parts


def worker_share(of_rank: list[FilePart], settings: StreamSettings) -> list[FilePart]:
    evenly = settings.samples_per_rank is not None
    return _split(of_rank, settings.worker, settings.num_workers or 1, evenly=evenly)


def quota(settings: StreamSettings) -> int | None:
    """A worker's part of `samples_per_rank`. It is the same on every rank, so batches agree."""
    if settings.samples_per_rank is None:
        return None
    return len(range(settings.worker, settings.samples_per_rank, settings.num_workers or 1))


def whole_files(sizes: Iterable[int]) -> list[FilePart]:
    return [FilePart(file, size) for file, size in enumerate(sizes)]


def size_of(parts: Iterable[FilePart]) -> float:
    """The bytes that the parts' samples take."""
    return sum(part.size / part.step for part in parts)


def _split(
    parts: Sequence[FilePart], index: int, count: int, *, evenly: bool = False
) -> list[FilePart]:
    """The share of one of `count` readers. The shares together hold each sample once.

    Parts stay whole if there are enough to go round, so that no file is fetched twice. `evenly`
    has all readers share those that are left over instead.
    """
    if count == 1:
        return list(parts)
    filled = [part for part in parts if part.size]
    # The first reader gets the empty files, so that one whose format forbids that is reported.
    empty = [] if index else [part for part in parts if not part.size]
    if evenly:
        whole = len(filled) - len(filled) % count
        left_over = [
            part.shared((index + turn) % count, count) for turn, part in enumerate(filled[whole:])
        ]
        return _deal(filled[:whole], index, count) + left_over + empty
    if len(filled) >= count or not filled:
        return _deal(filled, index, count) + empty
    return [_share(filled, index, count), *empty]


def _deal(parts: Sequence[FilePart], index: int, count: int) -> list[FilePart]:
    """Each part goes to whoever has the fewest bytes so far."""
    loads = [(0.0, reader) for reader in range(count)]
    share = []
    for part in parts:
        load, reader = loads[0]
        heapq.heapreplace(loads, (load + part.size / part.step, reader))
        if reader == index:
            share.append(part)
    return share


def _share(parts: Sequence[FilePart], index: int, count: int) -> FilePart:
    """Each part gets a reader, and each further reader joins where the load is greatest."""
    readers = [1] * len(parts)
    loads = sorted((-part.size / part.step, position) for position, part in enumerate(parts))
    for _ in range(count - len(parts)):
        position = loads[0][1]
        readers[position] += 1
        load = parts[position].size / parts[position].step / readers[position]
        heapq.heapreplace(loads, (-load, position))
    position = 0
    while index >= readers[position]:
        index -= readers[position]
        position += 1
    return parts[position].shared(index, readers[position])
