"""The order in which the ranks use one pass over a source.

Segments are cut into runs of neighbouring samples, and the runs are shuffled. Each rank takes one
stretch of them, cuts that into windows that fit in memory, and shuffles each window's samples.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

Integers = NDArray[numpy.int64]

# A rank holds one window, while it fetches about as much of the next.
WINDOW = 128 << 20

# A sample counts as at least this many bytes, which bounds the objects in a window.
_LEAST_COST = 4 << 10

# A run has about `_RUN` bytes, but is shorter where the dataset would have few runs to mix.
_RUN = 512 << 10
_ENOUGH_RUNS = 2048

# To save requests, a run has at least 16 samples, or 10 in a dataset of a few thousand. 16 costs
# the store a quarter less than 10. `_LARGEST_RUN` comes first, so that a window holds 64 runs.
_LEAST_SAMPLES = 10, 16
_FEW_RUNS = 384
_LARGEST_RUN = 2 << 20

# A sequential segment is one run, however large. A rank reads this many of them side by side.
LANES = 16


class SampleSizes(NamedTuple):
    """All that the order knows of a source. Its samples are numbered through its segments."""

    bounds: Integers
    """The number of each segment's first sample, and then the total."""
    is_sequential: NDArray[numpy.bool_]
    """Whether each segment can be read only from its start."""
    bytes_between: Callable[[Integers, Integers], Integers]
    """The bytes of ranges of samples, given their starts and stops."""

    @property
    def samples(self) -> int:
        return int(self.bounds[-1])


class SampleRanges(NamedTuple):
    """Ranges of samples, each within a run. Runs are numbered in their shuffled order."""

    run: Integers
    start: Integers
    stop: Integers

    def pick(self, which: Any) -> "SampleRanges":
        return SampleRanges(self.run[which], self.start[which], self.stop[which])

    def cut(self, edges: Sequence[int]) -> Iterator["SampleRanges"]:
        """The samples between each two edges, which count samples from the first range on."""
        ends = numpy.cumsum(self.stop - self.start)
        for low, high in pairwise(edges):
            if low == high:
                yield self.pick(slice(0))
                continue
            first, last = ends.searchsorted(low, "right"), ends.searchsorted(high)
            some = SampleRanges(*(column[first : last + 1].copy() for column in self))
            some.start[0] = some.stop[0] - (ends[first] - low)
            some.stop[-1] -= ends[last] - high
            yield some


class SampleWindow(NamedTuple):
    """Samples in the order of their use, and the run of each."""

    run: Integers
    number: Integers
    pass_number: int = 0


class PassOrder:
    """`seed` is None for the dataset's own order. `window` is in bytes."""

    def __init__(self, sizes: SampleSizes, seed: tuple[object, ...] | None, window: int) -> None:
        self._sizes = sizes
        self._seed = seed
        self._window = window

    def runs(self, drawn: int) -> SampleRanges:
        """The whole source as shuffled runs. They are shorter if an epoch has few `drawn`."""
        sizes = self._sizes
        filled = numpy.flatnonzero(numpy.diff(sizes.bounds))
        whole = SampleRanges(filled, sizes.bounds[filled], sizes.bounds[filled + 1])
        counts, costs = whole.stop - whole.start, self._costs(whole)
        parts, drawn = costs // _RUN, min(drawn, sizes.samples)
        if self._seed is not None:
            parts = numpy.maximum(parts, counts // max(drawn // _ENOUGH_RUNS, 1))
        least = numpy.clip(drawn // _FEW_RUNS, *_LEAST_SAMPLES)
        parts = numpy.maximum(numpy.minimum(parts, counts // least), -(-costs // _LARGEST_RUN))
        parts = numpy.where(sizes.is_sequential[filled], 1, numpy.minimum(parts, counts))
        runs = _divided(whole, parts)
        if self._seed is not None:
            runs = runs.pick(_spread(parts, self._seed))
        return runs._replace(run=numpy.arange(len(runs.run)))

    def windows(
        self, share: SampleRanges, label: tuple[int, ...], used: int
    ) -> Iterator[SampleWindow]:
        """A rank's share, after its first `used` samples. `label` tells it from other shares."""
        return (window for window, _ in self._windows(share, label, used))

    def unused(self, share: SampleRanges, label: tuple[int, ...], used: int) -> list[SampleRanges]:
        """The samples that `windows` gives, in no order. Only one window need be shuffled."""
        if not used:
            return [share]
        for (run, numbers, _), later in self._windows(share, label, used):
            return [SampleRanges(run, numbers, numbers + 1), later]
        return []

    def _windows(
        self, share: SampleRanges, label: tuple[int, ...], used: int
    ) -> Iterator[tuple[SampleWindow, SampleRanges]]:
        """Each window, and the ranges of those after it."""
        share, edges = self._in_windows(share)
        before = numpy.append(0, numpy.cumsum(share.stop - share.start))[edges]
        for number in range(before.searchsorted(used, "right") - 1, len(edges) - 1):
            first, stop = edges[number : number + 2]
            run, numbers, _ = self._shuffled(share.pick(slice(first, stop)), (*label, number))
            skip = max(used - before[number], 0)
            yield SampleWindow(run[skip:], numbers[skip:]), share.pick(slice(stop, None))

    def _in_windows(self, share: SampleRanges) -> tuple[SampleRanges, Integers]:
        """The share in small ranges and in the order of use, and where each window starts."""
        costs, count = self._costs(share), len(share.run)
        while True:
            # Twice the limit, so that a run whose samples are a little larger stays whole.
            is_large = (costs > 2 * _LARGEST_RUN) & (share.stop - share.start > 1)
            if not is_large.any():
                break
            parts = numpy.minimum(-(-costs // _LARGEST_RUN), share.stop - share.start)
            share = _divided(share, numpy.where(is_large, parts, 1))
            costs = self._costs(share)
        if self._seed is not None and len(share.run) > count:
            order = _interleaved(share.run % LANES, costs)
            share, costs = share.pick(order), costs[order]
        # The windows are of equal size, since a small last one would mix few runs.
        ends = numpy.cumsum(costs)
        size = -(-ends[-1] // -(-ends[-1] // self._window))
        cuts = numpy.flatnonzero(numpy.diff((ends - costs) // size)) + 1
        return share, numpy.concatenate(([0], cuts, [len(costs)]))

    def _shuffled(self, ranges: SampleRanges, label: tuple[int, ...]) -> SampleWindow:
        ranges = joined([ranges])
        run, numbers, _ = _divided(ranges, ranges.stop - ranges.start)
        if self._seed is None:
            return SampleWindow(run, numbers)
        order = _spread(numpy.unique(run, return_counts=True)[1], (*self._seed, *label))
        return SampleWindow(run[order], numbers[order])

    def _costs(self, ranges: SampleRanges) -> Integers:
        sizes = self._sizes.bytes_between(ranges.start, ranges.stop)
        return numpy.maximum(sizes, (ranges.stop - ranges.start) * _LEAST_COST)


def joined(some: list[SampleRanges]) -> SampleRanges:
    """All the ranges, sorted by run, so that what is left of one run goes to one rank."""
    ranges = SampleRanges(*map(numpy.concatenate, zip(*some, strict=True)))
    # NumPy's stable sort is the quickest where most keys are in order already.
    return ranges.pick(numpy.argsort(ranges.run * ranges.stop.max() + ranges.start, kind="stable"))


def _divided(ranges: SampleRanges, parts: Integers) -> SampleRanges:
    """Each range, in that many equal parts."""
    place, count = _places(parts), numpy.repeat(ranges.stop - ranges.start, parts)
    start, total = numpy.repeat(ranges.start, parts), numpy.repeat(parts, parts)
    return SampleRanges(
        numpy.repeat(ranges.run, parts),
        start + place * count // total,
        start + (place + 1) * count // total,
    )


def _places(counts: Integers) -> Integers:
    """0, 1, 2 and so on, afresh for each group of these sizes."""
    return numpy.arange(counts.sum()) - numpy.repeat(numpy.cumsum(counts) - counts, counts)


def _spread(counts: Integers, seed: tuple[object, ...]) -> Integers:
    """A random order for groups of items, in which each group is spread evenly.

    A plain shuffle leaves clusters, so a batch or a window would hold fewer groups.
    """
    bits = numpy.random.PCG64(int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()))

    def noise() -> Any:
        return (bits.random_raw(counts.sum()) >> numpy.uint64(11)) * 2.0**-53

    within = _argsort((numpy.repeat(numpy.arange(len(counts)), counts) + noise()) / len(counts))
    return within[_argsort((_places(counts) + noise()) / numpy.repeat(counts, counts))]


def _interleaved(lanes: Integers, costs: Integers) -> Integers:
    """The order in which all lanes advance together, and each keeps its own order."""
    progress = numpy.empty(len(lanes))
    for lane in numpy.unique(lanes):
        own = costs[lanes == lane]
        progress[lanes == lane] = (numpy.cumsum(own) - own / 2) / own.sum()
    return _argsort(progress)


def _argsort(keys: Any) -> Integers:
    """A stable sort of keys from 0 to 1, several times as fast as NumPy's own."""
    bits = len(keys).bit_length()
    packed: Integers = (keys * 2.0 ** (62 - bits)).astype(numpy.int64)
    packed <<= bits
    packed |= numpy.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed
