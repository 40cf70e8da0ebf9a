"""Reads the segments that can be read only from their start, and keeps its place in each."""

import operator
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from tffs._interpreter.forks import repair_after_fork
from tffs._interpreter.generators import closed_at_exit
from tffs.core.runtime import Task, TaskGroup
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import FileChunks, read_range
from tffs.datasets.formats import arrow, parquet
from tffs.datasets.formats.sample_index import Spans
from tffs.datasets.index.scan import parse_whole
from tffs.datasets.order.windows import LANES
from tffs.formats.chunks import ChunkReader
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name

Samples = Generator[Any, None, None]

# Each lane has a segment open, and the window ahead may have begun its next ones.
_MOST_OPEN = 3 * LANES

_MOST_FOOTERS = 64


class Cursors:
    """A cursor is a generator of a segment's samples: `inflated`, `parsed`, `rows` or `batches`.

    Threads may share this, since each takes a cursor out while it reads. A copy starts empty.
    """

    def __init__(self, files: PinnedFiles) -> None:
        self._files = files
        self._after_fork()
        repair_after_fork(self)

    def read(
        self,
        tasks: TaskGroup,
        key: tuple[int, ...],
        places: list[int],
        count: int,
        start: Callable[[int, TaskGroup], Samples],
    ) -> list[Any]:
        """The samples at these ascending places, of `count`. `start(place, tasks)` opens a cursor.

        `key` names the cursor, and starts with its owner. A Damaged error takes the place of each
        sample that cannot be read.
        """
        position, samples = self._open.pop(key, (count, None))
        if samples is None or position > places[0]:
            lasting = self._files.core.tasks.child()  # The cursor may outlive `tasks`.
            lasting.served = tasks.served
            position, samples = places[0], start(places[0], lasting)
        found: list[Any] = []
        try:
            for place in places:
                for _ in range(position, place + 1):
                    tasks.check()
                    sample = next(samples)
                found.append(sample)
                position = place + 1
        except Damaged as damage:
            return found + [Damaged(str(damage))] * (len(places) - len(found))
        if position < count:
            self._open[key] = position, samples
            _trim(self._open, _MOST_OPEN)
        return found

    @closed_at_exit
    def inflated(self, file: int, spans: Spans, first: int, tasks: TaskGroup) -> Samples:
        with FileChunks(self._files, file, self._files.open(file, tasks), keep=True) as chunks:
            reader = ChunkReader(parse_maybe_compressed(chunks, iter, may_be_zlib=True))
            for offset, size in map(operator.methodcaller("item"), spans[first:]):
                reader.skip(offset - reader.offset)
                yield reader.read(size)

    @closed_at_exit
    def parsed(
        self, file: int, kind: str, wide: str | None, first: int, tasks: TaskGroup
    ) -> Samples:
        name = base_name(self._files.paths[file])
        with FileChunks(self._files, file, self._files.open(file, tasks), keep=True) as chunks:
            yield from islice(parse_whole(kind, chunks, name, wide), first, None)

    @closed_at_exit
    def rows(
        self, file: int, group: int, columns: Sequence[str] | None, first: int, tasks: TaskGroup
    ) -> Samples:
        with self._files.open(file, tasks) as snapshot:
            fetch, size = partial(read_range, snapshot, bulk="samples"), self._files.sizes[file]
            footer = self._footer(file, partial(parquet.read_footer, fetch, size))
            ranges = parquet.small_columns(footer, group, columns)
            fetched = list(self._files.core.tasks.map(lambda each: fetch(*each), ranges))

            def read(offset: int, length: int) -> memoryview:
                for (start, _), data in zip(ranges, fetched, strict=True):
                    if start <= offset and offset + length <= start + len(data):
                        return data[offset - start :][:length]
                return fetch(offset, length)

            yield from parquet.read_rows(read, size, footer, group, columns, first)

    @closed_at_exit
    def batches(
        self,
        file: int,
        layout: Any,
        segment: int,
        columns: Sequence[str] | None,
        first: int,
        tasks: TaskGroup,
    ) -> Samples:
        """Arrow's rows. `layout` has the file's segments."""
        with self._files.open(file, tasks) as snapshot:
            fetch, size = partial(read_range, snapshot, bulk="samples"), self._files.sizes[file]
            schema = self._footer(file, lambda: bytes(fetch(0, arrow.Segment(*layout[0]).start)))
            own = arrow.Segment(*layout[segment])
            yield from arrow.read_rows(fetch, size, schema, own, columns, first)

    def close(self, owner: int) -> None:
        for key in list(self._open):
            if key[0] == owner:
                self._open.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, (self._files,)

    def _footer(self, file: int, read: Callable[[], Any]) -> Any:
        """A Parquet footer or Arrow schema, read once even if many segments start together."""
        task = self._footers.setdefault(file, Task(read))
        _trim(self._footers, _MOST_FOOTERS)
        try:
            return task.result()
        except BaseException:
            self._footers.pop(file, None)
            raise

    def _after_fork(self) -> None:
        self._open: dict[tuple[int, ...], tuple[int, Samples | None]] = {}
        self._footers: dict[int, Task[Any]] = {}


def _trim(table: dict[Any, Any], most: int) -> None:
    """Drops the oldest entries."""
    for key in list(table)[:-most]:
        table.pop(key, None)
