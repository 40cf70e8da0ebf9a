"""The base of the map-style datasets, which have a length and an item for each index."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Self

from tffs._interpreter.generators import closed_at_exit
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.order.plan import EpochPlan, Stretch
from tffs.datasets.sources.prefetch import fetch_epoch
from tffs.datasets.sources.source import Draw, RawSample, SampleSource


class MapDataset:
    _files: PinnedFiles
    _source: SampleSource
    _source_of: Callable[[PinnedFiles], SampleSource]

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        first = self._files.paths[0]
        return f"<{type(self).__name__} of {len(self)} samples, from {first!r}>"

    def __getitem__(self, index: int) -> Any:
        return self._sample(self._number_of(index))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """A batch, fetched in parallel. A DataLoader calls this by itself."""
        if _overrides_getitem(self):
            return [self[index] for index in indices]
        return [sample.decode() for sample in self._read(list(map(self._number_of, indices)))]

    @closed_at_exit
    def __iter__(self) -> Iterator[Any]:
        """In order, and fetched ahead."""
        if _overrides_getitem(self) or not len(self):
            yield from map(self.__getitem__, range(len(self)))
            return
        draws = self._draws()
        sizes = [(source.sizes, samples) for source, samples in draws]
        with fetch_epoch(draws, EpochPlan(sizes, None, 0, [Stretch(1, 0)]), 0) as samples:
            yield from map(RawSample.decode, islice(samples, len(self)))

    def _draws(self) -> list[Draw]:
        return [Draw(self._source, len(self._source))]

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


def draws_of(dataset: object) -> list[Draw]:
    """What an epoch of a dataset is made of. Refuses one whose samples cannot be fetched so."""
    if not isinstance(dataset, MapDataset):
        raise TypeError(
            "Expected an IndexedDataset, TokenDataset, FileDataset or Mixture, not "
            f"{type(dataset).__name__}. IndexedDataset reads the files of the streaming datasets"
        )
    kind, draws = type(dataset), dataset._draws()
    for name in ("__getitem__", "__getitems__"):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if not owner.__module__.startswith("tffs.datasets."):
            raise TypeError(
                f"Samples are fetched in runs, so {kind.__name__}.{name} would not be called. "
                "Pass its work to the Loader as transform="
            )
    if len(dataset) != (count := sum(samples for _, samples in draws)):
        raise TypeError(
            f"{kind.__name__}.__len__ gives {len(dataset)}, but all {count} samples would be "
            "used. To hold some out, keep them in files of their own, or use torch's DataLoader"
        )
    return draws


def _overrides_getitem(dataset: MapDataset) -> bool:
    """Whether a user's subclass changes the samples."""
    return type(dataset).__getitem__ is not MapDataset.__getitem__
