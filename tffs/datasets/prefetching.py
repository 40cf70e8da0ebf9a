"""Fetches a rank's samples of one source, a window ahead of their use."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy

from tffs.core.runtime import LookAhead, Task, new_memory
from tffs.datasets.ordering import Window
from tffs.datasets.sources import Fetch, Integers, Source, Stored

# However small they are. This keeps every connection busy, and the first batch prompt.
_MOST_RUNS_AHEAD = 512


class _Run(NamedTuple):
    """One run's samples in one window."""

    segment: int
    numbers: Integers
    size: int


class _Slabs:
    """Runs that are fetched together are freed together, so they can share huge pages."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free = memoryview(bytearray())

    def allocate(self, size: int) -> memoryview:
        if size > len(self._free):
            self._free = new_memory(max(size, self._size))
        memory, self._free = self._free[:size], self._free[size:]
        return memory


def stream(source: Source, windows: Iterator[Window], ahead: int) -> Generator[Stored, None, None]:
    """The windows' samples. About `ahead` bytes are fetched beyond the runs that are in use."""
    # For each window that has been planned, which of its runs has each sample, and where.
    places: deque[list[list[int]]] = deque()
    unfinished: dict[int, Task[Any]] = {}
    slabs = _Slabs(ahead // 16)

    def runs() -> Iterator[_Run]:
        for window in windows:
            found, where = _by_run(source, window)
            places.append(where)
            yield from found

    def fetch_after(before: Task[Any] | None, fetch: Fetch) -> list[Stored]:
        if before is not None:
            with contextlib.suppress(Exception):  # Its own reader gets the error.
                before.result()
        return fetch(tasks)

    def submit(run: _Run) -> Task[list[Stored]]:
        for segment in [segment for segment, task in unfinished.items() if task.done]:
            del unfinished[segment]
        fetch = source.prepare(run.segment, run.numbers, slabs.allocate)
        task = tasks.pool.submit(partial(fetch_after, unfinished.get(run.segment), fetch))
        if source.is_sequential[run.segment]:  # Out of order, it would be read from its start.
            unfinished[run.segment] = task
        return task

    def cost(run: _Run) -> int:
        return max(run.size, ahead // _MOST_RUNS_AHEAD, 1)

    try:
        with (
            source.files.core.tasks.child() as tasks,
            LookAhead(tasks, submit, runs(), ahead, cost=cost) as fetched,
        ):
            fetched.fill()
            while places:
                held: list[list[Any]] = []
                for run, place in zip(*places.popleft(), strict=True):
                    if run == len(held):
                        held.append(next(fetched))
                        fetched.fill()
                    sample, held[run][place] = held[run][place], None
                    yield sample
    finally:
        source.release()


def _by_run(source: Source, window: Window) -> tuple[list[_Run], list[list[int]]]:
    """The runs, in the order in which they are first needed. And each sample's run and place."""
    _, first_use, run = numpy.unique(window.run, return_index=True, return_inverse=True)
    run = numpy.argsort(numpy.argsort(first_use))[run]
    order = numpy.lexsort((window.number, run))
    numbers = window.number[order]
    starts = run[order].searchsorted(numpy.arange(len(first_use)))
    place = numpy.argsort(order) - starts[run]
    sizes = numpy.add.reduceat(source.sizes(numbers, numbers + 1), starts)
    edges = pairwise([*starts.tolist(), len(numbers)])
    segments = source.segment_of(numbers[starts])
    runs = [
        _Run(segment, numbers[a:b], size)
        for segment, (a, b), size in zip(segments.tolist(), edges, sizes.tolist(), strict=True)
    ]
    return runs, [run.tolist(), place.tolist()]
