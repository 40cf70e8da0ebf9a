"""Fetches one rank's samples in the order of an epoch's plan, a window ahead of their use."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy

from tffs.core.runtime import LookAhead, Served, Task, new_memory
from tffs.datasets.order.plan import EpochPlan
from tffs.datasets.order.windows import SLICES, WINDOW, SampleWindow
from tffs.datasets.sources.source import Draw, RawSample, Run, SampleSource

# The limit for small runs. It keeps every connection busy, and the first batch prompt.
_MOST_RUNS_AHEAD = 512

# However small the memory tier is, windows need room for a slice and a half.
_LEAST_MEMORY = WINDOW // SLICES * 3 // 2


@contextlib.contextmanager
def fetch_epoch(
    draws: Sequence[Draw], plan: EpochPlan, rank: int, tally: Callable[[Served], Served] = Served
) -> Iterator[Iterator[RawSample]]:
    """The rank's remaining samples. Leaving the block stops the fetching.

    `tally` is given a FileSystem's count of bytes, and returns the one to count this epoch's in.
    """
    sizes = [_stored_size(source) for source, _ in draws]
    share = sum(sizes) // plan.world_size
    with contextlib.ExitStack() as stack:
        streams = []
        for draw, (source, _) in enumerate(draws):
            windows, ahead = plan.windows(draw, rank), plan.window_size(draw)
            if not source.is_foreign and (shared := source.core.shared):
                stack.enter_context(shared.reading_dataset(sizes[draw]))
            # A share that fits in the memory tier is fetched in the same pieces in every epoch.
            if not source.is_foreign and share > (tier := source.core.budget.blocks):
                memory = ahead * min(max(tier * 5 // 8, _LEAST_MEMORY), 2 * WINDOW) // WINDOW
                # As much again goes to batches, workers and the allocator's overhead.
                stack.enter_context(source.core.blocks.lending(2 * memory))
                if not source.is_sequential.any():
                    windows = _in_slices(source, windows, ahead, memory * 2 // 3)
                ahead = max(memory // 3, memory - ahead, 1)
            streams.append(_prefetch(source, plan.number(draw), windows, ahead, tally))
            stack.callback(streams[-1].close)
        yield streams[0] if len(streams) == 1 else (next(streams[n]) for n in plan.turns(rank))


def _stored_size(source: SampleSource) -> int:
    edges = source.bounds[numpy.diff(source.bounds, prepend=-1) > 0]
    return 0 if source.is_foreign else int(source.bytes_between(edges[:-1], edges[1:]).sum())


def _in_slices(
    source: SampleSource, windows: Iterator[SampleWindow], window_size: int, most: int
) -> Iterator[SampleWindow]:
    """The same samples, in windows of about `most` bytes or fewer. That takes more requests."""
    for run, numbers, pass_number in windows:
        size, count = min(source.bytes_between(numbers, numbers + 1).sum(), window_size), 1
        while size > count * most and count < SLICES:
            count *= 2
        for some in numpy.array_split(numpy.stack([run, numbers]), min(count, len(run)), axis=1):
            yield SampleWindow(some[0], some[1], pass_number)


def _prefetch(
    source: SampleSource,
    draw: int,
    windows: Iterator[SampleWindow],
    ahead: int,
    tally: Callable[[Served], Served],
) -> Generator[RawSample, None, None]:
    """The windows' samples. About `ahead` bytes are fetched beyond the runs that are in use."""
    if source.is_foreign:  # A task for each sample would only cost time.
        for window in windows:
            numbers = window.number.tolist()
            for number, sample in zip(numbers, source.read(numbers), strict=True):
                yield RawSample._make((*sample[:-1], (draw, window.pass_number, number)))
        return
    # For each window that has been planned, which of its runs has each sample, and where.
    places: deque[tuple[SampleWindow, list[list[int]]]] = deque()
    last_fetches: dict[int, Task[Any]] = {}  # Of each sequential segment that is being fetched.
    slabs = _Slabs(ahead // 16)

    def runs() -> Iterator[Run]:
        for window in windows:
            found, where = _by_run(source, window)
            places.append((window, where))
            yield from found

    def fetch_after(before: Task[Any] | None, run: Run, memory: memoryview) -> list[RawSample]:
        if before is not None:
            with contextlib.suppress(Exception):  # The error is raised where that run is used.
                before.result()
        return source.fetch(run, memory, tasks)

    def submit(run: Run) -> Task[list[RawSample]]:
        for segment in [segment for segment, task in last_fetches.items() if task.done]:
            del last_fetches[segment]
        memory = slabs.allocate(source.memory_needed(run))
        task = tasks.pool.submit(partial(fetch_after, last_fetches.get(run.segment), run, memory))
        if source.is_sequential[run.segment]:  # A run out of order would read it from its start.
            last_fetches[run.segment] = task
        return task

    def cost(run: Run) -> int:
        return max(run.size, ahead // _MOST_RUNS_AHEAD, 1)

    try:
        with (
            source.core.tasks.child() as tasks,
            LookAhead(tasks, submit, runs(), ahead, cost=cost) as fetched,
        ):
            tasks.served = tally(tasks.served)
            fetched.fill()
            while places:
                held: list[list[Any]] = []
                window, where = places.popleft()
                for number, run, place in zip(window.number.tolist(), *where, strict=True):
                    if run == len(held):
                        held.append(next(fetched))
                        fetched.fill()
                    sample, held[run][place] = held[run][place], None
                    yield RawSample._make((*sample[:-1], (draw, window.pass_number, number)))
    finally:
        source.release()


def _by_run(source: SampleSource, window: SampleWindow) -> tuple[list[Run], list[list[int]]]:
    """The window's runs in the order of their first use, and each sample's run and place in it."""
    _, first_use, run = numpy.unique(window.run, return_index=True, return_inverse=True)
    run = numpy.argsort(numpy.argsort(first_use))[run]
    order = numpy.lexsort((window.number, run))
    starts = run[order].searchsorted(numpy.arange(len(first_use)))
    place = numpy.argsort(order) - starts[run]
    return source.split_runs(window.number[order], starts), [run.tolist(), place.tolist()]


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
