"""The base of the map-style datasets, which have a length and an item for each index."""

import copy
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Self

import numpy

from tffs._interpreter.generators import closed_at_exit
from tffs.core.runtime import log
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.order.plan import EpochPlan, Phase
from tffs.datasets.order.ranges import Integers
from tffs.datasets.order.splits import split_ranges
from tffs.datasets.sources import parts
from tffs.datasets.sources.foreign import ForeignSource
from tffs.datasets.sources.prefetch import fetch_epoch
from tffs.datasets.sources.source import Draw, RawSample, SampleSource


class MapDataset:
    _files: PinnedFiles
    _source: SampleSource
    _source_of: Callable[[PinnedFiles], SampleSource]

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples, from {self._source.name!r}>"

    def __getitem__(self, index: int | slice) -> Any:
        """A sample, or for a slice, a dataset."""
        if isinstance(index, slice):
            return self.select(range(len(self))[index])
        return self._sample(self._number_of(index))

    def __add__(self, other: object) -> "MapDataset":
        """The samples of this dataset, and then those of the other. A Loader shuffles them all."""
        return Part(parts.concatenate([_source_of(self), _source_of(other)]))

    def select(self, indices: Iterable[int]) -> "MapDataset":
        """A dataset of these samples, in this order. Indices may repeat, or be negative."""
        return Part(_selected(_source_of(self), indices))

    def split(self, fraction: float, *, seed: int = 0) -> tuple["MapDataset", "MapDataset"]:
        """The rest, and a random part with this fraction of the samples, but at least one.

        Both keep the samples' order. Only the length, `fraction` and `seed` decide the split, so it
        is the same on every rank and in every release. The part is made of small blocks of
        neighbours, spread evenly over the dataset.
        """
        source = _source_of(self)
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be above 0 and below 1, not {fraction!r}")
        if len(source) < 2:
            raise ValueError(f"A split needs at least 2 samples, and {self!r} has fewer")
        held = min(max(round(len(source) * float(fraction)), 1), len(source) - 1)
        rest, part = split_ranges(len(source), held, operator.index(seed))
        return Part(parts.select_ranges(source, *rest)), Part(parts.select_ranges(source, *part))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """A batch, fetched in parallel. A DataLoader calls this by itself."""
        if _is_overridden(type(self), "__getitem__"):
            return [self[index] for index in indices]
        return [sample.decode() for sample in self._read(list(map(self._number_of, indices)))]

    @closed_at_exit
    def __iter__(self) -> Iterator[Any]:
        """In order, and fetched ahead."""
        if _is_overridden(type(self), "__getitem__") or not len(self):
            yield from map(self.__getitem__, range(len(self)))
            return
        draws = self._draws()
        sizes = dict(enumerate(source.sizes for source, _ in draws))
        phase = Phase(tuple(enumerate(samples for _, samples in draws))).continued(1)
        with fetch_epoch(draws, EpochPlan(sizes, None, [phase]), 0) as samples:
            yield from map(RawSample.decode, islice(samples, len(self)))

    def _draws(self) -> list[Draw]:
        return [Draw(self._source, len(self._source))]

    def _one_source(self) -> SampleSource:
        """What parts and sums are made of."""
        return self._draws()[0].source

    def _as_released(self) -> Self:
        """A copy with the files that tffs 0.2 found, for a state that it saved."""
        released = copy.copy(self)
        released._pin(self._files.as_released())
        return released

    def _pin(self, files: PinnedFiles) -> None:
        """Makes this the dataset of these files."""
        self._files, self._source = files, self._source_of(files)

    def _sample(self, number: int) -> Any:
        return self._read([number])[0].decode()

    def _read(self, numbers: list[int]) -> list[RawSample]:
        return self._source.read(numbers)

    def _number_of(self, index: int) -> int:
        number, count = operator.index(index), len(self)
        if not -count <= number < count:
            raise IndexError(f"Index {index} is outside a dataset of {count} samples")
        return number % count


class Part(MapDataset):
    """What `select`, `split`, a slice and `+` give. It reads through the original datasets."""

    def __init__(self, source: SampleSource) -> None:
        self._source = source

    def _as_released(self) -> Self:
        return self


def as_map_dataset(dataset: Any) -> MapDataset:
    """Any dataset that has `__len__` and `__getitem__`, as one of ours."""
    torch_data = sys.modules.get("torch.utils.data")
    kind = type(dataset)
    if torch_data and kind is torch_data.Subset:
        return Part(_selected(_source_of(dataset.dataset), dataset.indices))
    if torch_data and kind is torch_data.ConcatDataset:
        return Part(parts.concatenate(list(map(_source_of, dataset.datasets))))
    if not isinstance(dataset, MapDataset):
        return Part(ForeignSource(dataset))
    if _is_overridden(kind, "__getitem__") or _is_overridden(kind, "__len__"):
        log.warning(
            "%s has its own __getitem__ or __len__, so each sample is fetched by itself, which is "
            "slow. Use the Loader's transform=, or the plain class's select()",
            kind.__name__,
        )
        source = ForeignSource(dataset)
        source.is_one_share = any(each.is_one_share for each, _ in dataset._draws())
        return Part(source)
    if _is_overridden(kind, "__getitems__"):
        raise TypeError(
            f"Samples are fetched in runs, so {kind.__name__}.__getitems__ would not be called. "
            "Pass its work to the Loader as transform="
        )
    return dataset


def draws_of(dataset: object, *, shuffle: bool = False) -> list[Draw]:
    """What an epoch of a dataset is made of. With `shuffle`, the samples may be in any order."""
    draws = as_map_dataset(dataset)._draws()
    return [Draw(parts.in_any_order(source), n) for source, n in draws] if shuffle else draws


def _source_of(dataset: object) -> SampleSource:
    return as_map_dataset(dataset)._one_source()


def _selected(source: SampleSource, indices: Iterable[int]) -> SampleSource:
    count = len(source)
    if isinstance(indices, range):
        if indices.step == 1 and 0 <= indices.start <= indices.stop <= count:
            return parts.select_ranges(source, *numpy.array([[indices.start], [indices.stop]]))
        indices = numpy.arange(indices.start, indices.stop, indices.step)
    found = numpy.asarray(indices if hasattr(indices, "__array__") else list(indices))
    if found.ndim != 1 or (len(found) and found.dtype.kind not in "iu"):
        raise TypeError(
            f"Expected a flat list of integers, not {found.dtype} of shape {found.shape}. "
            "For a mask, pass numpy.flatnonzero(mask)"
        )
    if len(outside := found[(found < -count) | (found >= count)]):
        raise IndexError(f"Index {outside[0]} is outside a dataset of {count} samples")
    numbers: Integers = found.astype(numpy.int64)
    return parts.select(source, numbers + count * (numbers < 0))


def _is_overridden(kind: type[MapDataset], method: str) -> bool:
    """Whether a user's subclass has its own."""
    owner = next(base for base in kind.__mro__ if method in vars(base))
    return not owner.__module__.startswith("tffs.datasets.")
