"""Turns fetched samples into batches, in this process or in torch's workers."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator
from itertools import cycle
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

from tffs._forks import hold_forks
from tffs.datasets.sources import Stored
from tffs.errors import CorruptFileError

# Batches that each worker has in hand. This is torch's default.
_PREFETCH = 2


class Made(NamedTuple):
    """Damage travels as a value, since torch would strip an error of its file name."""

    batch: Any
    samples: int
    damage: list[CorruptFileError]


class Recipe(NamedTuple):
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None

    def make(self, stored: list[Stored]) -> Made:
        samples, damage = [], []
        for each in stored:
            try:
                samples.append(self._transformed(each))
            except CorruptFileError as error:
                damage.append(error.with_traceback(None))
        batch = self.collate_fn(samples) if self.collate_fn and samples else samples
        return Made(batch, len(samples), damage)

    def _transformed(self, stored: Stored) -> Any:
        sample = stored.decode()
        try:
            return sample if self.transform is None else self.transform(sample)
        except CorruptFileError as error:
            raise stored.blame(str(error)) from None
        except Exception as error:
            blamed = stored.blame("The transform failed on a sample")
            error.add_note(f"{blamed.strerror}: {blamed.filename!r}")
            raise


def in_workers(
    recipe: Recipe, batches: Iterator[list[Stored]], count: int, seed: int
) -> Generator[Made, None, None]:
    """Each batch goes to its worker in a file in memory, which is far quicker than a pipe."""
    try:
        with hold_forks():
            import torch.utils.data
    except ImportError:
        raise ImportError("num_workers needs torch. Install it, or pass num_workers=0") from None

    def hand_over() -> Iterator[int]:
        for slot, batch in zip(cycle(range(len(files))), batches, strict=False):
            files[slot].seek(0)
            pickle.dump(list(map(_picklable, batch)), files[slot], protocol=5)
            files[slot].flush()
            yield slot

    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(_memory_file()) for _ in range(_PREFETCH * count + 1)]
        yield from torch.utils.data.DataLoader(
            _Slots(recipe, [file.fileno() for file in files]),
            batch_size=None,
            sampler=hand_over(),
            num_workers=count,
            collate_fn=_unchanged,
            prefetch_factor=_PREFETCH,
            # Seeds the workers. Drawing from torch's own would make a resumed run differ.
            generator=torch.Generator().manual_seed(seed),
        )


class _Slots:
    """What a worker sees as its dataset. It never fetches, and needs no index."""

    def __init__(self, recipe: Recipe, descriptors: list[int]) -> None:
        self._recipe, self._descriptors = recipe, descriptors

    def __getitem__(self, slot: int) -> Made:
        with open(self._descriptors[slot], "rb", closefd=False) as file:
            file.seek(0)
            return self._recipe.make(pickle.load(file))

    def __getstate__(self) -> tuple[Recipe, list[Any]]:
        return self._recipe, list(map(DupFd, self._descriptors))

    def __setstate__(self, state: tuple[Recipe, list[Any]]) -> None:
        self._recipe, self._descriptors = state[0], [each.detach() for each in state[1]]


def _memory_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tffs-batch"), "wb")
    return tempfile.TemporaryFile()


def _picklable(stored: Stored) -> Stored:
    """The view is written with no copy, and comes back as `bytes`."""
    if isinstance(stored.data, memoryview):
        return Stored(pickle.PickleBuffer(stored.data.toreadonly()), *stored[1:])
    return stored


def _unchanged(made: Made) -> Made:
    return made
