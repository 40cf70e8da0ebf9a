"""Reads many files, in order and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

from tffs.core.engine import Engine, NotRegularFile
from tffs.core.opening import open_pipe
from tffs.core.pipeline import Pipeline
from tffs.core.pool import MAX_THREADS, Task
from tffs.core.reads import read_bytes
from tffs.core.snapshot import Snapshot
from tffs.core.stores import PathLike
from tffs.errors import FileChangedError

# Files that `read_many` has fetched ahead of its caller take at most this much together.
_AHEAD_BYTES = 128 << 20

# Twice the threads, so that one slow request does not leave the others idle.
_AHEAD_FILES = 2 * MAX_THREADS

# Files up to this size are read ahead without asking, which stays within _AHEAD_BYTES.
_SMALL_FILE = _AHEAD_BYTES // _AHEAD_FILES


def read_many(engine: Engine, paths: Iterable[PathLike]) -> Generator[bytes, None, None]:
    """Files are opened ahead, which reads the small ones. Large ones follow as room allows."""
    remaining = iter(paths)
    queue: deque[_Upcoming] = deque()
    pipeline = Pipeline(engine, _SMALL_FILE)

    def take(more: Iterable[PathLike]) -> None:
        for path in more:
            queue.append(_Upcoming(engine, path))
            pipeline.add(queue[-1])

    try:
        while True:
            if pipeline.is_inherited:  # The work under way belongs to the parent.
                pipeline.close()
                inherited, queue, pipeline = queue, deque(), Pipeline(engine, _SMALL_FILE)
                take(file.path for file in inherited)
            take(itertools.islice(remaining, _AHEAD_FILES - len(queue)))
            if not queue:
                return
            pipeline.wait_for(queue[0].task)
            if queue[0].large_size:
                _start_large_reads(queue)
            yield queue.popleft().result()
    finally:
        pipeline.close()
        for file in queue:
            file.task.cancel()


def _start_large_reads(queue: Iterable["_Upcoming"]) -> None:
    room = _AHEAD_BYTES
    for file in queue:
        if size := file.large_size:
            room -= size
            if room < 0:
                return
            file.start_reading()


class _Upcoming:
    __slots__ = ("_engine", "_reading", "fetched", "large_size", "path", "task")

    def __init__(self, engine: Engine, path: PathLike) -> None:
        self.path = path
        self._engine = engine
        self._reading = False
        self.task: Task[Any] = Task(self._read_if_small)
        self.fetched: Snapshot | None = None
        self.large_size = 0  # Set once the file has turned out not to be small.

    def start_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self.task = self._engine.pool.submit(self._read)

    def result(self) -> bytes:
        data: bytes | None = self.task.result()
        return self._read() if data is None else data

    def _read_if_small(self) -> bytes | None:
        def read(snapshot: Snapshot) -> bytes | None:
            if snapshot.stat.size > _SMALL_FILE:
                self.large_size = snapshot.stat.size
                return None
            return snapshot.read(0, _SMALL_FILE)

        fetched, self.fetched = self.fetched, None
        if fetched is not None:
            try:
                return read(fetched)
            except FileChangedError:  # It waited for a block that another thread was fetching.
                pass
        try:
            location = self._engine.locate(self.path)
            return self._engine.read_one_version(location, read, wanted=(0, None))
        except NotRegularFile as error:
            with open_pipe(error) as pipe:
                return pipe.read()

    def _read(self) -> bytes:
        return read_bytes(self._engine, self._engine.locate(self.path), 0, None)
