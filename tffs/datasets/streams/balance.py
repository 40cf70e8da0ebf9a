"""Refuses shares that would hang a distributed job, or that `samples_per_rank` would spoil."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from itertools import count, islice
from operator import itemgetter
from typing import TypeVar

from tffs.datasets.drivers import current_batching
from tffs.datasets.order.shares import (
    FilePart,
    StreamSettings,
    quota,
    size_of,
    worker_share,
)

Sample = TypeVar("Sample")

# The counts of other workers are estimated from their bytes, so only a clear misfit is refused.
_TOLERANCE = 0.1


class EqualShares:
    """Checks that a rank has as many batches as the others, without asking them.

    It has if its share has the average size. It also has if it holds the average number of files,
    and each has as many samples as the dataset's smallest file.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        of_rank: list[FilePart],
        settings: StreamSettings,
        count_smallest: Callable[[], int],
    ) -> None:
        self._settings = settings
        self._expected = None
        own = [part for part in of_rank if part.size]
        self._sharing_ranks = own[0].step if own else 1
        if Fraction(sum(sizes), settings.world_size) != sum(Fraction(p.size, p.step) for p in own):
            files = sum(size > 0 for size in sizes)
            if Fraction(files, settings.world_size) != Fraction(len(own), self._sharing_ranks):
                raise self._error(f"{files} files do not divide among them")
            self._expected = count_smallest()

    def checked(self, samples: Iterator[Sample], part: FilePart, path: str) -> Iterator[Sample]:
        """All of a file's samples. A surplus raises at once, while the other ranks still run."""
        counter = count()
        yield from map(itemgetter(0), zip(islice(samples, self._expected), counter, strict=False))
        total = next(counter)
        expected = self._expected if part.size else None
        if expected is not None and (total < expected or any(True for _ in samples)):
            raise self._error(f"{path!r} does not have the {expected} samples of another file")
        if total % self._sharing_ranks:
            # Some readers have one sample more, which matters if it makes one batch more.
            size, drops_last = current_batching()
            if (total // part.step + drops_last) % size == 0:
                raise self._error(f"the {total} samples of {path!r} do not divide among them")

    def _error(self, cause: str) -> ValueError:
        return ValueError(
            f"The {self._settings.world_size} ranks would get unequal batches, which hangs a "
            f"distributed job: {cause}. Set samples_per_rank, or use tffs.datasets.Loader. If the "
            "ranks need not keep step, pass rank and world_size"
        )


def check_quota(settings: StreamSettings, of_rank: list[FilePart], held: int) -> None:
    """This worker has only `held` samples. It must not repeat many while others leave out many."""
    workers = [settings._replace(worker=worker) for worker in range(settings.num_workers)]
    sizes = [size_of(worker_share(of_rank, worker)) for worker in workers]
    if not workers or not sizes[settings.worker]:
        return
    counts = [round(size * held / sizes[settings.worker]) for size in sizes]
    spare = [
        samples - (quota(worker) or 0) for samples, worker in zip(counts, workers, strict=True)
    ]
    lost = min(sum(max(each, 0) for each in spare), sum(max(-each, 0) for each in spare))
    if lost > max(sum(counts) * _TOLERANCE, len(workers)):
        raise ValueError(
            f"With samples_per_rank={settings.samples_per_rank}, rank {settings.rank} would repeat "
            f"about {lost} samples and leave out as many: worker {settings.worker} has {held}, and "
            f"must give {quota(settings)}. Use fewer workers, more shards of equal counts, or "
            "tffs.datasets.Loader"
        )
