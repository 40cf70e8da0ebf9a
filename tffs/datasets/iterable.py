"""What the iterable datasets share: splitting, shuffling, epochs and resuming."""

import contextlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from itertools import chain, cycle, islice, repeat
from typing import Any, Generic, TypeVar

from tffs.core import FileSystem
from tffs.datasets import pytorch
from tffs.datasets.epochs import Epoch
from tffs.datasets.fetching import stream_parts
from tffs.datasets.finding import Paths
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.progress import Plan, Position, Progress, from_state, to_state
from tffs.datasets.shuffling import ShuffleBuffer
from tffs.datasets.splitting import Part, check_rank, new_random, shuffled, split, whole_files
from tffs.formats.errors import blaming

Sample = TypeVar("Sample")


class StreamedDataset(ABC, Generic[Sample]):
    def __init__(
        self,
        paths: Paths,
        *,
        fs: FileSystem | None = None,
        shuffle: bool = False,
        seed: int = 0,
        shuffle_buffer: int = 1000,
        rank: int | None = None,
        world_size: int | None = None,
        samples_per_rank: int | None = None,
    ) -> None:
        """List the files, and pin each at its present version.

        Args:
            paths: A glob pattern, in which `{000..127}` and `{a,b}` expand, or a list of paths.
            fs: The FileSystem to read through (None: the one behind `tffs.open` now).
            shuffle: Whether to shuffle the files, and then the samples through a buffer.
            seed: With the epoch, decides the order. Every rank must pass the same.
            shuffle_buffer: The samples that each worker holds to shuffle. 0 shuffles only files.
            rank: With `world_size`, which share to read (None: ask `torch.distributed`).
            world_size: How many ranks share the dataset.
            samples_per_rank: Give every rank exactly this many samples an epoch, by stopping
                early or repeating some (None: each sample once).
        """
        if not isinstance(shuffle, bool):
            raise TypeError(f"shuffle must be True or False, not {shuffle!r}. See shuffle_buffer")
        self._shuffle = shuffle
        self._seed = operator.index(seed)
        self._shuffle_buffer = _at_least(0, shuffle_buffer, "shuffle_buffer") if shuffle else 0
        self._samples_per_rank = (
            None if samples_per_rank is None else _at_least(1, samples_per_rank, "samples_per_rank")
        )
        self._given_rank = check_rank(rank, world_size)
        self._parent_rank = (0, 1)
        self._files = PinnedFiles(paths, fs)
        self._epoch = Epoch()
        self._loaded: tuple[dict[str, Any], Position] | None = None
        self._progress: Progress | None = None

    @abstractmethod
    def _parse(self, chunks: Iterator[bytes], path: str) -> Iterator[Sample]:
        """One file's samples."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle for the iterations to come, in persistent workers too."""
        epoch = _at_least(0, epoch, "epoch")
        self._epoch.set(epoch)
        if self._loaded is not None and self._loaded[1].epoch != epoch:
            self._loaded = None
        if self._progress is not None and self._progress.start.epoch != epoch:
            self._progress = None

    def state_dict(self) -> dict[str, Any]:
        """Where this process's latest iteration stands, as a few plain values.

        With workers, ask torchdata's StatefulDataLoader, which collects the state of each.
        """
        if self._loaded is not None:
            return dict(self._loaded[0])
        if self._progress is not None:
            return to_state(self._progress.plan, self._progress.position())
        return to_state(self._plan(), Position(self._epoch.value))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the one that `state` was taken in."""
        position = from_state(state, self._plan())
        self._loaded = dict(state), position

    def __iter__(self) -> Iterator[Sample]:
        plan, start = self._plan(), Position(self._epoch.begin())
        if self._loaded is not None:
            start = from_state(self._loaded[0], plan)  # A worker may have inherited it.
            self._loaded = None
        generator = new_random(plan.seed, start.epoch, plan.rank, plan.worker, "samples")
        buffer = ShuffleBuffer[Any](plan.shuffle_buffer, generator) if plan.shuffle_buffer else None
        self._progress = Progress(plan, start, buffer)
        return self._run(self._progress)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this first, so a DataLoader's check holds whenever torch was imported.
        pytorch.register_as_iterable(StreamedDataset)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker belongs to no process group, so it is told its parent's rank.
        rank = pytorch.distributed_rank() or self._parent_rank
        return {**vars(self), "_parent_rank": rank, "_progress": None}

    def __repr__(self) -> str:
        paths = self._files.paths
        return f"<{type(self).__name__} of {len(paths)} files, from {paths[0]!r}>"

    def _plan(self) -> Plan:
        return Plan(
            self._files.fingerprint,
            self._shuffle,
            self._seed,
            self._shuffle_buffer,
            self._samples_per_rank,
            *(self._given_rank or pytorch.distributed_rank() or self._parent_rank),
            *(pytorch.loader_worker() or (0, 0)),
        )

    def _run(self, progress: Progress) -> Iterator[Sample]:
        plan, start = progress.plan, progress.start
        quota = _quota(plan)
        if start.yielded == quota:
            return
        with contextlib.closing(self._read(progress)) as fresh:
            samples: Iterator[Any] = fresh
            done = start.yielded - start.samples_before_part
            if quota is not None:
                samples = islice(samples, quota - start.samples_before_part)
            if progress.buffer is not None:
                # Stand-ins for the parts that are done bring the buffer to where it was.
                stand_ins = repeat(None, start.samples_before_part)
                samples, done = progress.buffer.mix(chain(stand_ins, samples)), start.yielded
            for sample in islice(samples, done, None):
                progress.yielded += 1
                yield sample

    def _read(self, progress: Progress) -> Generator[Sample, None, None]:
        start = progress.start
        parts: Iterator[Part] = iter(own := self._share(progress.plan, start.epoch))
        if self._samples_per_rank is not None:
            # A share that falls short is repeated. Only a very short one takes from the others.
            parts = chain(own, own, cycle(whole_files(self._files.sizes)))
        count = start.samples_before_part
        with contextlib.closing(stream_parts(self._files, islice(parts, start.part, None))) as run:
            for number, (part, chunks) in enumerate(run, start.part):
                if not count and number == 2 * len(own) + len(self._files.paths):
                    raise ValueError(f"samples_per_rank is set, but there are no samples: {self}")
                progress.begin_part(number, count)
                path = self._files.paths[part.file]
                with blaming(path):
                    for sample in islice(self._parse(chunks, path), part.first, None, part.step):
                        count += 1
                        yield sample

    def _share(self, plan: Plan, epoch: int) -> list[Part]:
        parts = whole_files(self._files.sizes)
        # A rank keeps its files from epoch to epoch, so that its machine's caches go on hitting.
        if plan.shuffle:
            parts = shuffled(parts, plan.seed, "ranks")
        parts = split(parts, plan.rank, plan.world_size)
        if plan.shuffle:
            parts = shuffled(parts, plan.seed, epoch, plan.rank, "files")
        evenly = plan.samples_per_rank is not None
        return split(parts, plan.worker, plan.num_workers or 1, evenly=evenly)


def _quota(plan: Plan) -> int | None:
    """The same on every rank for each worker, so that the ranks' batches agree as well."""
    if plan.samples_per_rank is None:
        return None
    return len(range(plan.worker, plan.samples_per_rank, plan.num_workers or 1))


def _at_least(least: int, value: int, name: str) -> int:
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}")
    return number
