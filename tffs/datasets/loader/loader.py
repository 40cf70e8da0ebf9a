"""The loader: batches that are shuffled over the whole dataset, and that resume at any size."""

import contextlib
import hashlib
import operator
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import islice, tee
from typing import Any

from tffs.core.runtime import log
from tffs.datasets import pytorch
from tffs.datasets.checks import at_least, check_rank
from tffs.datasets.drivers import recount_lightning
from tffs.datasets.loader.batches import BatchMaker, BatchResult
from tffs.datasets.loader.state import LoaderPosition, from_state, to_state
from tffs.datasets.loader.workers import make_in_workers
from tffs.datasets.order.plan import EpochPlan, Stretch, batch_sizes, count_batches, samples_used
from tffs.datasets.order.seeds import seeded_random
from tffs.datasets.sources.map_dataset import MapDataset, draws_of
from tffs.datasets.sources.prefetch import fetch_epoch
from tffs.datasets.sources.source import RawSample

# If so many samples from all over the dataset are damaged, it is not worth going on.
_TRIES_FOR_STAND_IN = 100


class Loader:
    """Iterates over one rank's batches. Each pass is an epoch, or the rest of a loaded one.

    With `skip_damaged`, a batch with no sound sample is an empty list or, with a `collate_fn`, one
    repeated sample. Workers are seeded from `seed`, the rank and the position where the pass began.
    """

    skipped: int
    """The damaged samples that this rank has left out, since the loader was made."""

    def __init__(
        self,
        dataset: MapDataset,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        skip_damaged: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        """Reads nothing yet.

        Args:
            dataset: An IndexedDataset, TokenDataset, FileDataset or Mixture.
            batch_size: The samples in one rank's batch. An epoch's last two may have fewer.
            shuffle: Whether to shuffle over the whole dataset, anew in each epoch.
            seed: With the epoch, decides the order. Every rank must pass the same.
            num_workers: The torch processes that run `transform` and `collate_fn` (0: this one).
            transform: Called on each sample. It may raise CorruptFileError for a damaged one.
            collate_fn: Makes a batch of a list of samples (None: the list is the batch).
            drop_last: Whether to leave out the samples that do not fill a batch on every rank.
            skip_damaged: Whether a damaged sample is logged and left out, rather than raised.
            rank: With `world_size`, which share to read (None: ask `torch.distributed`).
            world_size: How many ranks share the dataset.
        """
        if not isinstance(shuffle, bool):
            raise TypeError(f"shuffle must be True or False, not {shuffle!r}")
        for name, function in (("transform", transform), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.100}")
        self.dataset = dataset
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.skipped = 0
        self._draws = draws_of(dataset)
        self._shuffle = shuffle
        self._seed = operator.index(seed)
        self._num_workers = at_least(0, num_workers, "num_workers")
        self._maker = BatchMaker(transform, collate_fn)
        self._drop_last = drop_last
        self._skip_damaged = skip_damaged
        self._given_rank = check_rank(rank, world_size)
        self._position = LoaderPosition(0)
        self._is_loaded = False  # Whether a state was loaded, and no pass has begun since.
        self._is_over = False  # Whether `set_epoch` chose the epoch that such a state had ended.

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        return self._count_batches(len(self.dataset), self._rank()[1])

    def __iter__(self) -> Iterator[Any]:
        # A pass begins at its first batch, since Lightning makes iterators that it never uses.
        if self._is_over:
            self._is_over = False
            return
        rank, world_size = self._rank()
        position = self._begin(world_size)
        stretches = position.continued(world_size)
        left = self._count_batches(self._samples_after(stretches), world_size)
        if not left:
            self._position = position.finished()
            return
        draws = [(source.sizes, samples) for source, samples in self._draws]
        plan = EpochPlan(draws, self._seed if self._shuffle else None, position.epoch, stretches)
        count = self._samples_after(stretches[:-1])
        sizes, sizes_ahead = tee(
            batch_sizes(count, rank, stretches[-1], self.batch_size, drop_last=self._drop_last)
        )
        seed = int(self._random(position, rank)() * 2**53)
        with (
            fetch_epoch(self._draws, plan, rank) as samples,
            contextlib.closing(self._make_batches(samples, sizes_ahead, seed)) as results,
        ):
            for size, result in zip(sizes, results, strict=True):
                batch = self._batch_of(result, size, position, rank)
                left -= 1
                after = position.advanced(world_size, size) if left else position.finished()
                if self._position is position:
                    self._position = after
                else:
                    _warn(
                        "state_dict() does not count this pass, since another pass, set_epoch or "
                        "load_state_dict came after its start. For two passes, make two loaders"
                    )
                position = after
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded state of that epoch is kept."""
        epoch, position = at_least(0, epoch, "epoch"), self._position
        self._is_over = self._is_loaded and position.ended and epoch == position.epoch - 1
        if self._is_loaded:
            if epoch == position.epoch or self._is_over:
                return
            if epoch < position.epoch or position.stretches:
                _warn(
                    f"set_epoch({epoch}) drops the loaded state of epoch {position.epoch}. To "
                    f"resume, call set_epoch({position.epoch}), or do not call it"
                )
        self._position, self._is_loaded = LoaderPosition(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every rank, that count the batches handed out.

        A state that is taken at an epoch's last batch names the next epoch.
        """
        return to_state(self._position, self._identity())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, with any world size, batch size and number of workers.

        The files may have moved, if their base names, sizes and order are the same.
        """
        self._position = from_state(state, self._identity(), len(self.dataset))
        self._is_loaded, self._is_over = True, False
        left = 0 if self._position.ended else self._samples_after(self._position.stretches)
        recount_lightning(len(self), self._count_batches(left, self._rank()[1]))

    @property
    def sampler(self) -> "Loader":
        """The loader itself. Lightning, and many loops, call `loader.sampler.set_epoch`."""
        return self

    batch_sampler = sampler  # Lightning expects it of a loader that has a sampler.

    def __repr__(self) -> str:
        return f"<Loader of {self.dataset!r}, in batches of {self.batch_size}>"

    def _rank(self) -> tuple[int, int]:
        return self._given_rank or pytorch.distributed_rank() or (0, 1)

    def _samples_after(self, stretches: Iterable[Stretch]) -> int:
        return len(self.dataset) - samples_used(stretches)

    def _count_batches(self, samples: int, world_size: int) -> int:
        return count_batches(samples, world_size, self.batch_size, drop_last=self._drop_last)

    def _identity(self) -> dict[str, Any]:
        drawn = repr([(source.fingerprint, samples) for source, samples in self._draws])
        digest = hashlib.sha256(drawn.encode()).hexdigest()[:16]
        return {"dataset": digest, "shuffle": self._shuffle, "seed": self._seed}

    def _random(self, position: LoaderPosition, rank: int) -> Callable[[], float]:
        return seeded_random(self._seed, position.epoch, samples_used(position.stretches), rank)

    def _begin(self, world_size: int) -> LoaderPosition:
        if world_size > 1 and any(source.is_one_share for source, _ in self._draws):
            raise ValueError("Pass rank and world_size to the Loader, and not to its FileDataset")
        if self._drop_last and not len(self):
            _warn(
                f"drop_last leaves no batch: {len(self.dataset)} samples do not fill "
                f"{world_size} of {self.batch_size}"
            )
        if self._position.stretches and not self._is_loaded:  # The last pass was left early.
            self._position = LoaderPosition(self._position.epoch + 1)
        self._is_loaded = False
        return self._position

    def _make_batches(
        self, samples: Iterator[RawSample], sizes: Iterator[int], seed: int
    ) -> Generator[BatchResult, None, None]:
        batches = (list(islice(samples, size)) for size in sizes)
        if self._num_workers and any(function is not None for function in self._maker):
            return make_in_workers(self._maker, batches, self._num_workers, seed)
        return (self._maker.make(batch) for batch in batches)

    def _batch_of(self, result: BatchResult, size: int, position: LoaderPosition, rank: int) -> Any:
        """Raises or skips the damage. A rank with no sample gets a repeated one."""
        for error in result.damage:
            if not self._skip_damaged:
                raise error
            self.skipped += 1
            log.warning("Skipped a damaged sample of %r: %s", error.filename, error.strerror)
        if result.samples or (size and self._maker.collate_fn is None):
            return result.batch
        # This rank must have a batch too, or the others would wait for it without end.
        cause = "A whole batch is damaged" if size else "Too few samples remain for every rank"
        _warn(f"{cause}, so this rank repeats a sample to stay in step")
        sources = [source for source, samples in self._draws if samples]
        draw = self._random(position, rank)
        for _ in range(_TRIES_FOR_STAND_IN):
            source = sources[int(draw() * len(sources))]
            result = self._maker.make(source.read([int(draw() * len(source))]))
            if result.samples:
                return result.batch
        raise result.damage[0]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
