"""Gathers the reads of many tensors, so that each file gets one bulk read."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy

from tffs.checkpoints.tensors.snapshots import ReopeningSnapshot
from tffs.core.read import LocalSnapshot, Piece, Snapshot
from tffs.core.runtime import HUGE_PAGE, Progress, TaskGroup, new_memory
from tffs.formats.arrays import Array
from tffs.formats.errors import errors_with_path

Item = TypeVar("Item")

# One file's bulk read can fill the pool, but overlapping several hides the slow end of each.
_FILES_AT_ONCE = 16

# Bounds memory: a zip member that is being inflated holds a few MiB.
_FOLLOW_UPS_AT_ONCE = 12

# A local file has no requests to merge. Its large tensors are read on several cores instead, and
# each is checked while others are still being read.
_OWN_TASK_BYTES = 1 << 20

# The checksums of remote tensors are taken in parallel from this size on.
_PARALLEL_CHECK_BYTES = 128 << 10

# A checksum is taken of each step while the processor's cache still holds it.
_CHECKSUM_STEP = 2 << 20


@dataclass(frozen=True, slots=True)
class Checksum:
    """A running checksum: `extend(data, running)` from `start` on. `check` raises if it is bad."""

    extend: Callable[[memoryview, int], int]
    check: Callable[[int], None]
    start: int = 0


def allocate(size: int) -> Array:
    """Aligned bytes that belong to one tensor, so that keeping it keeps no other."""
    if size < HUGE_PAGE:
        return numpy.empty(size, numpy.uint8)
    return numpy.frombuffer(new_memory(size), numpy.uint8)


def view_of(memory: Array) -> memoryview:
    data: Any = memory.data
    return memoryview(data)


def in_groups(
    items: Iterable[Item], size_of: Callable[[Item], int], limit: int
) -> Iterator[list[Item]]:
    """Runs of items that add up to at most `limit`. A larger item is alone in its run."""
    group: list[Item] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


class Region:
    """A run of bytes in a file, which offsets count from."""

    is_seekable = True
    checks_batches = False
    """Whether `request` must see all of a batch's pieces at once."""

    def __init__(self, file: Snapshot, start: int = 0, *, may_share: bool = False) -> None:
        self.may_share = may_share  # Whether several tensors can be views of the same bytes.
        self.file = file
        self.start = start
        self.checked_whole: tuple[int, Checksum | None] | None = None
        """If a read of the whole region can be verified: its size, and the checksum to verify.

        The checksum is None for a region that verifies its own reads.
        """

    def request(self, pieces: list[Piece], batch: "ReadBatch") -> None:
        """Arrange for `batch` to fill the pieces."""
        batch.file_pieces[self.file] += [(self.start + offset, view) for offset, view in pieces]


class ReadBatch:
    """Reads that are planned one by one, and then `run` together. One thread owns a batch."""

    def __init__(self, tasks: TaskGroup, progress: Progress | None = None) -> None:
        self.tasks = tasks
        self.progress = progress
        self.file_pieces: defaultdict[Snapshot, list[Piece]] = defaultdict(list)
        self.headers: defaultdict[Callable[[], object], list[Callable[[], object]]]
        self.headers = defaultdict(list)
        """Reads of headers, which come first, each with the planning that needs that header."""
        self.checks: list[Callable[[], object]] = []
        """Quick work for after the bulk reads, which may ask for more of them."""
        self.follow_ups: list[Callable[[], object]] = []
        """Slow work for after the bulk reads, which runs in parallel."""
        self.scratch = 0
        """Bytes that the bulk reads bring only so that others can be checked."""
        self._last_steps: list[Callable[[], object]] = []
        self._wanted: defaultdict[Region, list[Piece]] = defaultdict(list)

    def want(
        self,
        region: Region,
        offset: int,
        memory: Array,
        *,
        checksum: Checksum | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        """Fill `memory`, verify it, and call `then`."""
        view = view_of(memory)

        def settle(steps: Iterable[memoryview]) -> None:
            if checksum is None:
                list(steps)  # Taking a step is what reads it.
            else:
                running = checksum.start
                for step in steps:
                    running = checksum.extend(step, running)
                with errors_with_path(region.file.path):
                    checksum.check(running)
            if then is not None:
                then()

        is_local = region.is_seekable and isinstance(region.file, LocalSnapshot | ReopeningSnapshot)
        if is_local and len(memory) >= _OWN_TASK_BYTES and not region.checks_batches:
            step = len(view) if checksum is None else _CHECKSUM_STEP
            self.follow_ups.append(partial(settle, self._read_steps(region, offset, view, step)))
            return
        if view:
            self.want_pieces(region, [(offset, view)])
        is_slow = checksum is not None and len(view) >= _PARALLEL_CHECK_BYTES
        (self.follow_ups if is_slow else self._last_steps).append(partial(settle, [view]))

    def want_pieces(self, region: Region, pieces: list[Piece]) -> None:
        self._wanted[region] += pieces

    def run(self) -> None:
        while self.headers:
            headers, self.headers = self.headers, defaultdict(list)
            self.tasks.run_all(lambda _, work: work(), headers, at_once=_FILES_AT_ONCE)
            for plan in itertools.chain.from_iterable(headers.values()):
                plan()
        for region, pieces in self._wanted.items():
            region.request(pieces, self)
        while self.file_pieces:
            self.tasks.run_all(self._read_file, self.file_pieces, at_once=_FILES_AT_ONCE)
            self.file_pieces.clear()
            while self.checks:
                self.checks.pop()()
        self.tasks.run_all(lambda _, work: work(), self.follow_ups, at_once=_FOLLOW_UPS_AT_ONCE)
        while self._last_steps:
            self._last_steps.pop()()
        self.scratch = 0
        self._wanted.clear()
        self.follow_ups.clear()

    def _read_steps(
        self, region: Region, offset: int, view: memoryview, step: int
    ) -> Iterator[memoryview]:
        """Fill `view` a step at a time, in whichever thread iterates."""
        batch = ReadBatch(self.tasks, self.progress)
        for start in range(0, len(view), step):
            part = view[start : start + step]
            batch.want_pieces(region, [(offset + start, part)])
            batch.run()
            yield part

    def _read_file(self, tasks: TaskGroup, file: Snapshot) -> None:
        file.read_into(self.file_pieces[file], self.progress, bulk="model", tasks=tasks)
