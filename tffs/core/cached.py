"""Snapshots of remote files, read through the block cache."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tffs.cache.blocks import Arrival, FileKey, Slots
from tffs.core import bulk, planner
from tffs.core.buffers import NewBytes
from tffs.core.cancellation import Cancelled
from tffs.core.planner import Piece
from tffs.core.pool import Task
from tffs.core.snapshot import Progress, Snapshot
from tffs.core.sources import BlockSource
from tffs.core.stores import Location
from tffs.plugin import Stat

if TYPE_CHECKING:
    from tffs.core.engine import Engine

# A file object's own buffer, outside the budget. Large enough that lines are cheap to read.
_BUFFER_SIZE = 16 << 10


class CachedSnapshot(Snapshot):
    def __init__(self, engine: Engine, location: Location, file: FileKey, stat: Stat) -> None:
        self.path = location.path
        self.stat = stat
        self.file = file
        self.blocks = engine.blocks
        self._engine = engine
        self.source = BlockSource(engine, location, file, stat)
        self._counters = engine.counters
        self._trace = engine.trace
        self._block_size = block_size = engine.blocks.block_size
        self.keeps_blocks = engine.blocks.capacity >= block_size
        self.buffer_size = min(block_size, _BUFFER_SIZE) if self.keeps_blocks else block_size
        self._bulk_size = max(engine.blocks.capacity // 4, block_size) if self.keeps_blocks else 0
        self._background: list[tuple[Task[None], list[Arrival]]] = []
        self._process = 0

        self.just_confirmed = False
        """Whether the store, and not the stat cache, named this version."""

        self.first_blocks: dict[int, bytes] = {}
        """Blocks that came with the stat. They serve the first read even if the cache lost them."""

    def read(self, offset: int, length: int) -> bytes:
        self._record([(offset, length)])
        end = min(offset + length, self.file.size)
        if end <= offset:
            return b""
        if end - offset > self._bulk_size:
            result = NewBytes(end - offset)
            self._scatter([(offset, result.view)])
            return result.finish()
        if data := self._hit(offset, end - offset):
            self.first_blocks = {}
            self._counters.bytes_served += end - offset
            return data
        return self._read_through_cache([(offset, end)])[0]

    def read_into(self, offset: int, buffer: memoryview) -> int:
        self._record([(offset, len(buffer))])
        end = min(offset + len(buffer), self.file.size)
        if end <= offset:
            return 0
        if end - offset > self._bulk_size:
            self._scatter([(offset, buffer[: end - offset])])
        else:
            done = 0
            for part in self._parts(offset, end, self._request([(offset, end)])[0]):
                buffer[done : done + len(part)] = part
                done += len(part)
        return end - offset

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        self._record(ranges)
        size, block_size = self.file.size, self._block_size
        spans = [(min(offset, size), min(offset + length, size)) for offset, length in ranges]
        touched = {edge // block_size for start, end in spans for edge in (start, end - 1)}
        wanted = max(sum(end - start for start, end in spans), len(touched) * block_size)
        if min(wanted, size) <= self._bulk_size:
            return self._read_through_cache(spans)
        results = [NewBytes(end - start) for start, end in spans]
        self._scatter([(span[0], new.view) for span, new in zip(spans, results, strict=True)])
        return [result.finish() for result in results]

    def scatter(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        request_size: int | None = None,
    ) -> None:
        if any(offset < 0 or offset + len(view) > self.file.size for offset, view in pieces):
            raise ValueError(f"A piece lies outside the file: {self.path!r}")
        self._record(((offset, len(view)) for offset, view in pieces), bulk=True)
        self._scatter(pieces, progress, request_size)

    def _scatter(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        request_size: int | None = None,
    ) -> None:
        held, self.first_blocks = self.blocks.peek(self.file) | self.first_blocks, {}
        bulk.scatter(self.source, pieces, held, progress, request_size)
        served = sum(len(view) for _, view in pieces)
        self._counters.bytes_served += served

    def start_fetching(self, offset: int, length: int, request_size: int) -> None:
        """Begin to bring a range that will soon be read into the memory tier, without waiting."""
        end = min(offset + length, offset + self._bulk_size, self.file.size)
        if end > offset:
            _, claimed = self.blocks.claim(self.file, offset, end, reading=False)
            started = self._fetch(claimed, request_size, background=True)
            self._background = [*self._unfinished_background(), *started]
            self._process = os.getpid()

    def fetch(self, offset: int, end: int) -> None:
        """Bring a range into the memory tier, and wait for it."""
        slots, claimed = self.blocks.claim(self.file, offset, end, reading=False)
        self._fetch(claimed, None, background=False)
        for slot in slots:
            if isinstance(slot, Arrival):
                self._await(slot)

    def stop_fetching(self) -> None:
        unfinished, self._background = self._unfinished_background(), []
        for task, run in unfinished:
            if task.cancel():
                for arrival in run:
                    self.blocks.fail(arrival, None)

    def close(self) -> None:
        self.first_blocks = {}
        if self._background:
            self.stop_fetching()

    def _hit(self, offset: int, length: int) -> bytes | None:
        """The bytes, if they lie in one cached block or across the edge of two."""
        index, start = divmod(offset, self._block_size)
        over = start + length - self._block_size
        if over <= 0:
            return self.blocks.read(self.file, index, start, start + length)
        if length > self._block_size or not self.blocks.has(self.file, index):
            return None
        # The likelier miss goes first, as a block that is read twice counts as hot.
        tail = self.blocks.read(self.file, index + 1, 0, over)
        head = tail and self.blocks.read(self.file, index, start, start + length)
        return head + tail if head and tail else None

    def _record(self, ranges: Iterable[tuple[int, int]], *, bulk: bool = False) -> None:
        if self._trace is not None:
            self._trace.record(self.file, ranges, bulk=bulk)

    def _unfinished_background(self) -> list[tuple[Task[None], list[Arrival]]]:
        if self._process != os.getpid():
            return []  # They are the parent's.
        return [entry for entry in self._background if not entry[0].done]

    def _read_through_cache(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        return [
            b"".join(self._parts(offset, end, slots))
            for (offset, end), slots in zip(spans, self._request(spans), strict=True)
        ]

    def _request(self, spans: Sequence[tuple[int, int]]) -> list[Slots]:
        """Find each span's blocks, and start to fetch those that nobody has."""
        first_blocks, self.first_blocks = self.first_blocks, {}
        found: list[Slots] = [[] for _ in spans]
        claimed: dict[int, Arrival] = {}
        for slots, (offset, end) in zip(found, spans, strict=True):
            if end <= offset:
                continue
            slots[:], new = self.blocks.claim(self.file, offset, end, reading=True)
            for arrival in new:
                if arrival.index in first_blocks:
                    self.blocks.fill(arrival, first_blocks[arrival.index])
                elif claimed.setdefault(arrival.index, arrival) is not arrival:
                    self.blocks.fail(arrival, None)  # Evicted since an earlier span claimed it.
        if claimed:
            self._fetch(list(claimed.values()), None, background=False)
        return found

    def _parts(self, offset: int, end: int, slots: Slots) -> Iterator[bytes | memoryview]:
        start = offset - offset % self._block_size
        for slot in slots:
            block = slot if isinstance(slot, bytes) else self._await(slot)
            if offset <= start and start + len(block) <= end:
                yield block
            else:
                yield memoryview(block)[max(offset - start, 0) : end - start]
            start += self._block_size
        self._counters.bytes_served += end - offset

    def _await(self, arrival: Arrival) -> bytes:
        """The block, fetched again if its fetch was cancelled or its fetcher interrupted."""
        while True:
            arrival.wait()
            if arrival.data is not None:
                return arrival.data
            if arrival.error is not None:
                # Each waiter raises its own copy, since a traceback belongs to one thread.
                raise copy.copy(arrival.error) from arrival.error.__cause__
            self.blocks.fail(arrival, None)
            start = arrival.index * self._block_size
            [slot], claimed = self.blocks.claim(self.file, start, start + 1, reading=False)
            if isinstance(slot, bytes):
                return slot
            self._fetch(claimed, None, background=False)
            arrival = slot

    def _fetch(
        self, claimed: list[Arrival], request_size: int | None, *, background: bool
    ) -> list[tuple[Task[None], list[Arrival]]]:
        request_size = request_size or planner.part_size(len(claimed) * self._block_size)
        by_index = {arrival.index: arrival for arrival in claimed}
        fetches = []
        for indices in planner.plan_runs(
            sorted(by_index), max(request_size // self._block_size, 1)
        ):
            run = [by_index[index] for index in indices]
            task = Task(partial(self._receive, indices, run))
            for arrival in run:
                arrival.fetcher = task
            fetches.append((task, run))
        for task, run in fetches if background else fetches[1:]:
            # glibc gives each thread an arena, which grows to the most that it ever held. If the
            # pool's threads allocated the blocks, a long scan would take nearly twice the budget.
            for arrival in tuple(run):
                arrival.set_aside(self.source.new_block(arrival.index))
            self._engine.pool.start(task)
        if fetches and not background:
            fetches[0][0].run()
        return fetches

    def _receive(self, indices: range, run: list[Arrival]) -> None:
        waiting = deque(run)
        run.clear()  # A delivered block is the cache's alone to keep or drop.
        failure = None
        try:
            self.source.fetch(
                indices,
                self._engine.background,
                lambda index, data: self.blocks.fill(waiting.popleft(), data),
                room=lambda index: waiting[index - waiting[0].index].take_room(),
            )
        except Cancelled:
            pass
        except Exception as error:
            failure = error
        finally:
            for arrival in waiting:
                self.blocks.fail(arrival, failure)
