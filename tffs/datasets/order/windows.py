"""The order in which the ranks use one pass over a source.

Segments are cut into runs of neighbouring samples, and the runs are shuffled. Each rank cuts its
share of them into windows that fit in memory, and shuffles each window's samples.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from tffs.datasets.order.ranges import (
    Integers,
    Noise,
    SampleRanges,
    argsort,
    edges_of,
    is_new,
    joined,
    spread,
)

# A rank holds one window, while it fetches about as much of the next.
WINDOW = 128 << 20

# A run's samples lie in so many slices of a window, and those in one slice are neighbours. So a
# rank that has little memory can hold one slice at a time, and still fetch each byte once.
SLICES = 4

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

# A rank merges shorter runs up to this size, as long as it still has enough of them to mix.
_MERGED_RUN = 256 << 10
_ENOUGH_MERGED = 256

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
    is_cacheable: bool = True
    """Whether a rank gains by getting the same samples in every epoch."""

    @property
    def samples(self) -> int:
        return int(self.bounds[-1])

    def costs(self, ranges: SampleRanges) -> Integers:
        """The memory that each range takes."""
        sizes = self.bytes_between(ranges.start, ranges.stop)
        return numpy.maximum(sizes, ranges.counts * _LEAST_COST)

    def runs(self, drawn: int, *, shuffle: bool) -> SampleRanges:
        """All runs in order, numbered by segment. They are shorter if an epoch has few `drawn`."""
        filled = numpy.flatnonzero(numpy.diff(self.bounds))
        whole = SampleRanges(filled, self.bounds[filled], self.bounds[filled + 1])
        counts, costs = whole.counts, self.costs(whole)
        parts, drawn = costs // _RUN, min(drawn, self.samples)
        if shuffle:
            parts = numpy.maximum(parts, counts // max(drawn // _ENOUGH_RUNS, 1))
        least = numpy.clip(drawn // _FEW_RUNS, *_LEAST_SAMPLES)
        parts = numpy.maximum(numpy.minimum(parts, counts // least), -(-costs // _LARGEST_RUN))
        parts = numpy.where(self.is_sequential[filled], 1, numpy.minimum(parts, counts))
        return whole.divided(parts)


class SampleWindow(NamedTuple):
    """Samples in the order of their use, and the run of each."""

    run: Integers
    number: Integers
    pass_number: int = 0


class ShareOrder(NamedTuple):
    """The order of one rank's share of one pass."""

    sizes: SampleSizes
    seed: tuple[object, ...] | None
    """None for the dataset's own order."""
    window: int
    """In bytes."""
    is_dealt_anew: bool
    """Whether the share is one stretch of the shuffled runs, as in a state of version 1."""

    def windows(self, share: SampleRanges, used: int) -> Iterator[SampleWindow]:
        """The share, after its first `used` samples."""
        return (window for window, _ in self._windows(share, used))

    def unused(self, share: SampleRanges, used: int) -> list[SampleRanges]:
        """The samples that `windows` gives, in no order. Only one window need be shuffled."""
        if not used:
            return [share]
        for (run, numbers, _), later in self._windows(share, used):
            left = SampleRanges(run, numbers, numbers + 1)
            if not self.is_dealt_anew:  # Fewer ranges make every later deal quicker.
                left = left.pick(numpy.argsort(numbers)).compacted()
            return [left, later]
        return [share.pick(slice(0))]

    def _windows(
        self, share: SampleRanges, used: int
    ) -> Iterator[tuple[SampleWindow, SampleRanges]]:
        """Each window, and the ranges of those after it."""
        if self.seed is not None and not self.is_dealt_anew:
            share = self._spread(self._merged(share), Noise((*self.seed, "runs")))
        share, edges = self._in_windows(share)
        before = edges_of(share.counts)[edges]
        for number in range(before.searchsorted(used, "right") - 1, len(edges) - 1):
            first, stop = edges[number : number + 2]
            run, numbers, _ = self._shuffled(share.pick(slice(first, stop)), number)
            skip = max(used - before[number], 0)
            yield SampleWindow(run[skip:], numbers[skip:]), share.pick(slice(stop, None))

    def _merged(self, share: SampleRanges) -> SampleRanges:
        """The share, sorted, with short runs merged where they touch. That saves requests."""
        run, start, stop = share = share.pick(numpy.argsort(share.start)).compacted()
        samples, cost = int(share.counts.sum()), int(self.sizes.costs(share).sum())
        cells = start // max(min(samples // _ENOUGH_MERGED, samples * _MERGED_RUN // cost), 1)
        is_apart = (start != numpy.roll(stop, 1)) | is_new(self._segments(share))
        is_first = is_new(run) & (is_apart | is_new(cells))
        return share._replace(run=run[is_first][is_first.cumsum() - 1]).compacted()

    def _spread(self, share: SampleRanges, noise: Noise) -> SampleRanges:
        """A sorted share's runs in a new order, in which each segment's are spread evenly."""
        is_first = is_new(share.run)
        turns = numpy.argsort(spread(self._segments(share)[is_first], noise))
        return share.pick(numpy.argsort(turns[is_first.cumsum() - 1], kind="stable"))

    def _segments(self, share: SampleRanges) -> Integers:
        return self.sizes.bounds.searchsorted(share.start, "right") - 1

    def _in_windows(self, share: SampleRanges) -> tuple[SampleRanges, Integers]:
        """The share in small ranges and in the order of use, and where each window starts."""
        costs, count = self.sizes.costs(share), len(share.run)
        while True:
            # Twice the limit, so that a run whose samples are a little larger stays whole.
            is_large = (costs > 2 * _LARGEST_RUN) & (share.counts > 1)
            if not is_large.any():
                break
            parts = numpy.minimum(-(-costs // _LARGEST_RUN), share.counts)
            share = share.divided(numpy.where(is_large, parts, 1))
            costs = self.sizes.costs(share)
        if self.seed is not None and len(share.run) > count:
            turns = is_new(share.run).cumsum()
            order = _interleaved((share.run if self.is_dealt_anew else turns) % LANES, costs)
            share, costs = share.pick(order), costs[order]
        # The windows are of equal size, since a small last one would mix few runs.
        ends = numpy.cumsum(costs)
        size = -(-ends[-1] // -(-ends[-1] // self.window))
        cuts = numpy.flatnonzero(numpy.diff((ends - costs) // size)) + 1
        return share, numpy.concatenate(([0], cuts, [len(costs)]))

    def _shuffled(self, ranges: SampleRanges, window: int) -> SampleWindow:
        ranges = joined([ranges])
        run, numbers, _ = ranges.divided(ranges.counts)
        if self.seed is None:
            return SampleWindow(run, numbers)
        is_sliced = not self.is_dealt_anew and self.sizes.costs(ranges).sum() > self.window / SLICES
        order = spread(run, Noise((*self.seed, window)), SLICES if is_sliced else 1)
        return SampleWindow(run[order], numbers[order])


def _interleaved(lanes: Integers, costs: Integers) -> Integers:
    """The order in which all lanes advance together, and each keeps its own order."""
    progress = numpy.empty(len(lanes))
    for lane in numpy.unique(lanes):
        own = costs[lanes == lane]
        progress[lanes == lane] = (numpy.cumsum(own) - own / 2) / own.sum()
    return argsort(progress)
