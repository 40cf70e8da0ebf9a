"""Several datasets as one, in fixed proportions."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from tffs.datasets.files import FileDataset, WholeFiles
from tffs.datasets.planning import Draw, turn
from tffs.datasets.sources import MapDataset, Stored
from tffs.datasets.splitting import at_least


class Mixture(MapDataset):
    """The datasets take even turns. One is repeated only when all of it has been used."""

    def __init__(
        self,
        datasets: Iterable[MapDataset | FileDataset],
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
        if isinstance(datasets, MapDataset | FileDataset):
            raise TypeError(f"Expected a list of datasets, not the single {datasets!r}")
        parts, shares = list(map(draws_of, datasets)), list(map(float, weights))
        sizes = [sum(samples for _, samples in draws) for draws in parts]
        if len(shares) != len(parts):
            raise ValueError(f"There are {len(parts)} datasets, but {len(shares)} weights")
        if not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise ValueError(f"weights must be 0 or more, and not all 0: {shares}")
        if length is None:
            length = sum(size for size, share in zip(sizes, shares, strict=True) if share)
        self._draws: list[Draw] = []
        self._length = at_least(1, length, "length")
        for number, count in enumerate(_apportion(self._length, shares)):
            if not shares[number]:
                continue
            if not sizes[number]:
                raise ValueError(f"Dataset {number} of the mixture has a weight, but no samples")
            sources, own = zip(*parts[number], strict=True)
            counts = _apportion(count, own)
            if not all(counts):
                raise ValueError(
                    f"The weight of dataset {number} gives none of {length} samples to "
                    f"{sources[counts.index(0)].files.paths[0]!r}. Raise it, or length"
                )
            self._draws += map(Draw, sources, counts)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Mixture of {' + '.join(str(samples) for _, samples in self._draws)} samples>"

    def _read(self, numbers: list[int]) -> list[Stored]:
        counts = [samples for _, samples in self._draws]
        turns = [turn(number, counts) for number in numbers]
        found = [
            iter(source.read(nth % len(source) for draw, nth in turns if draw == own))
            for own, (source, _) in enumerate(self._draws)
        ]
        return [next(found[draw]) for draw, _ in turns]


def draws_of(dataset: object) -> list[Draw]:
    """What an epoch of a dataset is made of."""
    if not isinstance(dataset, MapDataset | FileDataset):
        raise TypeError(
            "Expected an IndexedDataset, TokenDataset, FileDataset or Mixture, not "
            f"{type(dataset).__name__}. IndexedDataset reads the files of the streaming datasets"
        )
    if type(dataset).__getitem__ not in (MapDataset.__getitem__, FileDataset.__getitem__):
        raise TypeError(
            f"Samples are fetched in runs, so {type(dataset).__name__}.__getitem__ would not be "
            "called. Pass its work to the Loader as transform="
        )
    if isinstance(dataset, Mixture):
        return dataset._draws
    source = WholeFiles(dataset) if isinstance(dataset, FileDataset) else dataset._source
    return [Draw(source, len(source))]


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`. Those with the largest remainders are rounded up."""
    whole = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(counts)), key=lambda n: counts[n] - exact[n])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts
