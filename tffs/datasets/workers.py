"""Turns fetched samples into batches, in this process or in torch's workers."""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator
from itertools import accumulate, cycle, pairwise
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
    """Each batch goes to its worker through shared memory, which is far quicker than a pipe."""
    try:
        with hold_forks():
            import torch.utils.data
    except ImportError:
        raise ImportError("num_workers needs torch. Install it, or pass num_workers=0") from None
    with contextlib.ExitStack() as stack:
        # torch sends a batch only when it has got one back, so a slot is free by its turn.
        files = [stack.enter_context(_memory_file()) for _ in range(_PREFETCH * count + 1)]
        slots = _Slots(recipe, [file.fileno() for file in files])
        yield from torch.utils.data.DataLoader(
            slots,
            batch_size=None,
            sampler=map(slots.put, cycle(range(len(files))), batches),
            num_workers=count,
            collate_fn=_unchanged,
            prefetch_factor=_PREFETCH,
            # Seeds the workers. Drawing from torch's own would make a resumed run differ.
            generator=torch.Generator().manual_seed(seed),
        )


class _Slots:
    """What a worker sees as its dataset. It never fetches, and needs no index.

    A slot is a mapped file. It holds a pickle of a batch, and then the bytes of its samples.
    """

    def __init__(self, recipe: Recipe, descriptors: list[int]) -> None:
        self._recipe, self._descriptors = recipe, descriptors
        self._maps = [memoryview(b"")] * len(descriptors)

    def put(self, slot: int, batch: list[Stored]) -> tuple[int, list[int]]:
        """Returns the key by which a worker gets the batch."""
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(list(map(_picklable, batch)), 5, buffer_callback=buffers.append)
        parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
        edges = [0, *accumulate(map(len, parts))]
        if edges[-1] > len(self._maps[slot]):
            os.ftruncate(self._descriptors[slot], 2 * edges[-1])  # Untouched pages cost nothing.
        for view, part in zip(self._views(slot, edges), parts, strict=True):
            view[:] = part
        return slot, edges

    def __getitem__(self, key: tuple[int, list[int]]) -> Made:
        head, *buffers = self._views(*key)
        return self._recipe.make(pickle.loads(head, buffers=buffers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (self._recipe, list(map(DupFd, self._descriptors)))

    def _views(self, slot: int, edges: list[int]) -> list[memoryview]:
        if edges[-1] > len(self._maps[slot]):
            self._maps[slot] = memoryview(mmap.mmap(self._descriptors[slot], 0))
        return [self._maps[slot][start:end] for start, end in pairwise(edges)]


def _in_spawned_worker(recipe: Recipe, descriptors: list[Any]) -> _Slots:
    return _Slots(recipe, [each.detach() for each in descriptors])


def _memory_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tffs-batch"), "wb")
    return tempfile.TemporaryFile()


def _picklable(stored: Stored) -> Stored:
    """Bytes that are yet to be parsed stay out of the pickle. Every parser copies what it keeps."""
    if isinstance(stored.data, bytes | memoryview):
        return Stored(pickle.PickleBuffer(stored.data), *stored[1:])
    return stored


def _unchanged(made: Made) -> Made:
    return made
