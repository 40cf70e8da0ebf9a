"""What the streaming datasets share: their arguments, passes and states."""

import contextlib
import operator
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, cycle, islice, repeat
from multiprocessing.context import get_spawning_popen
from typing import Any, Generic, TypeVar

from tffs._interpreter.generators import closed_at_exit
from tffs.core import FileSystem
from tffs.datasets import pytorch
from tffs.datasets.checks import at_least, check_rank
from tffs.datasets.drivers import DriverFacts, call_site, current_driver
from tffs.datasets.files.finder import Paths
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import FileChunks
from tffs.datasets.order.seeds import seeded_random
from tffs.datasets.order.shares import (
    FilePart,
    StreamSettings,
    quota,
    rank_share,
    whole_files,
    worker_share,
)
from tffs.datasets.order.shuffle_buffer import ShuffleBuffer
from tffs.datasets.streams import refusals
from tffs.datasets.streams.balance import EqualShares, check_quota
from tffs.datasets.streams.epochs import Epochs, Pass
from tffs.datasets.streams.next_files import stream_parts
from tffs.datasets.streams.shared import SharedValue
from tffs.datasets.streams.state import StreamPosition, StreamProgress, from_state, to_state
from tffs.formats.errors import errors_with_path

Sample = TypeVar("Sample")

_streams: "weakref.WeakValueDictionary[int, StreamedDataset[Any]]" = weakref.WeakValueDictionary()


class StreamedDataset(ABC, Generic[Sample]):
    """With fewer files than readers, several read one file and each keeps every nth sample.

    Each pass is the next epoch, but a look such as `next(iter(dataset))` uses up nothing. After
    `set_epoch` or `load_state_dict`, a look may leave early with some thousands of samples.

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
        self._epochs = Epochs()
        self._smallest_count = SharedValue[list[int]]([])  # Empty until it has been counted.
        self._loaded: tuple[dict[str, Any], StreamPosition] | None = None
        self._progress: StreamProgress | None = None
        self._is_told = False  # Whether anything but Accelerate's count has set the epoch.
        self._fit_epoch: int | None = None  # Lightning's, at the latest pass.
        self._site: str | None = call_site(shuffle, self._given_rank is None)
        self._disagreement: str | None = None
        self._check_ranks_agree()
        _streams[id(self)] = self

    @abstractmethod
    def _parse(self, chunks: Iterable[bytes], path: str) -> Iterator[Sample]:
        """One file's samples."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, in persistent workers too.

        A later epoch than a loaded state's drops that state, and an earlier one is a ValueError.
        """
        epoch = at_least(0, epoch, "epoch")
        settings, driver = self._settings(), current_driver()
        self._check_ranks_agree()
        refusals.check_split(settings, driver)
        refusals.check_choice(epoch, self._epochs.schedule.get(), settings, driver)
        if self._loaded is not None and (saved := self._loaded[1].epoch) != epoch:
            if epoch < saved:
                raise ValueError(
                    f"set_epoch({epoch}) would drop the loaded state of epoch {saved}. To resume, "
                    f"call set_epoch({saved}), on the prepared loader if there is one"
                )
            self._loaded = None
        self._is_told = self._is_told or not driver.counts_epochs
        self._epochs.choose(epoch)
        progress = self._progress
        if progress and not (progress.is_open and progress.start.epoch == epoch):
            self._progress = None

    def state_dict(self) -> dict[str, Any]:
        """Where this process's latest pass stands, as a few plain values.

        With workers, ask torchdata's StatefulDataLoader, which collects the state of each.
        """
        if self._loaded is not None and self._progress is None:
            return dict(self._loaded[0])
        if not pytorch.loader_worker() and self._epochs.schedule.get().in_workers:
            raise RuntimeError(
                "A DataLoader's workers read this dataset, so it cannot tell which samples have "
                "been used. Save the state of torchdata's StatefulDataLoader instead, or use "
                "tffs.datasets.Loader"
            )
        if self._progress is not None:
            progress = self._progress.in_force()
            return to_state(progress.settings, progress.position())
        return to_state(self._settings(), StreamPosition(self._epochs.schedule.get().upcoming))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that `state` was taken in.

        It reads again from the start of the earliest file that has a sample still to come.
        """
        if isinstance(state, Mapping) and "files" in state:
            self._files = self._files.matching(state["files"])
        position = from_state(state, self._settings())
        self._loaded, self._progress = (dict(state), position), None

    def __iter__(self) -> Iterator[Sample]:
        settings, driver = self._settings(), current_driver().or_else(self._parent_driver)
        self._check_ranks_agree()
        refusals.check_split(settings, driver)
        if settings.num_workers and not self._epochs.is_new_worker:
            driver = DriverFacts(evaluates=driver.evaluates)  # The rest is as old as the worker.
        try:
            return self._run(*self._begin(settings, driver), driver)
        except RuntimeError as error:
            if driver.fit_epoch is None or driver.gives_nothing:
                raise
            return _raising(error)  # Lightning's cleanup hides an error that `iter` raises.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this first, so a DataLoader's check holds whenever torch was imported.
        pytorch.register_as_iterable(StreamedDataset)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker belongs to no process group, so it is told its parent's rank and driver.
        rank, driver = pytorch.distributed_rank() or self._parent_rank, DriverFacts()
        if get_spawning_popen():
            self._check_ranks_agree()
            driver = current_driver()
        return {**vars(self), "_parent_rank": rank, "_parent_driver": driver, "_progress": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _streams[id(self)] = self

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

    def _check_ranks_agree(self) -> None:
        """Asks once, as soon as there is a process group."""
        if self._site is not None and (group := pytorch.distributed_rank()):
            site, self._site = self._site, None
            facts = {
                "files": self._files.fingerprint,
                "seed": self._seed if self._shuffle else None,
                "samples_per_rank": None if self._given_rank else self._samples_per_rank,
            }
            try:
                pytorch.check_ranks_agree(site, self._given_rank or group, facts)
            except ValueError as error:
                self._disagreement = str(error)
        if self._disagreement is not None:
            raise ValueError(self._disagreement)

    def _before_fork(self) -> None:
        self._epochs.schedule.share()
        self._smallest_count.share()
        with contextlib.suppress(ValueError):  # A fork cannot fail, so the worker raises it.
            self._check_ranks_agree()

    def _begin(self, settings: StreamSettings, driver: DriverFacts) -> tuple[StreamProgress, Pass]:
        # A worker may have inherited the state, so it is checked again.
        loaded = None if self._loaded is None else from_state(self._loaded[0], settings)
        saved = None if loaded is None else loaded.epoch
        if loaded is not None and self._is_spent(loaded, settings, driver):
            self._epochs.skip_to(loaded.epoch + 1)
            self._loaded = loaded = None
        kept = None if loaded is None else saved
        if settings.num_workers:
            owes = bool(driver.resumes_midway) and driver.fit_epoch is None
            begun = self._epochs.join(*settings[-2:], kept, driver.fit_epoch, owes=owes)
            self._loaded = None
        else:
            # Lightning, or a wrapper, may cycle the stream within one of Lightning's epochs.
            is_cycle = (
                driver.fit_epoch == self._fit_epoch and self._progress and self._progress.has_ended
            )
            begun = self._epochs.begin(kept, None if is_cycle else driver.fit_epoch)
            self._fit_epoch = driver.fit_epoch
        start = loaded or StreamPosition(begun.epoch)
        refusals.check_resume(start, driver)
        refusals.check_loader_state(
            saved, start.epoch, begun.chosen, settings, driver, is_told=self._is_told
        )
        self._progress = self._new_progress(settings, start, self._progress)
        return self._progress, begun

    def _is_spent(
        self, loaded: StreamPosition, settings: StreamSettings, driver: DriverFacts
    ) -> bool:
        """Whether the program has left the loaded state's epoch behind."""
        if driver.fit_epoch is not None:
            has_moved_on = driver.fit_epoch > loaded.epoch and not driver.fit_is_midway
            return has_moved_on and driver.resumes_midway is not False
        if settings.num_workers:  # No worker knows whether the others have samples left.
            return False
        now = self._epochs.schedule.get()
        # torchdata drops its first iterator unread, if the state's loop had ended.
        was_dropped = self._progress is not None and not self._progress.has_begun
        if not (now.upcoming > loaded.epoch if now.is_fresh else was_dropped):
            return False
        with self._samples(self._new_progress(settings, loaded)) as rest:
            return not any(True for _ in rest)

    def _new_progress(
        self, settings: StreamSettings, start: StreamPosition, last: StreamProgress | None = None
    ) -> StreamProgress:
        draw = seeded_random(settings.seed, start.epoch, settings.rank, settings.worker, "samples")
        buffer = ShuffleBuffer[Any](self._shuffle_buffer, draw) if self._shuffle_buffer else None
        return StreamProgress(settings, start, buffer, last)

    @closed_at_exit
    def _run(self, progress: StreamProgress, begun: Pass, driver: DriverFacts) -> Iterator[Sample]:
        """Hands out a pass's samples, and reports at ever longer intervals how far it has come."""
        settings = progress.settings
        if self._progress is None and not settings.num_workers:  # An epoch or a state came since.
            progress, begun = self._begin(settings, DriverFacts(fit_epoch=driver.fit_epoch))
        loaded, first, limit = self._loaded, progress.start.yielded, quota(settings)
        if limit is None and first and not settings.num_workers:
            # A trainer stops asking at the dataset's length, and that pass was no look.
            limit = operator.length_hint(self) or None

        def report(*, has_ended: bool) -> int:
            """Returns the count at which to report again."""
            progress.has_ended, given = has_ended, progress.given
            self._epochs.report(begun, given, has_ended=has_ended)
            if (has_ended or given > begun.look) and self._loaded is loaded:
                self._loaded = None
            due = 2 * given + 1 if given > begun.look else min(2 * given, begun.look) + 1
            return first + due if limit is None else min(first + due, limit)

        keep_step = self._given_rank is None and limit is None and not driver.evaluates
        progress.has_begun = progress.is_open = True
        try:
            due = report(has_ended=False)
            with self._samples(progress, keep_step=keep_step) as samples:
                for yielded, sample in enumerate(samples, first + 1):
                    progress.yielded = yielded
                    self._progress = progress  # The state is of the pass that gave a sample last.
                    if yielded == due:
                        due = report(has_ended=due == limit)
                    yield sample
            if not progress.has_ended:
                report(has_ended=True)
        finally:
            progress.is_open = False

    @contextlib.contextmanager
    def _samples(
        self, progress: StreamProgress, *, keep_step: bool = False
    ) -> Iterator[Iterator[Sample]]:
        """Shuffles what `_read` gives, and skips the samples that came before the start."""
        start = progress.start
        if start.yielded == quota(progress.settings):
            yield iter(())
            return
        with contextlib.closing(self._read(progress, keep_step)) as fresh:
            samples: Iterator[Any] = fresh
            done = start.yielded - start.samples_before_part
            if progress.buffer is not None:
                # Placeholders for the finished parts' samples bring the buffer to its saved state.
                placeholders = repeat(None, start.samples_before_part)
                samples, done = progress.buffer.mix(chain(placeholders, samples)), start.yielded
            yield islice(samples, done, None)

    def _read(self, progress: StreamProgress, keep_step: bool) -> Generator[Sample, None, None]:
        """This worker's samples in the order of its files, up to its quota."""
        settings, start, sizes = progress.settings, progress.start, self._files.sizes
        count, limit = start.samples_before_part, quota(settings)
        if count == limit:
            return
        of_rank, equal = rank_share(sizes, settings, start.epoch), None
        if keep_step and settings.world_size > 1:
            equal = EqualShares(sizes, of_rank, settings, self._count_smallest)
        parts: Iterator[FilePart] = iter(own := worker_share(of_rank, settings))
        if limit is not None:
            # A short share is read twice. If it is still short, all the files are read in turn.
            parts = chain(own, own, cycle(whole_files(sizes)))
        # A worker that exits after one pass would cache bytes that nobody reads again.
        is_small = sum(part.size for part in own) <= self._files.core.budget.next_files
        keep = is_small or not pytorch.is_single_use_worker()
        run = stream_parts(self._files, islice(parts, start.part, None), keep=keep)
        with contextlib.closing(run):
            for number, (part, chunks) in enumerate(run, start.part):
                if not count and number == 2 * len(own) + len(self._files.paths):
                    raise ValueError(f"samples_per_rank is set, but there are no samples: {self}")
                if number == len(own):
                    check_quota(settings, of_rank, count)
                progress.begin_part(number, count)
                path = self._files.paths[part.file]
                with errors_with_path(path):
                    samples = self._parse(chunks, path)
                    if equal is not None:
                        samples = equal.checked(samples, part, path)
                    for sample in islice(samples, part.first, None, part.step):
                        count += 1
                        yield sample
                        if count == limit:
                            return

    def _count_smallest(self) -> int:
        """The samples of the smallest file that is not empty. Later workers need not count them."""
        if not (known := self._smallest_count.get()):
            _, file = min((size, file) for file, size in enumerate(self._files.sizes) if size)
            path = self._files.paths[file]
            with errors_with_path(path), FileChunks(self._files, file) as chunks:
                count = sum(1 for _ in self._parse(chunks, path))
            with self._smallest_count.locked() as known:
                known[:] = [count]
        return known[0]


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _before_fork() -> None:
    for reference in _streams.valuerefs():  # A copy, so other threads may add to it meanwhile.
        if (stream := reference()) is not None:
            stream._before_fork()


os.register_at_fork(before=_before_fork)
