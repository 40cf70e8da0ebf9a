"""What a Loader needs of a dataset: where its samples lie, and a way to fetch several at once."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy
from numpy.typing import NDArray

from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup, new_memory
from tffs.datasets.pinned import PinnedFiles
from tffs.errors import CorruptFileError, path_error
from tffs.formats.errors import Damaged, DamagedAt

Integers = NDArray[numpy.int64]

# A run is one request. Only a huge sample is fetched in parallel parts.
_REQUEST_SIZE = 8 << 20


class Stored(NamedTuple):
    """A sample that was fetched, and is decoded only where it is used: perhaps in a worker."""

    data: Any
    parse: Callable[[Any], Any] | None
    """None if `data` is the sample already, or the Damaged that was met in its place."""
    path: str
    offset: int
    unit: Literal["stored", "inflated", "number"] = "stored"
    """Which bytes `offset` counts. It counts samples if they have no bytes of their own."""

    def decode(self) -> Any:
        if isinstance(self.data, Damaged):
            raise path_error(CorruptFileError, self.path, str(self.data))
        try:
            return self.data if self.parse is None else self.parse(self.data)
        except DamagedAt as damage:
            raise self.blame(damage.cause, damage.offset) from None

    def blame(self, cause: str, within: int = 0) -> CorruptFileError:
        if self.unit == "number":
            return path_error(CorruptFileError, self.path, f"{cause} (at sample {self.offset})")
        damage = DamagedAt(cause, self.offset + within, inflated=self.unit == "inflated")
        return path_error(CorruptFileError, self.path, str(damage))


Fetch = Callable[[TaskGroup], list[Stored]]
Allocate = Callable[[int], memoryview]


class Source(ABC):
    """Samples are numbered through segments: the files, or their row groups."""

    is_one_share = False
    """Whether the dataset was already split among the ranks."""

    def __init__(
        self, files: PinnedFiles, counts: Any, fingerprint: str, is_sequential: Any = False
    ) -> None:
        self.files = files
        self.fingerprint = fingerprint
        # The number of each segment's first sample, and then the total.
        self.bounds: Integers = numpy.append(0, numpy.cumsum(counts, dtype=numpy.int64))
        # Whether each segment can be read only from its start.
        self.is_sequential = numpy.broadcast_to(is_sequential, len(counts))

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @abstractmethod
    def sizes(self, starts: Integers, stops: Integers) -> Integers:
        """The bytes of these ranges of samples. Each is within a segment, and none is empty."""

    @abstractmethod
    def prepare(self, segment: int, numbers: Integers, allocate: Allocate) -> Fetch:
        """The call that fetches these samples of one segment, which are in ascending order."""

    def release(self) -> None:  # noqa: B027
        """Close what was kept open for later fetches."""

    def segment_of(self, numbers: Any) -> Any:
        return self.bounds.searchsorted(numbers, "right") - 1

    def read(self, numbers: Iterable[int]) -> list[Stored]:
        """Any samples. Neighbours share a request, and the requests are made in parallel."""
        wanted, places = numpy.unique(numpy.fromiter(numbers, numpy.int64), return_inverse=True)
        if not len(wanted):
            return []
        segments = self.segment_of(wanted)
        is_apart = (numpy.diff(wanted) > 1) & ~self.is_sequential[segments[1:]]
        cuts = [0, *(numpy.flatnonzero(is_apart | (numpy.diff(segments) > 0)) + 1), len(wanted)]
        fetches = [
            self.prepare(int(segments[a]), wanted[a:b], new_memory) for a, b in pairwise(cuts)
        ]
        with self.files.core.tasks.child() as tasks:
            found = [each for some in tasks.map(lambda f: f(tasks), fetches) for each in some]
        return [found[place] for place in places]

    def prepare_ranges(
        self,
        file: int,
        offsets: list[int],
        sizes: list[int],
        parse: Callable[[Any], Any],
        allocate: Allocate,
    ) -> Fetch:
        """For samples that are ranges of a file. Only their bytes are fetched, past the cache."""
        memory = allocate(sum(sizes))

        def fetch(tasks: TaskGroup) -> list[Stored]:
            path, samples, used = self.files.paths[file], [], 0
            ranges: list[list[int]] = []  # An offset in the file, and a start and end in memory.
            for offset, size in zip(offsets, sizes, strict=True):
                if not ranges or offset - ranges[-1][0] != used - ranges[-1][1]:
                    ranges.append([offset, used, used])
                samples.append(Stored(memory[used : used + size], parse, path, offset))
                ranges[-1][2] = used = used + size
            pieces = [(offset, memory[start:end]) for offset, start, end in ranges]
            with self.files.open(file, tasks) as snapshot:
                snapshot.read_into(pieces, bulk=True, request_size=_REQUEST_SIZE)
            return samples

        return fetch


def read_range(snapshot: Snapshot, offset: int, length: int) -> memoryview:
    """Fetches exactly these bytes, where `Snapshot.read` would fetch and keep whole blocks."""
    data = memoryview(bytearray(length))
    snapshot.read_into([(offset, data)], bulk=True)
    return data


class MapDataset:
    """What the datasets with a length and an index share."""

    _source: Source

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        first = self._source.files.paths[0]
        return f"<{type(self).__name__} of {len(self)} samples, from {first!r}>"

    def _read(self, numbers: list[int]) -> list[Stored]:
        return self._source.read(numbers)

    def __getitem__(self, index: int) -> Any:
        return self._read([self._checked(index)])[0].decode()

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """A batch, fetched in parallel. A DataLoader calls this by itself."""
        if type(self).__getitem__ is not MapDataset.__getitem__:  # A subclass changes the samples.
            return [self[index] for index in indices]
        return [each.decode() for each in self._read(list(map(self._checked, indices)))]

    def _checked(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is outside a dataset of {len(self)} samples")
        return operator.index(index) % len(self)

    def __iter__(self) -> Iterator[Any]:
        """In order, and fetched ahead."""
        from tffs.datasets.loader import Loader  # It imports this module.

        if type(self).__getitem__ is not MapDataset.__getitem__:
            return map(self.__getitem__, range(len(self)))
        return (batch[0] for batch in Loader(self, batch_size=1, rank=0, world_size=1))
