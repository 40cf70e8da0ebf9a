"""Makes batches in torch's workers. Samples go to them, and batches come back, in shared memory.

Through torch's own queue, a batch of 64 samples of 110 kB takes 5.2 ms of the training process's
CPU time, and 10.7 ms in all. Through these slots it takes 1.9 ms, and 3.5 ms in all.
"""

import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Generator, Iterator
from itertools import accumulate, cycle, pairwise
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from tffs._interpreter.allocator import keep_freed_memory
from tffs._interpreter.forks import hold_forks
from tffs.datasets.loader.batches import BatchMaker, BatchResult
from tffs.datasets.sources.source import RawSample

# Batches that each worker has in hand. This is torch's default.
_PREFETCH = 2

_Key = tuple[int, list[int]]
"""A slot, and where each of the parts in it starts and ends."""


def make_in_workers(
    maker: BatchMaker, batches: Iterator[list[RawSample]], count: int, seed: int
) -> Generator[BatchResult, None, None]:
    try:
        with hold_forks():
            import torch.utils.data
    except ImportError:
        raise ImportError("num_workers needs torch. Install it, or pass num_workers=0") from None
    failures: list[Exception] = []

    def keys() -> Iterator[_Key]:
        try:
            yield from map(slots.put, cycle(range(len(files))), batches)
        except Exception as error:  # Raised last, or torch would drop the batches before it.
            failures.append(error)

    with contextlib.ExitStack() as stack:
        # torch sends a batch only when it has got one back, so a slot is free by its turn.
        files = [stack.enter_context(_memory_file()) for _ in range(_PREFETCH * count + 1)]
        slots = _Slots(maker, [file.fileno() for file in files])
        results = iter(
            torch.utils.data.DataLoader(
                slots,
                batch_size=None,
                sampler=keys(),
                num_workers=count,
                collate_fn=tuple,
                worker_init_fn=_start_worker,
                prefetch_factor=_PREFETCH,
                # Seeds the workers. Drawing from torch's own would make a resumed run differ.
                generator=torch.Generator().manual_seed(seed),
            )
        )
        # Otherwise the workers would live for as long as an error's traceback does.
        stack.callback(results._shutdown_workers)
        yield from map(slots.take, results)
    if failures:
        raise failures.pop()


class _Slots:
    """What a worker sees as its dataset. It never fetches, and needs no index.

    A slot is a mapped file. It holds a pickle of a batch and the bytes of its samples, and then a
    pickle of what the worker made of them.
    """

    def __init__(self, maker: BatchMaker, descriptors: list[int]) -> None:
        self._maker, self._descriptors = maker, descriptors
        self._maps = [memoryview(b"")] * len(descriptors)

    def put(self, slot: int, batch: list[RawSample]) -> _Key:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(list(map(_picklable, batch)), 5, buffer_callback=buffers.append)
        return self._write(slot, [head, *(buffer.raw() for buffer in buffers)])

    def __getitem__(self, key: _Key) -> _Key:
        head, *buffers = self._views(*key)
        result = self._maker.make(pickle.loads(head, buffers=buffers))
        # torch would pickle it in a thread whose errors are lost, and the loop would wait for ever:
        # for a batch that does not pickle, or a tensor that does not fit in /dev/shm.
        return self._write(key[0], [ForkingPickler.dumps(result, 5)])

    def take(self, key: _Key) -> BatchResult:
        result: BatchResult = pickle.loads(self._views(*key)[0])
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (self._maker, list(map(DupFd, self._descriptors)))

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


def _start_worker(worker: int) -> None:
    keep_freed_memory(30 << 20)


def _in_spawned_worker(maker: BatchMaker, descriptors: list[Any]) -> _Slots:
    return _Slots(maker, [each.detach() for each in descriptors])


def _memory_file() -> Any:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tffs-batch"), "wb")
    return tempfile.TemporaryFile()


def _picklable(raw: RawSample) -> RawSample:
    """Bytes that are yet to be parsed stay out of the pickle. Every parser copies what it keeps."""
    if isinstance(raw.data, bytes | memoryview):
        return RawSample(pickle.PickleBuffer(raw.data), *raw[1:])
    return raw
