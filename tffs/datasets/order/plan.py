"""An epoch's plan: how much each rank takes of each source, in which batches, and what is left."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy

from tffs.datasets.order.homes import deal, with_world_size
from tffs.datasets.order.ranges import Integers, edges_of
from tffs.datasets.order.supply import Deal, Supply
from tffs.datasets.order.windows import WINDOW, SampleSizes, SampleWindow


class Stretch(NamedTuple):
    """A part of an epoch that was run at one world size, and the samples that each rank took."""

    world_size: int
    taken: int


class Phase(NamedTuple):
    """A part of a job that had one mixture, and how far it came. Most jobs have only one."""

    draws: tuple[tuple[int, int], ...]
    """Each source's number, and how many of its samples an epoch has."""
    epoch: int = 0
    stretches: tuple[Stretch, ...] = ()
    world_sizes: tuple[int, ...] | None = ()
    """Those up to the first stretch, which decide the homes. None in an epoch of version 1."""

    def continued(self, world_size: int) -> "Phase":
        """With a last stretch of this world size."""
        if self.stretches and self.stretches[-1].world_size == world_size:
            return self
        phase = self._replace(stretches=(*self.stretches, Stretch(world_size, 0)))
        if self.stretches or self.world_sizes is None:
            return phase
        return phase._replace(world_sizes=phase.all_world_sizes())

    def all_world_sizes(self) -> tuple[int, ...]:
        if (world_sizes := self.world_sizes) is None:
            return ()
        for world_size, _ in self.stretches:
            world_sizes = with_world_size(world_sizes, world_size)
        return world_sizes


def samples_used(stretches: Iterable[Stretch]) -> int:
    """The samples that all ranks have had."""
    return sum(world_size * taken for world_size, taken in stretches)


class EpochPlan:
    """The rest of the last phase's epoch, which runs in that phase's last stretch.

    `sources` has the sizes for each number that this phase draws. Earlier phases are replayed, to
    find what they left of those sources. `seed` is None for the sources' own order.
    """

    def __init__(
        self, sources: Mapping[int, SampleSizes], seed: int | None, phases: Sequence[Phase]
    ) -> None:
        self._supplies = {n: Supply(sizes, seed, n) for n, sizes in sources.items()}
        epoch = used = 0  # Where the phase began.
        for index, phase in enumerate(phases):
            whole = [samples for _, samples in phase.draws]
            counts = apportion(max(sum(whole) - used, 0), whole)
            if phase.epoch > epoch:
                for (number, samples), first in zip(phase.draws, counts, strict=True):
                    if supply := self._supplies.get(number):
                        supply.skip(first + (phase.epoch - epoch - 1) * samples, samples)
                counts, used = whole, 0
            epoch, used = phase.epoch, used + samples_used(phase.stretches)
            self._begin(phase, counts)
            if index < len(phases) - 1:
                for draw, (number, samples) in enumerate(phase.draws):
                    if supply := self._supplies.get(number):
                        supply.use(self._deals[draw], samples)

    @property
    def world_size(self) -> int:
        return self._phase.stretches[-1].world_size

    def number(self, draw: int) -> int:
        return self._phase.draws[draw][0]

    def window_size(self, draw: int) -> int:
        """The sources of a Mixture share one window's bytes, in proportion to their samples."""
        draws = self._phase.draws
        return max(WINDOW * draws[draw][1] // sum(samples for _, samples in draws), 1)

    def turns(self, rank: int) -> Iterator[int]:
        """Which source each of a rank's remaining samples comes from."""
        counts = [int(deals[-1].given[rank]) for deals in self._deals]
        return (turn(at, counts)[0] for at in range(self._phase.stretches[-1].taken, sum(counts)))

    def windows(self, draw: int, rank: int) -> Iterator[SampleWindow]:
        """A rank's remaining samples of one source."""
        number, samples = self._phase.draws[draw]
        return self._supplies[number].windows(self._deals[draw], samples, rank)

    def _begin(self, phase: Phase, counts: list[int]) -> None:
        """Deals out so many samples of each source, and again what each stretch left of them."""
        self._phase, left = phase, numpy.array(counts, numpy.int64)
        self._deals: list[list[Deal]] = [[] for _ in counts]
        for stretch, (world_size, taken) in enumerate(phase.stretches):
            given = deal(left, world_size)
            used = _first_of(given, taken)
            so_far = phase._replace(stretches=phase.stretches[: stretch + 1]).all_world_sizes()
            homes = None if phase.world_sizes is None else so_far
            for draw, before in enumerate(edges_of(left)[:-1].tolist()):
                place = (phase.epoch, stretch), self.window_size(draw), homes
                self._deals[draw].append(Deal(given[:, draw], used[:, draw], before, *place))
            left = left - used.sum(axis=0)


def _first_of(given: Integers, taken: int) -> Integers:
    """How many of each rank's first `taken` samples come from each source."""
    used = numpy.zeros_like(given)
    for rank, counts in enumerate(given.tolist()):
        left, total = taken, sum(counts)
        for draw, count in enumerate(counts):
            used[rank, draw] = own = _among_first(left, count, total)
            left, total = left - own, total - count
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
    samples: int, rank: int, world_size: int, batch_size: int, *, drop_last: bool
) -> Iterator[int]:
    """A rank's remaining batches, if so many samples are left for all.

    Ranks differ only in the last batch. It has the size 0 where no sample is left for this rank.
    """
    left, extra = divmod(samples, world_size)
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


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`. Those with the largest remainders are rounded up."""
    whole = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(counts)), key=lambda n: counts[n] - exact[n])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


def _among_first(length: int, count: int, total: int) -> int:
    """How many of `count` evenly spread items are among the first `length` of `total`."""
    return (length * count + total // 2) // total if total else 0
