"""What the streaming datasets share: splitting, shuffling, epochs and resuming."""

import contextlib
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, cycle, islice, repeat
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar

from tffs._interpreter.generators import closed_at_exit
from tffs.core import FileSystem
from tffs.datasets import pytorch
from tffs.datasets.checks import at_least, check_rank
from tffs.datasets.drivers import DriverFacts, current_driver, is_single_use_worker
from tffs.datasets.files.finder import Paths
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.order.seeds import seeded_random
from tffs.datasets.order.shares import (
    FilePart,
    StreamSettings,
    quota,
    rank_share,
    size_of,
    whole_files,
    worker_share,
)
from tffs.datasets.order.shuffle_buffer import ShuffleBuffer
from tffs.datasets.streams import misuse
from tffs.datasets.streams.next_files import stream_parts
from tffs.datasets.streams.shared_epoch import SharedEpoch
from tffs.datasets.streams.state import StreamPosition, StreamProgress, from_state, to_state
from tffs.formats.errors import Damaged, Refused, errors_with_path

Sample = TypeVar("Sample")


class StreamedDataset(ABC, Generic[Sample]):
    """With fewer files than readers, several read one file and each keeps every nth sample.

    For Lightning or Trainer, a subclass's `__len__` should return `samples_per_rank`. Make that a
    multiple of the batch size times the workers, and under Accelerate, times the processes too.
    """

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
        self._shuffle_buffer = at_least(0, shuffle_buffer, "shuffle_buffer") if shuffle else 0
        self._samples_per_rank = (
            None if samples_per_rank is None else at_least(1, samples_per_rank, "samples_per_rank")
        )
        self._given_rank = check_rank(rank, world_size)
        self._parent_rank, self._parent_driver = (0, 1), DriverFacts()
        self._files = PinnedFiles(paths, fs)
        self._epoch = SharedEpoch()
        self._loaded: tuple[dict[str, Any], StreamPosition] | None = None
        self._progress: StreamProgress | None = None
        self._knows_epoch = False  # Whether anything but Accelerate's count has set the epoch.
        self._trainer_step: int | None = None  # At the last `set_epoch`.
        self._process, self._last_epoch = 0, -1  # Of the last iteration that began.

    @abstractmethod
    def _parse(self, chunks: Iterable[bytes], path: str) -> Iterator[Sample]:
        """One file's samples."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle for the iterations to come, in persistent workers too."""
        epoch = at_least(0, epoch, "epoch")
        driver, before = current_driver(), self._epoch.value or 0
        misuse.check_split(self._settings(), driver)
        if driver.counts_epochs and epoch < before and self._epoch.begun is None:
            misuse.warn_overridden(before, epoch)
        if epoch > before and driver.trainer_step and driver.trainer_step == self._trainer_step:
            misuse.warn_trainer_restarts(driver.trainer_step, epoch)
        self._trainer_step = driver.trainer_step
        self._knows_epoch = self._knows_epoch or not driver.counts_epochs
        self._epoch.set(epoch)
        if self._loaded is not None and self._loaded[1].epoch != epoch:
            if epoch < self._loaded[1].epoch:
                misuse.warn_state_dropped(self._loaded[1].epoch, epoch)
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
            return to_state(self._progress.settings, self._progress.position())
        return to_state(self._settings(), StreamPosition(self._epoch.value or 0))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the one that `state` was taken in.

        It reads again from the start of the earliest file that has a sample still to come.
        """
        if isinstance(state, Mapping) and "files" in state:
            self._files = self._files.matching(state["files"])
        position = from_state(state, self._settings())
        self._loaded = dict(state), position

    def __iter__(self) -> Iterator[Sample]:
        settings = self._settings()
        is_first, self._process = self._process != os.getpid(), os.getpid()
        start = self._begin(settings, is_first)
        draw = seeded_random(settings.seed, start.epoch, settings.rank, settings.worker, "samples")
        buffer = ShuffleBuffer[Any](self._shuffle_buffer, draw) if self._shuffle_buffer else None
        self._progress = StreamProgress(settings, start, buffer)
        return self._run(self._progress, self._epoch.value, is_first and is_single_use_worker())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this first, so a DataLoader's check holds whenever torch was imported.
        pytorch.register_as_iterable(StreamedDataset)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker belongs to no process group, so it is told its parent's rank and driver.
        rank = pytorch.distributed_rank() or self._parent_rank
        driver = current_driver() if get_spawning_popen() else DriverFacts()
        return {**vars(self), "_parent_rank": rank, "_parent_driver": driver, "_progress": None}

    def __repr__(self) -> str:
        paths = self._files.paths
        return f"<{type(self).__name__} of {len(paths)} files, from {paths[0]!r}>"

    def _settings(self) -> StreamSettings:
        return StreamSettings(
            self._files.fingerprint,
            self._shuffle,
            self._seed,
            self._shuffle_buffer,
            self._samples_per_rank,
            *(self._given_rank or pytorch.distributed_rank() or self._parent_rank),
            *(pytorch.loader_worker() or (0, 0)),
        )

    def _begin(self, settings: StreamSettings, is_first: bool) -> StreamPosition:
        """Where an iteration starts. Worker 0 gives the warnings, for all the workers."""
        driver = current_driver().or_else(self._parent_driver)
        epoch, begun = self._epoch.begin(), self._epoch.begun
        if epoch is None and driver.fit_epoch is not None:  # Lightning never calls `set_epoch`.
            epoch, begun = driver.fit_epoch, None
            # A persistent worker has to count for itself.
            if settings.num_workers and not is_first:
                epoch = max(epoch, self._last_epoch + 1)
        start, loaded = StreamPosition(epoch or 0), self._loaded
        if loaded is not None:
            start = from_state(loaded[0], settings)  # A worker may have inherited it.
        self._loaded, self._last_epoch = None, start.epoch
        if settings.worker == 0:
            misuse.check_split(settings, driver)
            if is_first or not settings.num_workers:  # Later, a worker's driver is out of date.
                misuse.check_resume(start, epoch if begun is None else None, driver)
            if settings.shuffle and loaded is None:
                if begun is not None and start.epoch <= begun:
                    misuse.warn_same_order(start.epoch)
                elif driver.resumes_midway and not (start.epoch or self._knows_epoch):
                    misuse.warn_epoch_unknown()
            self._epoch.begun = start.epoch
        return start

    @closed_at_exit
    def _run(
        self, progress: StreamProgress, chosen: int | None, is_only_pass: bool
    ) -> Iterator[Sample]:
        """Shuffles what `_read` gives, and skips the samples that came before the start."""
        settings, start = progress.settings, progress.start
        if start.yielded == quota(settings):
            return
        with contextlib.closing(self._read(progress, is_only_pass)) as fresh:
            samples: Iterator[Any] = fresh
            done = start.yielded - start.samples_before_part
            if progress.buffer is not None:
                # Placeholders for the finished parts' samples bring the buffer to its saved state.
                placeholders = repeat(None, start.samples_before_part)
                samples, done = progress.buffer.mix(chain(placeholders, samples)), start.yielded
            for sample in islice(samples, done, None):
                progress.yielded += 1
                if self._progress is None:  # `set_epoch` dropped it, but the iteration goes on.
                    self._progress = progress
                yield sample
        # In a loop that sets each epoch, a worker may still be here when the next one is set.
        latest = self._epoch.latest if chosen is None or not settings.num_workers else None
        if settings.shuffle and latest is not None and latest not in (chosen, start.epoch):
            misuse.warn_set_late(start.epoch, latest)

    def _read(self, progress: StreamProgress, is_only_pass: bool) -> Generator[Sample, None, None]:
        """This worker's samples in the order of its files, up to its quota."""
        settings, start = progress.settings, progress.start
        count, limit = start.samples_before_part, quota(settings)
        if count == limit:
            return
        of_rank = rank_share(self._files.sizes, settings, start.epoch)
        parts: Iterator[FilePart] = iter(own := worker_share(of_rank, settings))
        if limit is not None:
            # A short share is read twice. If it is still short, all the files are read in turn.
            parts = chain(own, own, cycle(whole_files(self._files.sizes)))
        # A worker that exits after one pass would cache bytes that nobody reads again.
        is_small = sum(part.size for part in own) <= self._files.core.budget.next_files
        keep = is_small or not is_only_pass
        run = stream_parts(self._files, islice(parts, start.part, None), keep=keep)
        with contextlib.closing(run):
            for number, (part, chunks) in enumerate(run, start.part):
                if not count and number == 2 * len(own) + len(self._files.paths):
                    raise ValueError(f"samples_per_rank is set, but there are no samples: {self}")
                if number == len(own):
                    misuse.check_quota(settings, of_rank, count, size_of(own))
                progress.begin_part(number, count)
                path = self._files.paths[part.file]
                with errors_with_path(path):
                    samples = islice(self._parse(chunks, path), part.first, None, part.step)
                    for sample in samples:
                        count += 1
                        if count == limit:
                            if number < len(own):
                                # The samples in the bytes at hand tell how many the rest holds.
                                chunks.close()
                                size = size_of(own[:number]) + chunks.position / part.step
                                misuse.check_quota(settings, of_rank, count + _count(samples), size)
                            yield sample
                            return
                        yield sample


def _count(samples: Iterator[object]) -> int:
    """Counts the samples that remain in the chunks at hand, once their file has been closed."""
    count = 0
    with contextlib.suppress(Damaged, Refused):
        for _ in samples:
            count += 1
    return count
