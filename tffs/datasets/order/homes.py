"""Each sample's home: the rank that gets it in every epoch, and so has it in its caches.

Segments are cut into cells of neighbouring runs, which are dealt round a circle of eight sectors.
Each rank gets one arc of the circle. So it has some of every large segment, and neighbouring ranks,
which often share a disk, have neighbouring runs. At a new world size, each keeps all that it can.
"""

from collections.abc import Sequence

import numpy

from tffs.datasets.order.ranges import (
    Integers,
    Noise,
    SampleRanges,
    argsort,
    chained,
    edges_of,
    is_new,
    places,
)
from tffs.datasets.order.windows import SampleSizes

_SECTORS = 8

# Two machines fetch the cache block at which their cells meet. With cells this large, that adds a
# seventh at most. They are larger in a dataset that would have more cells than mixing needs.
_CELL = 1792 << 10
_FEW_CELLS, _MANY_CELLS = 28 * _SECTORS, 512 * _SECTORS

_GOLDEN_RATIO = 0.6180339887498949  # Its multiples lie evenly round a circle.


class Homes:
    """`world_sizes` are those that the job has had, in turn."""

    def __init__(
        self, sizes: SampleSizes, seed: tuple[object, ...], world_sizes: Sequence[int]
    ) -> None:
        ranges = _round_the_circle(sizes, Noise((*seed, "homes")))
        ranks = numpy.zeros_like(ranges.run)
        for world_size in world_sizes:
            shares = deal(numpy.array([sizes.samples]), world_size)[:, 0]
            ranges, ranks = _balanced(ranges, ranks, shares)
        order = numpy.argsort(ranges.start)
        order = order[is_new(ranks[order])]
        self._edges, self._ranks = numpy.append(ranges.start[order], sizes.samples), ranks[order]

    def by_rank(self, ranges: SampleRanges, shares: Integers) -> SampleRanges:
        """Rank 0's share of these samples, then rank 1's, and so on. Few leave their homes."""
        ranges, pieces = _split(ranges, ranges.start, self._edges)
        return _balanced(ranges, self._ranks[pieces], shares)[0]


def with_world_size(world_sizes: tuple[int, ...], world_size: int) -> tuple[int, ...]:
    """A job that returns to a world size returns to the homes it had, so the list stays short."""
    if world_size in world_sizes:
        return world_sizes[: world_sizes.index(world_size) + 1]
    return () if world_size == 1 else (*world_sizes, world_size)


def deal(counts: Integers, world_size: int, dealt_before: int = 0) -> Integers:
    """What each rank gets of each count, if all the samples are dealt out like cards."""
    ends = dealt_before + edges_of(counts)
    dealt: Integers = (ends + numpy.arange(world_size)[::-1, None]) // world_size
    return dealt[:, 1:] - dealt[:, :-1]


def _round_the_circle(sizes: SampleSizes, noise: Noise) -> SampleRanges:
    runs = sizes.runs(sizes.samples, shuffle=True)
    runs = runs.pick(argsort(noise(len(sizes.bounds))[runs.run]))
    firsts = numpy.flatnonzero(is_new(runs.run))
    parts = numpy.diff(firsts, append=len(runs.run))
    costs = numpy.add.reduceat(sizes.costs(runs), firsts)
    if costs.sum() >= _FEW_CELLS * _CELL:
        cells = numpy.minimum(costs // max(_CELL, costs.sum() // _MANY_CELLS) + 1, parts)
    else:  # Mixing comes before bytes, so every segment goes all the way round.
        cells = numpy.maximum(costs * 2 * _FEW_CELLS // costs.sum(), _SECTORS)
    cells = numpy.where(cells > _SECTORS, cells - cells % _SECTORS, cells)
    # A segment is dealt from a random cell on, or a rank might get the same part of each.
    first, shift = edges_of(cells)[:-1], (noise(len(cells)) * cells).astype(numpy.int64)
    first, shift, cells, total = numpy.repeat([first, shift, cells, parts], parts, axis=1)
    turn, sector = numpy.divmod(first + (places(parts) * cells // total + shift) % cells, _SECTORS)
    lengths = numpy.diff(numpy.flatnonzero(is_new(turn * _SECTORS + sector)), append=len(turn))
    within = (places(lengths) + turn * _GOLDEN_RATIO % 1) / numpy.repeat(lengths, lengths)
    return runs.pick(argsort((sector + within) / _SECTORS))


def _balanced(
    ranges: SampleRanges, ranks: Integers, shares: Integers
) -> tuple[SampleRanges, Integers]:
    """The ranges in rank order, and their ranks, once those with too many have given their last."""
    held = numpy.bincount(ranks, ranges.counts, len(shares)).astype(numpy.int64)
    wanted = numpy.pad(shares, (0, len(held) - len(shares)))
    kept = numpy.minimum(held, wanted)
    ranges = ranges.pick(numpy.argsort(ranks, kind="stable"))
    edges = edges_of(numpy.column_stack([kept, held - kept]))
    ranges, parts = _split(ranges, edges_of(ranges.counts)[:-1], edges)
    stays = parts % 2 == 0
    spare = ranges.pick(~stays)
    spare, takers = _split(spare, edges_of(spare.counts)[:-1], edges_of(wanted - kept))
    ranks = numpy.append(parts[stays] // 2, takers)
    order = numpy.argsort(ranks, kind="stable")
    return chained([ranges.pick(stays), spare]).pick(order), ranks[order]


def _split(ranges: SampleRanges, at: Integers, edges: Integers) -> tuple[SampleRanges, Integers]:
    """Cuts ranges that lie `at` these points of a line at its `edges`.

    Returns the pieces, and for each the number of the edge before it.
    """
    first = edges.searchsorted(at, "right") - 1
    parts = edges.searchsorted(at + ranges.counts) - first
    which = numpy.repeat(numpy.arange(len(at)), parts)
    edge, (run, start, stop) = first[which] + places(parts), ranges.pick(which)
    shift = start - at[which]
    start = numpy.maximum(start, edges[edge] + shift)
    stop = numpy.minimum(stop, edges[edge + 1] + shift)
    return SampleRanges(run, start, stop).pick(start < stop), edge[start < stop]
