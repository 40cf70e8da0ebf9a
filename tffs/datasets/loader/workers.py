"""Makes a pass's batches: in this process, or ahead of their use in a pool of workers."""

import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from tffs.datasets import pytorch
from tffs.datasets.checks import at_least
from tffs.datasets.loader.batches import BatchMaker, BatchResult, Seed
from tffs.datasets.loader.pool import WorkerPool
from tffs.datasets.loader.seeding import generators_restored, seed_generators
from tffs.datasets.sources.source import RawSample


@dataclass
class Workers:
    """The fields are the Loader's arguments."""

    dataset: object
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    worker_init_fn: Callable[[int], object] | None
    pin_memory: bool
    _idle: list[WorkerPool] = field(default_factory=list)
    """The persistent pool, between passes. A pass inside another starts a pool of its own."""

    def __post_init__(self) -> None:
        self.num_workers = at_least(0, self.num_workers, "num_workers")
        self.prefetch_factor = at_least(1, self.prefetch_factor, "prefetch_factor")
        if self.worker_init_fn is not None and not callable(self.worker_init_fn):
            raise TypeError(f"worker_init_fn must be a function, not {self.worker_init_fn!r:.100}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": []}

    def make_one(self, maker: BatchMaker, samples: list[RawSample], seed: Seed) -> BatchResult:
        """A batch out of turn. It gets a worker of its own, since the user's code may need one."""
        count = min(self.num_workers, 1)
        alone = replace(self, num_workers=count, persistent_workers=False, _idle=[])
        [result] = alone.make_all(maker, iter([samples]), seed, rank=0)
        return result

    def make_all(
        self, maker: BatchMaker, batches: Iterator[list[RawSample]], seed: Seed, rank: int
    ) -> Generator[BatchResult, None, None]:
        if not (self.num_workers and maker.runs_user_code):
            for samples in batches:
                with generators_restored() if maker.runs_user_code else contextlib.nullcontext():
                    result = maker.make(samples, seed)
                yield _pinned(self._device(), result)
            return
        pool, is_sound = self._pool(maker, (*seed, rank)), False
        try:
            while pool.pending:  # The last pass was left early.
                pool.take()
            yield from self._make_in(pool, batches, seed)
            is_sound = True
        except GeneratorExit:
            is_sound = True
            raise
        finally:
            if is_sound and self.persistent_workers and not self._idle:
                self._idle.append(pool)
            else:
                pool.stop()

    def _make_in(
        self, pool: WorkerPool, batches: Iterator[list[RawSample]], seed: Seed
    ) -> Iterator[BatchResult]:
        failures: list[Exception] = []

        def fill() -> None:
            try:
                for samples in islice(batches, pool.depth - pool.pending):
                    pool.submit(samples, seed)
            except Exception as error:  # It is raised after the batches that came before it.
                failures.append(error)

        fill()
        while pool.pending:
            if isinstance(result := pool.take(), Exception):
                raise result
            if not failures:
                fill()
            yield result
        if failures:
            raise failures.pop()

    def _pool(self, maker: BatchMaker, seed: Seed) -> WorkerPool:
        if self._idle and (pool := self._idle.pop()).is_usable:
            return pool
        # A spawned worker gets a pickle of the dataset, so only one that may want it does.
        dataset = self.dataset if maker.user_parsers or self.worker_init_fn else None
        count, has_torch = self.num_workers, "torch" in sys.modules
        set_up = partial(_set_up, count, seed, has_torch, dataset, self.worker_init_fn)
        finish = partial(_pinned, self._device())
        return WorkerPool(maker, count, count * self.prefetch_factor, set_up, finish)

    def _device(self) -> int | None:
        return pytorch.pinning_device() if self.pin_memory else None


def _set_up(
    count: int,
    seed: Seed,
    has_torch: bool,
    dataset: object,
    worker_init_fn: Callable[[int], object] | None,
    number: int,
) -> None:
    own_seed = seed_generators("worker", seed, number)
    if has_torch:
        pytorch.become_worker(number, count, own_seed, dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)


def _pinned(device: int | None, result: BatchResult) -> BatchResult:
    return result if device is None else result._replace(batch=pytorch.pinned(result.batch, device))
