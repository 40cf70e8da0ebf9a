"""Turns fetched samples into batches, in this process or in torch's workers."""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator
from itertools import accumulate, cycle, pairwise
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

from tffs._interpreter.forks import hold_forks
from tffs.datasets.sources import Stored
from tffs.errors import CorruptFileError

# Batches that each worker has in hand. This is torch's default.
_PREFETCH = 2

_Key = tuple[int, list[int]]
"""A slot, and where each of the parts in it starts and ends."""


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
    """Batches go to the workers and back through shared memory, which is quicker than a pipe."""
    try:
        with hold_forks():
            import torch.utils.data
    except ImportError:
        raise ImportError("num_workers needs torch. Install it, or pass num_workers=0") from None
    failures: list[Exception] = []

    def keys() -> Iterator[_Key]:
        try:
            yield from map(slots.put, cycle(range(len(files))), batches)
        except Exception as error:  # torch asks ahead, and would drop the batches before this one.
            failures.append(error)

    with contextlib.ExitStack() as stack:
        # torch sends a batch only when it has got one back, so a slot is free by its turn.
        files = [stack.enter_context(_memory_file()) for _ in range(_PREFETCH * count + 1)]
        slots = _Slots(recipe, [file.fileno() for file in files])
        results = iter(
            torch.utils.data.DataLoader(
                slots,
                batch_size=None,
                sampler=keys(),
                num_workers=count,
                collate_fn=tuple,
                worker_init_fn=_keep_freed_memory,
                prefetch_factor=_PREFETCH,
                # Seeds the workers. Drawing from torch's own would make a resumed run differ.
                generator=torch.Generator().manual_seed(seed),
            )
        )
        # Otherwise they would live for as long as an error's traceback does.
        stack.callback(results._shutdown_workers)
        yield from map(slots.take, results)
    if failures:
        raise failures.pop()


class _Slots:
    """What a worker sees as its dataset. It never fetches, and needs no index.

    A slot is a mapped file. It holds a pickle of a batch and the bytes of its samples, and then a
    pickle of what the worker made of them.
    """

    def __init__(self, recipe: Recipe, descriptors: list[int]) -> None:
        self._recipe, self._descriptors = recipe, descriptors
        self._maps = [memoryview(b"")] * len(descriptors)

    def put(self, slot: int, batch: list[Stored]) -> _Key:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(list(map(_picklable, batch)), 5, buffer_callback=buffers.append)
        return self._write(slot, [head, *(buffer.raw() for buffer in buffers)])

    def __getitem__(self, key: _Key) -> _Key:
        head, *buffers = self._views(*key)
        made = self._recipe.make(pickle.loads(head, buffers=buffers))
        # torch would pickle it in a thread whose errors are lost, and the loop would wait for ever:
        # for a batch that does not pickle, or a tensor that does not fit in /dev/shm.
        return self._write(key[0], [ForkingPickler.dumps(made, 5)])

    def take(self, key: _Key) -> Made:
        made: Made = pickle.loads(self._views(*key)[0])
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (self._recipe, list(map(DupFd, self._descriptors)))

    def _write(self, slot: int, parts: list[bytes | memoryview]) -> _Key:
        edges = [0, *accumulate(map(len, parts))]
        if edges[-1] > os.fstat(self._descriptors[slot]).st_size:
            os.ftruncate(self._descriptors[slot], 2 * edges[-1])  # Untouched pages cost nothing.
        for view, part in zip(self._views(slot, edges), parts, strict=True):
            view[:] = part
        return slot, edges

    def _views(self, slot: int, edges: list[int]) -> list[memoryview]:
        if edges[-1] > len(self._maps[slot]):
            self._maps[slot] = memoryview(mmap.mmap(self._descriptors[slot], 0))
        return [self._maps[slot][start:end] for start, end in pairwise(edges)]


def _keep_freed_memory(worker: int) -> None:
    """glibc returns each batch's memory to the kernel, until it has seen a large block freed.

    Touching that memory anew took a quarter of a worker's time, with samples of 110 kB.
    """
    bytes(30 << 20)  # Never touched. A block over 32 MiB would not count.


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
