"""Reads that are one call: a range, many ranges, many files."""

import itertools
import operator
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from tffs.core.buffers import byte_view
from tffs.core.engine import Engine, NotRegularFile
from tffs.core.opening import open_pipe
from tffs.core.pool import MAX_THREADS, Task
from tffs.core.snapshot import Snapshot
from tffs.core.stores import Location, PathLike

# Files that `read_many` has fetched ahead of its caller take at most this much together.
_AHEAD_BYTES = 128 << 20

# Twice the threads, so that one slow request does not leave the others idle.
_AHEAD_FILES = 2 * MAX_THREADS

# Files up to this size are read ahead without asking, which stays within _AHEAD_BYTES.
_SMALL_FILE = _AHEAD_BYTES // _AHEAD_FILES


def read_bytes(engine: Engine, location: Location, offset: int, length: int | None) -> bytes:
    offset = _not_negative(offset, "offset", location)
    limit = sys.maxsize if length is None else _not_negative(length, "length", location)
    try:
        return engine.read_one_version(
            location, lambda snapshot: snapshot.read(offset, limit), wanted=(offset, limit)
        )
    except NotRegularFile as error:
        with open_pipe(error) as pipe:
            return pipe.read(None if length is None else offset + limit)[offset:]


def read_into(engine: Engine, location: Location, buffer: Any, offset: int) -> int:
    view = byte_view(buffer, writable=True)
    offset = _not_negative(offset, "offset", location)
    return engine.read_one_version(
        location, lambda snapshot: snapshot.read_into(offset, view), wanted=(offset, len(view))
    )


def read_ranges(
    engine: Engine, location: Location, ranges: Iterable[tuple[int, int]]
) -> list[bytes]:
    checked = [
        (_not_negative(offset, "offset", location), _not_negative(length, "length", location))
        for offset, length in ranges
    ]
    return engine.read_one_version(
        location,
        lambda snapshot: snapshot.read_ranges(checked),
        wanted=checked[0] if checked else (0, 0),
    )


def read_many(engine: Engine, paths: Iterable[PathLike]) -> Generator[bytes, None, None]:
    """Files are opened ahead, which reads the small ones. Large ones follow as room allows."""
    remaining = iter(paths)
    queue: deque[_Upcoming] = deque()
    process = os.getpid()
    try:
        while True:
            for path in itertools.islice(remaining, _AHEAD_FILES - len(queue)):
                queue.append(_Upcoming(engine, path))
            if not queue:
                return
            if process != os.getpid():  # The tasks under way belong to the parent's threads.
                queue, process = deque(_Upcoming(engine, file.path) for file in queue), os.getpid()
            if queue[0].unread_size(wait=True):
                room = _AHEAD_BYTES
                for file in queue:
                    room -= file.unread_size(wait=False)
                    if room < 0:
                        break
                    file.start_reading()
            yield queue.popleft().result()
    finally:
        for file in queue:
            file.task.cancel()


class _Upcoming:
    __slots__ = ("_engine", "_large", "_reading", "path", "task")

    def __init__(self, engine: Engine, path: PathLike) -> None:
        self.path = path
        self._engine = engine
        self._large = 0
        self._reading = False
        self.task: Task[Any] = engine.pool.submit(self._read_if_small)

    def unread_size(self, *, wait: bool) -> int:
        """The file's size if it has turned out to be large, or else 0."""
        if wait:
            self.task.result()
        return self._large

    def start_reading(self) -> None:
        if self._large and not self._reading:
            self._reading = True
            self.task = self._engine.pool.submit(self._read)

    def result(self) -> bytes:
        data: bytes | None = self.task.result()
        return self._read() if data is None else data

    def _read_if_small(self) -> bytes | None:
        def read(snapshot: Snapshot) -> bytes | None:
            if snapshot.stat.size > _SMALL_FILE:
                self._large = snapshot.stat.size
                return None
            return snapshot.read(0, _SMALL_FILE)

        try:
            location = self._engine.locate(self.path)
            return self._engine.read_one_version(location, read, wanted=(0, None))
        except NotRegularFile as error:
            with open_pipe(error) as pipe:
                return pipe.read()

    def _read(self) -> bytes:
        return read_bytes(self._engine, self._engine.locate(self.path), 0, None)


def _not_negative(value: int, name: str, location: Location) -> int:
    number = operator.index(value)
    if number < 0:
        raise ValueError(f"The {name} must not be negative, but is {number}: {location.path!r}")
    return number
