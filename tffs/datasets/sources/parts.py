"""Sources made of other sources' samples: selections and sums, which keep the large requests."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import xxhash

from tffs.core.runtime import TaskGroup
from tffs.datasets.order.ranges import Integers, edges_of
from tffs.datasets.sources.source import RawSample, Run, SampleSource


class _Pieces(NamedTuple):
    """Ranges of samples. Each is within one segment of one member, and is numbered as there."""

    member: Integers
    segment: Integers
    start: Integers
    stop: Integers


class _DerivedSource(SampleSource):
    def __init__(
        self, sources: Sequence[SampleSource], counts: Any, choice: Any, is_sequential: Any
    ) -> None:
        """The arrays in `choice` say which of the sources' samples this one has."""
        self.name = sources[0].name
        self.file_sets = [files for each in sources for files in each.file_sets]
        self.user_parsers = [parse for each in sources for parse in each.user_parsers]
        self.is_one_share = any(each.is_one_share for each in sources)
        digest = xxhash.xxh3_128(repr([each.fingerprint for each in sources]).encode())
        for array in choice:
            digest.update(numpy.ascontiguousarray(array, "<i8").data)
        self._set_segments(counts, digest.hexdigest(), is_sequential)


class PartSource(_DerivedSource):
    """Pieces of its members, one after another. No member is itself made of others.

    Pieces that go forward through one segment of a member are one segment here.
    """

    def __init__(self, members: list[SampleSource], pieces: _Pieces) -> None:
        self.members, self.pieces = members, pieces
        member, segment, start, stop = pieces
        self._samples_before = edges_of(stop - start)
        self._bytes_before = edges_of(self._member_bytes(member, start, stop))
        is_first = numpy.ones(len(member), bool)
        is_first[1:] = (member[1:] != member[:-1]) | (segment[1:] != segment[:-1])
        is_first[1:] |= start[1:] < stop[:-1]
        self._first_pieces = firsts = numpy.flatnonzero(is_first)
        is_sequential = numpy.zeros(len(firsts), bool)
        for source, places in self._by_member(member[firsts]):
            is_sequential[places] = source.is_sequential[segment[firsts[places]]]
        counts = numpy.diff(self._samples_before[firsts], append=self._samples_before[-1])
        super().__init__(members, counts, (member, start, stop), is_sequential)

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        piece, first = self._locate(starts)
        own = self._member_bytes(self.pieces.member[piece], first, first + 1)
        return own + self._bytes_through(stops - 1) - self._bytes_through(starts)

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        piece = self._first_pieces[run.segment]
        is_last = bool(run.numbers[-1] + 1 == self.bounds[run.segment + 1])
        numbers, reader = self._locate(run.numbers)[1], (id(self), run.segment)
        inner = Run(int(self.pieces.segment[piece]), numbers, run.size, reader, is_last)
        member: SampleSource = self.members[self.pieces.member[piece]]
        return member.fetch_sparse(inner, memory, tasks)

    def read(self, numbers: list[int], tasks: TaskGroup | None = None) -> list[RawSample]:
        piece, inner = self._locate(numpy.array(numbers, numpy.int64))
        found: dict[int, RawSample] = {}
        for source, places in self._by_member(self.pieces.member[piece]):
            samples = source.read(inner[places].tolist(), tasks)
            found.update(zip(places.tolist(), samples, strict=True))
        return [found[place] for place in range(len(numbers))]

    def release(self, owner: int = 0) -> None:
        for each in self.members:
            each.release(id(self))

    def _locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        """Each sample's piece, and its number in that piece's member."""
        piece = self._samples_before.searchsorted(numbers, "right") - 1
        return piece, self.pieces.start[piece] + numbers - self._samples_before[piece]

    def _bytes_through(self, numbers: Integers) -> Integers:
        """The bytes from the very first sample to the end of each of these."""
        piece, inner = self._locate(numbers)
        within = self._member_bytes(self.pieces.member[piece], self.pieces.start[piece], inner + 1)
        return self._bytes_before[piece] + within

    def _member_bytes(self, member: Integers, starts: Integers, stops: Integers) -> Integers:
        sizes = numpy.zeros_like(starts)
        for source, places in self._by_member(member):
            sizes[places] = source.bytes_between(starts[places], stops[places])
        return sizes

    def _by_member(self, member: Integers) -> Iterator[tuple[SampleSource, Integers]]:
        """Each member that these numbers name, and the places where they do."""
        order = numpy.argsort(member, kind="stable")
        for places in numpy.split(order, numpy.flatnonzero(numpy.diff(member[order])) + 1):
            if len(places):
                yield self.members[member[places[0]]], places


class ReorderedSource(_DerivedSource):
    """The samples of `stored`, in another order. A loader that shuffles reads `stored` instead.

    It is one sequential segment, so that a whole window is one run, whose samples are sorted and
    fetched together.
    """

    def __init__(self, stored: PartSource, order: Integers) -> None:
        self.stored, self.order = stored, order
        self._bytes_before = edges_of(stored.bytes_between(order, order + 1))
        super().__init__([stored], [len(order)], [order], is_sequential=True)

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        return self._bytes_before[stops] - self._bytes_before[starts]

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        return self.read(run.numbers.tolist(), tasks)

    def read(self, numbers: list[int], tasks: TaskGroup | None = None) -> list[RawSample]:
        return self.stored.read(self.order[numbers].tolist(), tasks)

    def release(self, owner: int = 0) -> None:
        for each in self.stored.members:
            each.release()


def in_any_order(source: SampleSource) -> SampleSource:
    """The same samples, in the order that is cheapest to fetch."""
    return source.stored if isinstance(source, ReorderedSource) else source


def select_ranges(source: SampleSource, starts: Integers, stops: Integers) -> SampleSource:
    if isinstance(source, ReorderedSource):
        return select(source, _counted_from(starts, stops - starts))
    return _cut(source, starts[starts < stops], stops[starts < stops])


def select(source: SampleSource, numbers: Integers) -> SampleSource:
    if isinstance(source, ReorderedSource):
        return select(source.stored, source.order[numbers])
    if (numbers[1:] > numbers[:-1]).all():
        return _cut(source, *_as_ranges(numbers))
    # Each sample's first use is stored first, then each second use, so that repeats lie apart.
    order = numpy.argsort(numbers, kind="stable")
    use = numpy.arange(len(order)) - numbers[order].searchsorted(numbers[order])
    order = order[numpy.argsort(use, kind="stable")]
    return ReorderedSource(_cut(source, *_as_ranges(numbers[order])), numpy.argsort(order))


def concatenate(sources: Sequence[SampleSource]) -> SampleSource:
    members: list[SampleSource] = []
    tables = []
    for own, pieces in map(_pieces_of, map(in_any_order, sources)):
        tables.append(pieces._replace(member=pieces.member + len(members)))
        members += own
    stored = PartSource(members, _Pieces(*map(numpy.concatenate, zip(*tables, strict=True))))
    if not any(isinstance(each, ReorderedSource) for each in sources):
        return stored
    orders = [
        first + (each.order if isinstance(each, ReorderedSource) else numpy.arange(len(each)))
        for each, first in zip(sources, edges_of(list(map(len, sources))), strict=False)
    ]
    return ReorderedSource(stored, numpy.concatenate(orders))


def _pieces_of(source: SampleSource) -> tuple[list[SampleSource], _Pieces]:
    if isinstance(source, PartSource):
        return source.members, source.pieces
    filled = numpy.flatnonzero(numpy.diff(source.bounds))
    starts, stops = source.bounds[filled], source.bounds[filled + 1]
    return [source], _Pieces(numpy.zeros_like(filled), filled, starts, stops)


def _cut(source: SampleSource, starts: Integers, stops: Integers) -> PartSource:
    """These ranges, none of them empty, each cut where the source's own pieces end."""
    members, pieces = _pieces_of(source)
    before = edges_of(pieces.stop - pieces.start)
    firsts = before.searchsorted(starts, "right") - 1
    counts = before.searchsorted(stops) - firsts
    piece = _counted_from(firsts, counts)
    shift = pieces.start[piece] - before[piece]
    start = numpy.maximum(starts.repeat(counts), before[piece]) + shift
    stop = numpy.minimum(stops.repeat(counts), before[piece + 1]) + shift
    return PartSource(members, _Pieces(pieces.member[piece], pieces.segment[piece], start, stop))


def _as_ranges(numbers: Integers) -> tuple[Integers, Integers]:
    is_first = numpy.diff(numbers, prepend=-2) != 1
    return numbers[is_first], numbers[numpy.roll(is_first, -1)] + 1


def _counted_from(firsts: Integers, counts: Integers) -> Integers:
    """The numbers of all the ranges that have these starts and lengths."""
    shifts: Integers = (firsts - edges_of(counts)[:-1]).repeat(counts)
    return shifts + numpy.arange(len(shifts))
