"""Ranges of samples, and the NumPy operations that cut and shuffle many of them at once."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

Integers = NDArray[numpy.int64]


class SampleRanges(NamedTuple):
    """Ranges of samples, each within a run. Runs are numbered in their shuffled order."""

    run: Integers
    start: Integers
    stop: Integers

    @property
    def counts(self) -> Integers:
        return self.stop - self.start

    def pick(self, which: Any) -> "SampleRanges":
        return SampleRanges(self.run[which], self.start[which], self.stop[which])

    def cut(self, edges: Sequence[int]) -> Iterator["SampleRanges"]:
        """The samples between each two edges, which count samples from the first range on."""
        ends = numpy.cumsum(self.counts)
        for low, high in pairwise(edges):
            if low == high:
                yield self.pick(slice(0))
                continue
            first, last = ends.searchsorted(low, "right"), ends.searchsorted(high)
            some = SampleRanges(*(column[first : last + 1].copy() for column in self))
            some.start[0] = some.stop[0] - (ends[first] - low)
            some.stop[-1] -= ends[last] - high
            yield some

    def compacted(self) -> "SampleRanges":
        """The same samples, with one range for those of a run that touch."""
        begins = is_new(self.run) | (self.start != numpy.roll(self.stop, 1))
        return SampleRanges(self.run[begins], self.start[begins], self.stop[numpy.roll(begins, -1)])

    def divided(self, parts: Integers) -> "SampleRanges":
        """Each range, in that many equal parts."""
        place, count = places(parts), numpy.repeat(self.counts, parts)
        start, total = numpy.repeat(self.start, parts), numpy.repeat(parts, parts)
        return SampleRanges(
            numpy.repeat(self.run, parts),
            start + place * count // total,
            start + (place + 1) * count // total,
        )


def chained(some: Iterable[SampleRanges]) -> SampleRanges:
    return SampleRanges(*map(numpy.concatenate, zip(*some, strict=True)))


def joined(some: Iterable[SampleRanges]) -> SampleRanges:
    """All the ranges, sorted by run, so that what is left of one run goes to one rank."""
    ranges = chained(some)
    keys = ranges.run * ranges.stop.max(initial=0) + ranges.start
    # NumPy's stable sort is the quickest where most keys are in order already.
    return ranges.pick(numpy.argsort(keys, kind="stable"))


def edges_of(counts: Any) -> Integers:
    """Where each of these counts begins if they are laid end to end, and then their total."""
    return numpy.append(0, numpy.cumsum(counts, dtype=numpy.int64))


def places(counts: Integers) -> Integers:
    """0, 1, 2 and so on, afresh for each group of these sizes."""
    return numpy.arange(counts.sum()) - numpy.repeat(numpy.cumsum(counts) - counts, counts)


def is_new(values: Integers) -> NDArray[numpy.bool_]:
    """Whether each differs from the one before."""
    return numpy.asarray(numpy.diff(values, prepend=-1) != 0)


class Noise:
    """Random numbers from 0 to 1, made of raw bits, which no release of NumPy changes."""

    def __init__(self, seed: tuple[object, ...]) -> None:
        digest = hashlib.sha256(repr(seed).encode()).digest()
        self._bits = numpy.random.PCG64(int.from_bytes(digest))

    def __call__(self, count: int) -> Any:
        return (self._bits.random_raw(count) >> numpy.uint64(11)) * 2.0**-53


def spread(labels: Integers, noise: Noise, slices: int = 1) -> Integers:
    """A random order for items with sorted labels, in which each label's group is spread evenly.

    A plain shuffle leaves clusters, so a batch or a window would hold fewer groups. With
    `slices`, each group is cut into so many parts, from a random item on, and they come in turn.
    """
    counts = numpy.unique(labels, return_counts=True)[1]
    groups, sizes = numpy.repeat(numpy.arange(len(counts)), counts), numpy.repeat(counts, counts)
    place, keys = places(counts), noise(len(groups))
    if slices > 1:
        parts = numpy.floor((place / sizes + noise(len(counts))[groups]) % 1 * slices)
        keys = (parts + keys) / slices
    within = argsort((groups + keys) / len(counts))
    return within[argsort((place + noise(len(groups))) / sizes)]


def argsort(keys: Any) -> Integers:
    """A stable sort of keys from 0 to 1, several times as fast as NumPy's own."""
    bits = len(keys).bit_length()
    packed: Integers = (keys * 2.0 ** (62 - bits)).astype(numpy.int64)
    packed <<= bits
    packed |= numpy.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed
