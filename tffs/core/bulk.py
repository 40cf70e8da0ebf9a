"""Bulk reads: straight into the destination, past the memory tier but through the disk tier."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from tffs.core import planner
from tffs.core.cancellation import Scope
from tffs.core.planner import Piece
from tffs.core.snapshot import Progress
from tffs.core.sources import BlockSource
from tffs.core.streams import RangeStream

Request = TypeVar("Request")

# Reading the disk tier is work for the cores, and more threads only wait for the interpreter.
_DISK_READS_AT_ONCE = min(max(os.cpu_count() or 1, 2), 8)

# Threads that fill neighbouring memory slow each other: in a sweep, 16 MiB each cost a tenth more.
_DISK_READ_BYTES = 64 << 20

# One system call fills at most 1,024 views, and reads eight blocks.
_MOST_VIEWS = 100


def scatter(
    source: BlockSource,
    pieces: Sequence[Piece],
    held: Mapping[int, bytes],
    progress: Progress | None,
    request_size: int | None,
) -> None:
    """Fill each piece: from the `held` blocks where they reach, and otherwise in parallel."""
    report = progress or (lambda count: None)
    missing = list(_fill_from(held, source.block_size, pieces, report)) if held else pieces
    limit = request_size or planner.part_size(sum(len(view) for _, view in missing))
    if source.engine.disk is None:
        requests = list(planner.plan_pieces(missing, limit))
        run_requests(source, partial(_receive_pieces, source, report), requests)
        return
    by_block = _cut_into_blocks(missing, source.block_size)
    left: list[int] = []

    def runs(indices: Iterable[int], size: int) -> list[range]:
        return list(planner.plan_runs(sorted(indices), max(size // source.block_size, 1)))

    def from_disk(scope: Scope, run: range) -> None:
        source.check_guess(wait=False)
        blocks = _Blocks(by_block, source, scope)
        stop = source.read_from_disk(run, scope, blocks.deliver, blocks.destination)
        if progress is not None:
            progress(blocks.size(range(run.start, stop)))
        left.extend(range(stop, run.stop))

    def from_anywhere(scope: Scope, run: range) -> None:
        blocks = _Blocks(by_block, source, scope)
        source.fetch(run, scope, blocks.deliver, destination=blocks.destination)
        report(blocks.size(run))

    wanted = sorted(by_block)
    tail = max(len(wanted) - _DISK_READS_AT_ONCE * _DISK_READ_BYTES // source.block_size, 0)
    # The last are short, so that the cores finish together.
    on_disk = runs(wanted[:tail], _DISK_READ_BYTES) + runs(wanted[tail:], _DISK_READ_BYTES // 8)
    run_requests(source, from_disk, on_disk, at_once=_DISK_READS_AT_ONCE)
    run_requests(source, from_anywhere, runs(left, limit))


def run_requests(
    source: BlockSource,
    receive: Callable[[Scope, Request], None],
    requests: Sequence[Request],
    *,
    at_once: int = planner.PARTS_AT_ONCE,
) -> None:
    """Run all in parallel. If this raises, none of them touches its destination again."""
    scope = Scope()
    failures: list[Exception] = []
    try:
        if len(requests) == 1:
            receive(scope, requests[0])
            return
        remaining = iter(requests)  # Shared: taking the next item is atomic.

        def work(_: int) -> None:
            try:
                for request in remaining:
                    receive(scope, request)
            except Exception as error:
                if not scope.cancelled:
                    failures.append(error)
                    scope.cancel()

        for _ in source.engine.pool.map(work, range(min(len(requests), at_once))):
            if failures:
                raise failures[0]
    except BaseException:
        scope.cancel()
        raise
    finally:
        failures.clear()  # Their tracebacks lead back here, and would keep the destination alive.


def _receive_pieces(
    source: BlockSource, report: Progress, scope: Scope, pieces: list[Piece]
) -> None:
    def use(stream: RangeStream) -> None:
        for offset, view in pieces:
            stream.skip_to(offset)
            stream.fill(view)

    last_offset, last_view = pieces[-1]
    source.receive(pieces[0][0], last_offset + len(last_view), scope, use)
    report(sum(len(view) for _, view in pieces))


class _Blocks:
    """Where each block's bytes go."""

    def __init__(
        self, by_block: Mapping[int, list[Piece]], source: BlockSource, scope: Scope
    ) -> None:
        self._by_block = by_block
        self._source = source
        self._scope = scope

    def deliver(self, index: int, data: bytes) -> None:
        for start, view in self._by_block[index]:
            self._scope.write(view.__setitem__, slice(None), memoryview(data)[start:][: len(view)])

    def destination(self, index: int) -> list[memoryview]:
        """The memory of a block whose every byte is wanted in exactly one place."""
        views, filled = [], 0
        for start, view in self._by_block[index]:
            if start != filled:
                return []
            views.append(view)
            filled += len(view)
        is_whole = filled == self._source.block_size or filled == self._source.block_length(index)
        return views if is_whole and len(views) <= _MOST_VIEWS else []

    def size(self, run: range) -> int:
        return sum(len(view) for index in run for _, view in self._by_block[index])


def _cut_into_blocks(pieces: Sequence[Piece], block_size: int) -> dict[int, list[Piece]]:
    """Each block's share of the pieces, with offsets from the block's start."""
    by_block: dict[int, list[Piece]] = {}
    for offset, view in sorted(pieces, key=lambda piece: piece[0]):
        index, start = divmod(offset, block_size)
        while view:
            by_block.setdefault(index, []).append((start, view[: block_size - start]))
            index, start, view = index + 1, 0, view[block_size - start :]
    return by_block


def _fill_from(
    held: Mapping[int, bytes], block_size: int, pieces: Sequence[Piece], report: Progress
) -> Iterator[Piece]:
    """Copy in what the held blocks have, and yield the rest."""
    for offset, view in pieces:
        end, filled = offset + len(view), offset
        for index in range(offset // block_size, (end - 1) // block_size + 1):
            if index in held:
                base = index * block_size
                start, stop = max(base, offset), min(base + block_size, end)
                if filled < start:
                    yield filled, view[filled - offset : start - offset]
                part = memoryview(held[index])[start - base : stop - base]
                view[start - offset : stop - offset] = part
                filled = stop
                report(stop - start)
        if filled < end:
            yield filled, view[filled - offset :]
