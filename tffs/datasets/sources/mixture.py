"""Several datasets as one, in fixed proportions."""

import copy
import math
from collections.abc import Iterable
from typing import Any, Self

from tffs.datasets.checks import at_least
from tffs.datasets.order.plan import apportion, turn
from tffs.datasets.pytorch import loader_worker
from tffs.datasets.sources.map_dataset import MapDataset, as_map_dataset, draws_of
from tffs.datasets.sources.source import Draw, RawSample, SampleSource


class Mixture(MapDataset):
    """The datasets take even turns. One is repeated only when all of it has been used.

    A shuffled Loader's next epoch goes on in each dataset where the last one stopped. Unshuffled,
    every epoch has the same samples: those that `mixture[i]` gives.
    """

    def __init__(
        self,
        datasets: Iterable[Any],
        *,
        weights: Iterable[float],
        length: int | None = None,
    ) -> None:
        """Reads nothing.

        Args:
            datasets: Any that a Loader takes.
            weights: Each dataset's share of the samples. They need not add up to 1.
            length: The samples in an epoch (None: as many as the datasets with a weight hold).
        """
        if isinstance(datasets, MapDataset):
            raise TypeError(f"Expected a list of datasets, not the single {datasets!r}")
        self._arguments = list(map(as_map_dataset, datasets)), list(map(float, weights)), length
        self._mix(*self._arguments)

    def _mix(self, datasets: list[MapDataset], shares: list[float], length: int | None) -> None:
        parts = list(map(draws_of, datasets))
        sizes = [sum(samples for _, samples in draws) for draws in parts]
        if len(shares) != len(parts):
            raise ValueError(f"There are {len(parts)} datasets, but {len(shares)} weights")
        if not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise ValueError(f"weights must be 0 or more, and not all 0: {shares}")
        if length is None:
            length = sum(size for size, share in zip(sizes, shares, strict=True) if share)
        self._mixed: list[Draw] = []
        self._length = at_least(1, length, "length")
        for number, count in enumerate(apportion(self._length, shares)):
            if not shares[number]:
                continue
            if not sizes[number]:
                raise ValueError(f"Dataset {number} of the mixture has a weight, but no samples")
            sources, own = zip(*parts[number], strict=True)
            counts = apportion(count, own)
            if not all(counts):
                raise ValueError(
                    f"The weight of dataset {number} gives none of {length} samples to "
                    f"{sources[counts.index(0)].name!r}. Raise it, or length"
                )
            self._mixed += map(Draw, sources, counts)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Mixture of {' + '.join(str(samples) for _, samples in self._mixed)} samples>"

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """For a DataLoader. Raises ValueError if it could never reach some samples."""
        self._check_reachable()
        return super().__getitems__(indices)

    def _sample(self, number: int) -> Any:
        if loader_worker():  # A wrapper such as ConcatDataset asks for one sample at a time.
            self._check_reachable()
        return super()._sample(number)

    def _check_reachable(self) -> None:
        for source, samples in self._mixed:
            if samples < len(source):
                raise ValueError(
                    f"A DataLoader would reach only {samples} of the {len(source)} samples of "
                    f"{source.name!r}, in every epoch. Use a shuffled tffs Loader, or "
                    "give the Mixture a length at which each dataset's share holds all of it"
                )

    def _draws(self) -> list[Draw]:
        return self._mixed

    def _one_source(self) -> SampleSource:
        raise TypeError(
            "A Mixture has other samples in each epoch, so it has no parts or sums. Split, select "
            "or add its datasets, and then mix those"
        )

    def _as_released(self) -> Self:
        released, (datasets, shares, length) = copy.copy(self), self._arguments
        released._mix([dataset._as_released() for dataset in datasets], shares, length)
        return released

    def _read(self, numbers: list[int]) -> list[RawSample]:
        counts = [samples for _, samples in self._mixed]
        turns = [turn(number, counts) for number in numbers]
        found = [
            iter(source.read([nth % len(source) for draw, nth in turns if draw == own]))
            for own, (source, _) in enumerate(self._mixed)
        ]
        return [next(found[draw]) for draw, _ in turns]
