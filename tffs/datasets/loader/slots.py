"""Shared memory that takes a batch's samples to a worker, and brings the batch back.

Through torch's own queue, a batch of 64 samples of 110 kB takes 5.2 ms of the training process's
CPU time, and 10.7 ms in all. Through these slots it takes 1.9 ms, and 3.5 ms in all.
"""

import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from tffs.datasets.sources.source import RawSample

Place = tuple[int, list[int]]
"""A slot, and where each of the parts in it starts and ends."""


class Slots:
    """A slot is a mapped file. It holds a pickle of the samples and their bytes, and then a pickle
    of what the worker made of them. Each of `parsers` goes as its number, since a worker has it.
    """

    def __init__(self, descriptors: list[int], parsers: Sequence[Callable[[Any], Any]]) -> None:
        self._descriptors, self._parsers = descriptors, parsers
        self._numbers: dict[Any, Any] = {parse: number for number, parse in enumerate(parsers)}
        self._maps = [memoryview(b"")] * len(descriptors)
        for descriptor in descriptors:
            weakref.finalize(self, os.close, descriptor).atexit = False

    def put_samples(self, slot: int, samples: list[RawSample]) -> Place:
        # Bytes that are yet to be parsed stay out of the pickle. Every parser copies what it keeps.
        rows = [
            (
                pickle.PickleBuffer(data) if isinstance(data, bytes | memoryview) else data,
                self._numbers.get(parse, parse),
                rest,
            )
            for data, parse, *rest in samples
        ]
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(rows, 5, buffer_callback=buffers.append)
        return self._write(slot, [head, *(buffer.raw() for buffer in buffers)])

    def take_samples(self, place: Place) -> list[RawSample]:
        head, *buffers = self._views(*place)
        return [
            RawSample(data, self._parsers[parse] if isinstance(parse, int) else parse, *rest)
            for data, parse, rest in pickle.loads(head, buffers=buffers)
        ]

    def put_result(self, slot: int, result: object) -> Place:
        """With this pickler, torch hands over a tensor's shared memory rather than its bytes."""
        return self._write(slot, [ForkingPickler.dumps(result, 5)])

    def take_result(self, place: Place) -> Any:
        return pickle.loads(self._views(*place)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (list(map(DupFd, self._descriptors)), self._parsers)

    def _write(self, slot: int, parts: list[bytes | memoryview]) -> Place:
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


def memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tffs-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _in_spawned_worker(descriptors: list[Any], parsers: Sequence[Callable[[Any], Any]]) -> Slots:
    return Slots([each.detach() for each in descriptors], parsers)
