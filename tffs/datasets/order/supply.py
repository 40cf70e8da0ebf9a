"""The samples that one source has still to give, and which of them each rank gets in an epoch.

A source is used in passes, each in a new order, and an epoch goes on where the last one ended. For
all but a Mixture, a pass is an epoch.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy

from tffs.datasets.order.homes import Homes, deal
from tffs.datasets.order.ranges import Integers, Noise, SampleRanges, edges_of, joined, spread
from tffs.datasets.order.windows import SampleSizes, SampleWindow, ShareOrder


class Deal(NamedTuple):
    """How one stretch of an epoch shares out one source."""

    given: Integers
    """The samples that each rank gets."""
    used: Integers
    """How many of them it has taken."""
    dealt_before: int
    """The samples of other sources, which decide who gets the odd ones."""
    label: tuple[int, int]
    """The epoch and the stretch."""
    window: int
    world_sizes: tuple[int, ...] | None
    """Those that decide the homes, or None if there are none."""


class _Part(NamedTuple):
    """What an epoch has of one pass."""

    number: int
    samples: int
    deals: list[Deal]


class Supply:
    """`drawn` is always a whole epoch's samples, which decide how long a new pass's runs are."""

    def __init__(self, sizes: SampleSizes, seed: int | None, number: int) -> None:
        self._sizes = sizes
        self._seed = None if seed is None else (seed, number)
        self._begun: dict[int, SampleRanges] = {}  # The unused samples of each pass that has some.
        self._next_pass = 0
        self._homes: dict[tuple[int, ...], Homes] = {}

    def skip(self, samples: int, drawn: int) -> None:
        """Drops the next samples, which whole epochs have used."""
        for number in list(self._begun):
            taken = min(samples, self._unused(number))
            self._keep(number, [self._after(number, taken, drawn)])
            samples -= taken
        passes, taken = divmod(samples, self._sizes.samples or 1)
        self._next_pass += passes
        if taken:
            self._keep(self._next_pass, [self._after(self._next_pass, taken, drawn)])

    def use(self, deals: Sequence[Deal], drawn: int) -> None:
        """Drops the samples that the ranks took of an epoch that they did not finish."""
        parts = self._parts(deals)
        while parts and not any(each.used.any() for each in parts[-1].deals):
            parts.pop()
        for number, samples, own in parts:
            left = []
            if sum(each.used.sum() for each in own) < samples:
                left.append(self._left(number, samples, own, drawn))
            if samples < self._unused(number):
                left.append(self._after(number, samples, drawn))
            self._keep(number, left)

    def windows(self, deals: Sequence[Deal], drawn: int, rank: int) -> Iterator[SampleWindow]:
        """A rank's remaining samples, in the last of the deals."""
        for number, samples, (*earlier, last) in self._parts(deals):
            if last.used[rank] == last.given[rank]:
                continue
            ranges = self._by_rank(self._left(number, samples, earlier, drawn), last)
            [share] = ranges.cut(edges_of(last.given)[rank : rank + 2].tolist())
            for window in self._order(number, last, rank).windows(share, int(last.used[rank])):
                yield window._replace(pass_number=number)

    def _parts(self, deals: Sequence[Deal]) -> list[_Part]:
        """Shares out the deals among the passes. A rank uses its passes in turn."""
        wanted, parts = int(deals[0].given.sum()) if deals else 0, []
        numbers = chain(self._begun, count(self._next_pass))
        while wanted:
            number = next(numbers)
            parts.append(_Part(number, min(wanted, self._unused(number)), []))
            wanted -= parts[-1].samples
        left = numpy.array([part.samples for part in parts], numpy.int64)
        for each in deals:
            given = deal(left, len(each.given), each.dealt_before)
            used = numpy.diff(numpy.minimum(given.cumsum(1), each.used[:, None]), prepend=0)
            for index, part in enumerate(parts):
                part.deals.append(each._replace(given=given[:, index], used=used[:, index]))
            left = left - used.sum(axis=0)
        return parts

    def _unused(self, number: int) -> int:
        begun = self._begun.get(number)
        return self._sizes.samples if begun is None else int(begun.counts.sum())

    def _ranges(self, number: int, drawn: int) -> SampleRanges:
        """The unused samples of a pass, in the order in which epochs get them."""
        if number in self._begun:
            return self._begun[number]
        runs = self._sizes.runs(drawn, shuffle=self._seed is not None)
        if self._seed is not None:
            runs = runs.pick(spread(runs.run, Noise((*self._seed, number))))
        return runs._replace(run=numpy.arange(len(runs.run)))

    def _after(self, number: int, samples: int, drawn: int) -> SampleRanges:
        return next(self._ranges(number, drawn).cut([samples, self._unused(number)]))

    def _keep(self, number: int, left: list[SampleRanges]) -> None:
        if any(len(ranges.run) for ranges in left):
            self._begun[number] = joined(left)
        else:
            self._begun.pop(number, None)
        self._next_pass = max(self._next_pass, number + 1)

    def _left(self, number: int, samples: int, deals: Sequence[Deal], drawn: int) -> SampleRanges:
        """What all ranks left of a pass's next samples, in these deals."""
        [ranges] = self._ranges(number, drawn).cut([0, samples])
        for each in deals:
            shares = self._by_rank(ranges, each).cut(edges_of(each.given).tolist())
            ranges = joined(
                unused
                for rank, share in enumerate(shares)
                for unused in self._order(number, each, rank).unused(share, int(each.used[rank]))
            )
        return ranges

    def _by_rank(self, ranges: SampleRanges, each: Deal) -> SampleRanges:
        if not (self._seed and each.world_sizes and self._sizes.is_cacheable):
            return ranges
        if each.world_sizes not in self._homes:
            self._homes[each.world_sizes] = Homes(self._sizes, self._seed, each.world_sizes)
        return self._homes[each.world_sizes].by_rank(ranges, each.given)

    def _order(self, number: int, each: Deal, rank: int) -> ShareOrder:
        seed = self._seed and (*self._seed, number, *each.label, rank)
        is_dealt_anew = each.world_sizes is None or not self._sizes.is_cacheable
        return ShareOrder(self._sizes, seed, each.window, is_dealt_anew)
