"""An epoch's plan: how much each rank takes of each source, in which batches, and what is left."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy

from tffs.datasets.order.windows import (
    WINDOW,
    Integers,
    PassOrder,
    SampleRanges,
    SampleSizes,
    SampleWindow,
    joined,
)


class Stretch(NamedTuple):
    """A part of an epoch that was run at one world size, and the samples that each rank took."""

    world_size: int
    taken: int


def samples_used(stretches: Iterable[Stretch]) -> int:
    """The samples that all ranks have had."""
    return sum(world_size * taken for world_size, taken in stretches)


class EpochPlan:
    """A source is used in passes, each in a new order, and an epoch goes on where the last ended.

    For all but a Mixture, a pass is an epoch. `draws` has each source's sizes, and how many of its
    samples an epoch has. `stretches` ends with the one that is to be run.
    """

    def __init__(
        self,
        draws: Sequence[tuple[SampleSizes, int]],
        seed: int | None,
        epoch: int,
        stretches: Sequence[Stretch],
    ) -> None:
        self._draws, self._seed, self._epoch, self._stretches = draws, seed, epoch, stretches
        # For each pass of each source, the part of it that lies in this epoch.
        self._passes: list[tuple[int, int, int]] = []
        self._firsts = [0]
        for sizes, samples in draws:
            start, stop, size = epoch * samples, (epoch + 1) * samples, sizes.samples or 1
            for number in range(start // size, -(-stop // size)):
                base = number * size
                self._passes.append((number, max(start - base, 0), min(stop - base, size)))
            self._firsts.append(len(self._passes))
        # For each stretch, the samples of each pass that each rank was given, and that it used.
        self._given: list[Integers] = []
        self._used: list[Integers] = []
        left = numpy.array([stop - start for _, start, stop in self._passes], numpy.int64)
        for world_size, taken in stretches:
            given = _dealt(left, world_size)
            self._given.append(given)
            self._used.append(numpy.array([self._first_of(row, taken) for row in given]))
            left = left - self._used[-1].sum(axis=0)

    def window_size(self, draw: int) -> int:
        """The sources of a Mixture share one window's bytes, in proportion to their samples."""
        return max(WINDOW * self._draws[draw][1] // sum(n for _, n in self._draws), 1)

    def turns(self, rank: int) -> Iterator[int]:
        """Which source each of a rank's remaining samples comes from."""
        counts = self._by_source(self._given[-1][rank])
        return (turn(at, counts)[0] for at in range(self._stretches[-1].taken, sum(counts)))

    def windows(self, draw: int, rank: int) -> Iterator[SampleWindow]:
        """A rank's remaining samples of one source."""
        (sizes, samples), last = self._draws[draw], len(self._stretches) - 1
        for index in range(self._firsts[draw], self._firsts[draw + 1]):
            skip = int(self._used[-1][rank, index])
            if skip == self._given[-1][rank, index]:
                continue
            number, start, stop = self._passes[index]
            seed = None if self._seed is None else (self._seed, draw, number)
            order = PassOrder(sizes, seed, self.window_size(draw))
            [ranges] = order.runs(samples).cut([start, stop])
            for stretch in range(last):
                ranges = self._left_after(stretch, index, order, ranges)
            [ranges] = ranges.cut(self._edges(last, index)[rank : rank + 2])
            for window in order.windows(ranges, (self._epoch, last, rank), skip):
                yield window._replace(pass_number=number)

    def _left_after(
        self, stretch: int, index: int, order: PassOrder, ranges: SampleRanges
    ) -> SampleRanges:
        """What all ranks left of a pass, in an earlier stretch."""
        left: list[SampleRanges] = []
        for rank, share in enumerate(ranges.cut(self._edges(stretch, index))):
            used = int(self._used[stretch][rank, index])
            left += order.unused(share, (self._epoch, stretch, rank), used)
        return joined(left)

    def _edges(self, stretch: int, index: int) -> list[int]:
        return [0, *accumulate(self._given[stretch][:, index].tolist())]

    def _by_source(self, of_passes: Integers) -> list[int]:
        return [int(of_passes[a:b].sum()) for a, b in pairwise(self._firsts)]

    def _first_of(self, given: Integers, taken: int) -> Integers:
        """How many of a rank's first `taken` samples come from each pass."""
        used, counts = numpy.zeros_like(given), self._by_source(given)
        total = sum(counts)
        for count, (a, b) in zip(counts, pairwise(self._firsts), strict=True):
            own = _among_first(taken, count, total)
            used[a:b] = numpy.diff(numpy.minimum(given[a:b].cumsum(), own), prepend=0)
            taken, total = taken - own, total - count
        return used


def turn(position: int, counts: Sequence[int]) -> tuple[int, int]:
    """Which source has this position, and how many it had before. Sources take even turns."""
    total = sum(counts)
    for source, count in enumerate(counts):
        before = _among_first(position, count, total)
        if _among_first(position + 1, count, total) > before:
            return source, before
        position, total = position - before, total - count
    raise IndexError(position)


def batch_sizes(
    samples: int, rank: int, stretch: Stretch, batch_size: int, *, drop_last: bool
) -> Iterator[int]:
    """A rank's remaining batches, if all had `samples` when the stretch began.

    Ranks differ only in the last batch. It has the size 0 where no sample is left for this rank.
    """
    left, extra = divmod(samples - stretch.world_size * stretch.taken, stretch.world_size)
    if drop_last:
        extra, left = 0, left - left % batch_size
    while left + bool(extra) > batch_size:
        # One sample is kept back, if some ranks would otherwise have none for their last batch.
        size = batch_size - 1 if left == batch_size > 1 else batch_size
        left -= size
        yield size
    if left or extra:
        yield left + (rank < extra)


def count_batches(samples: int, world_size: int, batch_size: int, *, drop_last: bool) -> int:
    step = world_size * batch_size
    return samples // step if drop_last else -(-samples // step)


def _among_first(length: int, count: int, total: int) -> int:
    """How many of `count` evenly spread items are among the first `length` of `total`."""
    return (length * count + total // 2) // total if total else 0


def _dealt(counts: Integers, world_size: int) -> Integers:
    """What each rank gets of each count, if all the samples are dealt out like cards."""
    ends = numpy.append(0, numpy.cumsum(counts))
    dealt: Integers = (ends + numpy.arange(world_size)[::-1, None]) // world_size
    return dealt[:, 1:] - dealt[:, :-1]
