"""The loader: batches that are shuffled over the whole dataset, and that resume at any size."""

import contextlib
import operator
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import islice, tee
from typing import Any

from tffs._interpreter.generators import closed_at_exit
from tffs.core.runtime import log
from tffs.datasets import drivers, pytorch
from tffs.datasets.checks import at_least, check_rank
from tffs.datasets.loader.batches import BatchMaker, BatchResult
from tffs.datasets.loader.passes import Pass, Passes
from tffs.datasets.loader.state import LoaderPosition, digest, first_position, from_state, to_state
from tffs.datasets.loader.stats import LoaderStats
from tffs.datasets.loader.workers import Workers
from tffs.datasets.order.plan import EpochPlan, batch_sizes, count_batches
from tffs.datasets.order.seeds import seeded_random
from tffs.datasets.sources.map_dataset import as_map_dataset, draws_of
from tffs.datasets.sources.prefetch import fetch_epoch
from tffs.datasets.sources.source import Draw, RawSample

# If so many samples from all over the dataset are damaged, it is not worth going on.
_TRIES_FOR_STAND_IN = 100


class Loader:
    """Iterates over one rank's batches. Each pass is an epoch, or the rest of one.

    A pass that is left after one batch is a look, and costs nothing. If one is left later, a
    shuffled loader goes on with the rest of the epoch, and an unshuffled one starts again.

    With `skip_damaged`, a batch with no sound sample is an empty list or, with a `collate_fn`, one
    repeated sample. If `pad` is False, that batch is left out instead.

    `random`, NumPy and torch are seeded for each call of `transform` and `collate_fn`, so neither
    workers nor a restart change a batch. The loop's own generators are left as they were.
    """

    skipped: int
    """The damaged samples that this rank has left out, since the loader was made."""

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        pad: bool = True,
        skip_damaged: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        pin_memory: bool = False,
        persistent_workers: bool = False,
        prefetch_factor: int | None = 2,
        worker_init_fn: Callable[[int], object] | None = None,
    ) -> None:
        """Reads nothing yet.

        Args:
            dataset: One of tffs's, or anything else with `__len__` and `__getitem__`.
            batch_size: The samples in one rank's batch. An epoch's last two may have fewer.
            shuffle: Whether to shuffle over the whole dataset, anew in each epoch.
            seed: With the epoch, decides the order and the random numbers. Ranks must agree on it.
            num_workers: The processes that run `transform` and `collate_fn` (0: this one).
            transform: Called on each sample. It may raise CorruptFileError for a damaged one.
            collate_fn: Makes a batch of a list of samples (None: the list is the batch).
            drop_last: Whether to leave out the samples that do not fill a batch on every rank.
            pad: Whether a rank that lacks a batch gets a repeated sample, to keep ranks in step.
            skip_damaged: Whether a damaged sample is logged and left out, rather than raised.
            rank: With `world_size`, which share to read (None: ask `torch.distributed`).
            world_size: How many ranks share the dataset.
            pin_memory: Whether to put a batch's tensors in pinned memory, if there is a GPU.
            persistent_workers: Whether the workers are kept from one pass to the next.
            prefetch_factor: The batches that each worker makes ahead (None: 2).
            worker_init_fn: Called in each new worker, with its number.
        """
        if not isinstance(shuffle, bool):
            raise TypeError(f"shuffle must be True or False, not {shuffle!r}")
        for name, function in (("transform", transform), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.100}")
        self.dataset = dataset
        self.batch_size = at_least(1, batch_size, "batch_size")
        self.skipped = 0
        self._ours = as_map_dataset(dataset)
        self._draws = draws_of(self._ours, shuffle=shuffle)
        self._shuffle = shuffle
        self._seed = operator.index(seed)
        self._transform, self._collate_fn = transform, collate_fn
        ahead = 2 if prefetch_factor is None else prefetch_factor
        self._workers = Workers(
            dataset, num_workers, ahead, persistent_workers, worker_init_fn, pin_memory
        )
        self._stats = LoaderStats()
        self._drop_last = drop_last
        self._pad = pad
        self._skip_damaged = skip_damaged
        self._given_rank = check_rank(rank, world_size)
        self._passes = Passes(first_position(self._draws, shuffle=shuffle))
        self._site = drivers.call_site(shuffle, self._given_rank is None, world_size)
        self._shared = {"dataset": digest(self._draws), "seed": self._seed * shuffle}
        self._has_compared_starts = False

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank unless `pad` is False."""
        return self._count_own_batches(sum(samples for _, samples in self._draws))

    @closed_at_exit
    def __iter__(self) -> Iterator[Any]:
        # A pass begins at its first batch, since Lightning makes iterators that it never uses.
        own = self._passes.begin()
        if own is None:
            return
        was_left = False
        try:
            while (yield from self._run(own, *self._rank())):
                pass
        except GeneratorExit:
            was_left = True
            raise
        finally:
            self._passes.end(own, was_left=was_left)

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass start this epoch. A loaded state of that epoch is kept.

        An epoch before a loaded state's raises ValueError.
        """
        drivers.check_lightning_epoch(self)
        # Lightning cycles the shorter of two loaders, which so runs ahead of Lightning's epoch.
        self._passes.set_epoch(at_least(0, epoch, "epoch"), may_go_back=drivers.is_in_lightning())

    def state_dict(self) -> dict[str, Any]:
        """A few plain values, the same on every rank, that count the batches handed out.

        A state that is taken at an epoch's last batch names the next epoch.
        """
        return to_state(self._passes.save(), {"dataset": digest(self._draws), **self._settings()})

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from `state`, with any world size, batch size and number of workers.

        The files may have moved, if their base names, sizes and order are the same. With
        `allow_changes`, a Mixture may have other weights, datasets or length. The rest of the epoch
        then has the new weights, and each dataset goes on with the samples that it has not used.
        """
        draws = self._draws_for(state)
        position = from_state(state, draws, self._settings(), allow_changes)
        self._draws = draws
        self._passes.load(position)

    def skip(self, batches: int) -> None:
        """Pass over the next batches, into later epochs if need be, with no fetch or transform.

        Call it on every rank, and after `set_epoch`.
        """
        batches, position = at_least(0, batches, "batches"), self._passes.upcoming
        rank, world_size = self._rank()
        self._check_shares(rank, world_size)
        while batches and sum(samples for _, samples in self._draws):
            if batches < (left := self._count_batches(position.left, world_size)):
                samples = sum(islice(self._batch_sizes(position, rank, world_size), batches))
                position, batches = position.advanced(world_size, samples), 0
            else:
                position, batches = position.finished(world_size), batches - left
            self._passes.skip(position)

    def stats(self) -> dict[str, float]:
        """This rank's totals since the loader was made. docs/datasets.md explains them."""
        return self._stats.as_dict()

    @property
    def sampler(self) -> "Loader":
        """The loader itself. Lightning, and many loops, call `loader.sampler.set_epoch`."""
        return self

    batch_sampler = sampler  # Lightning expects it of a loader that has a sampler.

    def __repr__(self) -> str:
        return f"<Loader of {self._ours!r}, in batches of {self.batch_size}>"

    @property
    def _maker(self) -> BatchMaker:
        parsers = [parse for source, _ in self._draws for parse in source.user_parsers]
        return BatchMaker(self._transform, self._collate_fn, parsers)

    def _rank(self) -> tuple[int, int]:
        return self._given_rank or pytorch.distributed_rank() or (0, 1)

    def _batches_left(self) -> int:
        return self._count_own_batches(self._passes.position.left)

    def _count_batches(self, samples: int, world_size: int) -> int:
        return count_batches(samples, world_size, self.batch_size, drop_last=self._drop_last)

    def _count_own_batches(self, samples: int) -> int:
        rank, world_size = self._rank()
        batches = self._count_batches(samples, world_size)
        return batches if self._pad else min(batches, len(range(rank, samples, world_size)))

    def _batch_sizes(self, position: LoaderPosition, rank: int, world_size: int) -> Iterator[int]:
        return batch_sizes(
            position.left, rank, world_size, self.batch_size, drop_last=self._drop_last
        )

    def _settings(self) -> dict[str, Any]:
        return {"shuffle": self._shuffle, "seed": self._seed}

    def _draws_for(self, state: object) -> list[Draw]:
        """The draws that a state counts. tffs 0.2 listed the files by other rules."""
        wanted = state.get("dataset") if isinstance(state, Mapping) else None
        draws = draws_of(self._ours, shuffle=self._shuffle)
        if wanted not in (None, digest(draws)):
            with contextlib.suppress(OSError, ValueError):  # Then the state is of another dataset.
                released = draws_of(self._ours._as_released(), shuffle=self._shuffle)
                if wanted == digest(released):
                    return released
        return draws

    def _plan(self, position: LoaderPosition, world_size: int) -> EpochPlan:
        phases = [*position.earlier, last := position.phase.continued(world_size)]
        sizes = {n: draw.source.sizes for (n, _), draw in zip(last.draws, self._draws, strict=True)}
        if not self._shuffle and last.world_sizes is not None:  # Every epoch is the first again.
            phases = [each._replace(epoch=0) for each in phases if each.epoch == last.epoch]
        return EpochPlan(sizes, self._seed if self._shuffle else None, phases)

    def _run(self, own: Pass, rank: int, world_size: int) -> Generator[Any, None, bool]:
        """Returns whether `skip` has moved the pass within its epoch, so that it must plan anew."""
        self._check_shares(rank, world_size)
        position = own.position
        left = self._count_batches(position.left, world_size)
        if not left:
            self._passes.advance(own, position.finished(world_size))
            return False
        drivers.check_lightning_count(self, self._count_own_batches(position.left))
        sizes, sizes_ahead = tee(self._batch_sizes(position, rank, world_size))
        plan = self._plan(position, world_size)
        with (
            fetch_epoch(self._draws, plan, rank, self._stats.tally) as samples,
            self._make_batches(samples, sizes_ahead, position.epoch, rank) as results,
        ):
            for size, result in zip(sizes, results, strict=True):
                batches = self._batch_of(result, size, position, rank)
                self._stats.samples += result.samples
                left -= 1
                position = (
                    position.advanced(world_size, size) if left else position.finished(world_size)
                )
                self._passes.advance(own, position)
                yield from batches
                if own.position is not position:
                    return own.position.epoch == own.start.epoch
                self._compare_starts(own, left, rank, world_size)
        return False

    def _compare_starts(self, own: Pass, left: int, rank: int, world_size: int) -> None:
        """Not before a batch, since one rank may have taken a look before it loaded its state."""
        start = {"epoch": own.start.epoch * self._shuffle, "progress": own.start.phase.stretches}
        if not self._has_compared_starts:
            self._has_compared_starts = True
            pytorch.check_ranks_agree(f"{self._site}/start", (rank, world_size), start)
        # Ranks that meet here from different starts will not have equally many batches.
        if left.bit_count() == 1 and self._pad and not own.outer:
            place = f"{self._site}/{own.choice.number}/{own.start.epoch}/{left}"
            pytorch.check_ranks_agree(place, (rank, world_size), start)

    def _check_shares(self, rank: int, world_size: int) -> None:
        if world_size > 1 and any(source.is_one_share for source, _ in self._draws):
            raise ValueError("Pass rank and world_size to the Loader, and not to its FileDataset")
        pytorch.check_ranks_agree(self._site, (rank, world_size), self._shared)
        samples = sum(samples for _, samples in self._draws)
        if samples and not self._count_batches(samples, world_size):
            raise ValueError(
                f"drop_last leaves no batch: {samples} samples do not fill {world_size} of "
                f"{self.batch_size}. Lower batch_size, or pass drop_last=False"
            )

    @contextlib.contextmanager
    def _make_batches(
        self, samples: Iterator[RawSample], sizes: Iterator[int], epoch: int, rank: int
    ) -> Iterator[Iterator[BatchResult]]:
        batches = self._stats.timed((list(islice(samples, size)) for size in sizes), "fetch")
        results = self._workers.make_all(self._maker, batches, (self._seed, epoch), rank)
        with contextlib.closing(results):
            yield self._stats.timed(results, "wait")

    def _batch_of(
        self, result: BatchResult, size: int, position: LoaderPosition, rank: int
    ) -> list[Any]:
        """Raises or skips the damage. A rank with no sample gets a repeated one, or no batch."""
        for error in result.damage:
            if not self._skip_damaged:
                raise error
            self.skipped += 1
            log.warning("Skipped a damaged sample of %r: %s", error.filename, error.strerror)
        if result.samples or (size and self._collate_fn is None):
            return [result.batch]
        if not self._pad:
            return []
        # This rank must have a batch too, or the others would wait for it without end.
        sources = [source for source, samples in self._draws if samples]
        draw = seeded_random(self._seed, position.epoch, position.used, rank)
        for _ in range(_TRIES_FOR_STAND_IN):
            source = sources[int(draw() * len(sources))]
            samples = source.read([int(draw() * len(source))])
            result = self._workers.make_one(self._maker, samples, (int(draw() * 2**53),))
            if result.samples:
                return [result.batch]
        raise result.damage[0]
