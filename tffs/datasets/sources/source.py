"""What a Loader needs of a dataset: the sizes of its samples, and a way to fetch many at once."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, Literal, NamedTuple

import numpy

from tffs.core import Components, components_of, filesystem_or_default
from tffs.core.runtime import TaskGroup, new_memory
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.order.ranges import Integers, edges_of
from tffs.datasets.order.windows import SampleSizes
from tffs.errors import CorruptFileError, path_error
from tffs.formats.errors import Damaged, DamagedAt

# A run is one request. Only a huge sample is fetched in parallel parts.
_REQUEST_SIZE = 8 << 20

# Unwanted bytes are fetched to save a request, but only so many, or those of two samples.
_SMALL_GAP = 4 << 10


class RawSample(NamedTuple):
    """A sample that was fetched. It is decoded only where it is used, which may be a worker."""

    data: Any
    parse: Callable[[Any], Any] | None
    """None if `data` is already the sample, or is the Damaged error that was met in its place."""
    path: str
    offset: int
    unit: Literal["stored", "inflated", "number"] = "stored"
    """What `offset` counts: the file's bytes, its decompressed bytes, or its samples."""
    key: tuple[int, ...] = ()
    """Which sample of an epoch this is, at any world size. It seeds the sample's transform."""

    def decode(self) -> Any:
        if isinstance(self.data, Damaged):
            raise path_error(CorruptFileError, self.path, str(self.data))
        try:
            return self.data if self.parse is None else self.parse(self.data)
        except DamagedAt as damage:
            raise self.error(damage.cause, damage.offset) from None

    def error(self, cause: str, within: int = 0) -> CorruptFileError:
        """An error that says where this sample lies."""
        if self.unit == "number":
            return path_error(CorruptFileError, self.path, f"{cause} (at sample {self.offset})")
        damage = DamagedAt(cause, self.offset + within, inflated=self.unit == "inflated")
        return path_error(CorruptFileError, self.path, str(damage))


class Run(NamedTuple):
    """Samples of one segment, in ascending order, that are fetched together."""

    segment: int
    numbers: Integers
    size: int
    reader: tuple[int, int] = (0, 0)
    """A part's id and its own segment. Each reader keeps its own place in a sequential segment."""
    is_last: bool = False
    """Whether that reader wants none of the segment's later samples."""


class SampleSource(ABC):
    """Samples are numbered through segments, which are the files or their Parquet row groups."""

    name: str
    """For messages: the first file, or the class of a foreign dataset."""
    file_sets: Sequence[PinnedFiles] = ()
    """A sum has several, and a foreign dataset none."""
    is_one_share = False
    """Whether the dataset was already split among the ranks."""
    user_parsers: Sequence[Callable[[Any], Any]] = ()
    """Each `RawSample.parse` that runs the user's code. It is seeded, and sent to a worker once."""

    def __init__(
        self, files: PinnedFiles, counts: Any, fingerprint: str, is_sequential: Any = False
    ) -> None:
        """`counts` and `is_sequential` are for each segment. A state holds the `fingerprint`."""
        self.files, self.file_sets, self.name = files, [files], files.paths[0]
        self._set_segments(counts, fingerprint, is_sequential)

    def _set_segments(self, counts: Any, fingerprint: str, is_sequential: Any = False) -> None:
        self.fingerprint = fingerprint
        self.bounds = edges_of(counts)
        self.is_sequential = numpy.broadcast_to(is_sequential, len(counts))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @property
    def sizes(self) -> SampleSizes:
        return SampleSizes(self.bounds, self.is_sequential, self.bytes_between, not self.is_foreign)

    @property
    def core(self) -> Components:
        """Whose threads fetch the samples."""
        if self.file_sets:
            return self.file_sets[0].core
        return components_of(filesystem_or_default(None))

    @property
    def is_foreign(self) -> bool:
        """Whether there is nothing to fetch, since the user's code gives every sample."""
        return not self.file_sets

    @abstractmethod
    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        """The bytes of these ranges of samples. Each is within a segment, and none is empty."""

    @abstractmethod
    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        """`memory` has `run.size` bytes, unless the segment is sequential and so needs none."""

    def fetch_sparse(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        """`fetch`, for a run that may have wide gaps. The pieces between them go in parallel."""
        numbers = run.numbers
        if self.is_sequential[run.segment] or numbers[-1] - numbers[0] < len(numbers):
            return self.fetch(run, memory, tasks)
        sizes = self.bytes_between(numbers, numbers + 1)
        gaps = self.bytes_between(numbers[:-1], numbers[1:] + 1) - sizes[:-1] - sizes[1:]
        is_start = numpy.append(True, gaps > max(_SMALL_GAP, 2 * sizes.mean()))
        runs = self.split_runs(numbers, is_start.nonzero()[0])
        edges = pairwise(accumulate((each.size for each in runs), initial=0))
        pieces = zip(runs, (memory[start:end] for start, end in edges), strict=True)
        return list(chain.from_iterable(tasks.map(lambda each: self.fetch(*each, tasks), pieces)))

    def release(self, owner: int = 0) -> None:  # noqa: B027
        """Close what was kept open for later fetches: its own, or those of the part of this id."""

    def split_runs(self, numbers: Integers, starts: Integers) -> list[Run]:
        """The samples, cut into runs that begin at these places."""
        segments = self.bounds.searchsorted(numbers[starts], "right") - 1
        sizes = numpy.add.reduceat(self.bytes_between(numbers, numbers + 1), starts)
        edges = pairwise([*starts.tolist(), len(numbers)])
        return [
            Run(segment, numbers[a:b], size)
            for segment, (a, b), size in zip(segments.tolist(), edges, sizes.tolist(), strict=True)
        ]

    def memory_needed(self, run: Run) -> int:
        return 0 if self.is_sequential[run.segment] else run.size

    def read(self, numbers: list[int], tasks: TaskGroup | None = None) -> list[RawSample]:
        """Any samples. Neighbours share a request, and the requests are made in parallel."""
        if not numbers:
            return []
        distinct = sorted(set(numbers))
        wanted = numpy.array(distinct, numpy.int64)
        is_start = numpy.diff(self.bounds.searchsorted(wanted, "right"), prepend=0) > 0

        def fetch(run: Run) -> list[RawSample]:
            return self.fetch_sparse(run, new_memory(self.memory_needed(run)), group)

        with (tasks or self.core.tasks).child() as group:
            runs = self.split_runs(wanted, is_start.nonzero()[0])
            found = dict(zip(distinct, chain.from_iterable(group.map(fetch, runs)), strict=True))
        samples = [found[number] for number in numbers]
        # A repeated row must not be the same object, since a transform may change it.
        return samples if len(found) == len(samples) else list(map(_unshared, samples))

    def _fetch_ranges(
        self,
        file: int,
        spans: Iterable[tuple[int, int]],
        parse: Callable[[Any], Any],
        memory: memoryview,
        tasks: TaskGroup,
    ) -> list[RawSample]:
        """For samples that are each an (offset, size) of a file."""
        path, samples, used = self.files.paths[file], [], 0
        ranges: list[list[int]] = []  # An offset in the file, and a start and end in memory.
        for offset, size in spans:
            if not ranges or offset - ranges[-1][0] != used - ranges[-1][1]:
                ranges.append([offset, used, used])
            samples.append(RawSample(memory[used : used + size], parse, path, offset))
            ranges[-1][2] = used = used + size
        pieces = [(offset, memory[start:end]) for offset, start, end in ranges]
        with self.files.open(file, tasks) as snapshot:
            snapshot.read_into(pieces, bulk="samples", request_size=_REQUEST_SIZE)
        return samples


def _unshared(raw: RawSample) -> RawSample:
    return raw if raw.parse else raw._replace(data=copy.deepcopy(raw.data))


class Draw(NamedTuple):
    """A source, and how many of its samples an epoch has. Only a Mixture has several draws."""

    source: SampleSource
    samples: int
