"""Reads many files, in order and in bounded memory."""

from collections.abc import Generator, Iterable
from functools import partial

from tffs.core.read.local import NotRegularFile
from tffs.core.read.pinning import Snapshots
from tffs.core.read.pipeline import Fetched, Pipeline
from tffs.core.read.ranges import read_bytes
from tffs.core.read.snapshot import Snapshot
from tffs.core.runtime import Budget, LookAhead, Task, TaskGroup
from tffs.core.store import Locate, PathLike

# A finished file counts as at least this much, which bounds how many wait behind a late one.
_LEAST_COST = 32 << 10


class _LargeFile:
    def __init__(self, size: int, read: Task[bytes]) -> None:
        self.size = size
        self.read = read
        self.is_started = False


def read_many(
    snapshots: Snapshots,
    tasks: TaskGroup,
    budget: Budget,
    locate: Locate,
    paths: Iterable[PathLike],
) -> Generator[bytes, None, None]:
    """Each file's first request brings a small one whole. Large ones follow as room allows."""
    window = partial(budget.widened, budget.read_many)
    # Room for twice as many files as connections, so that each has its next request ready.
    small = min(budget.first_request, window() // (2 * budget.connections))

    def read_if_small(path: PathLike, fetched: Fetched = None) -> bytes | _LargeFile:
        if isinstance(fetched, bytes):
            return fetched

        def use(file: Snapshot) -> bytes | _LargeFile:
            if file.stat.size <= small:
                return file.read(0, small)
            return _LargeFile(file.stat.size, Task(partial(read_bytes, snapshots, locate(path))))

        if fetched is not None:  # This is the polling thread, which must make no request.
            return use(fetched)
        try:
            return snapshots.read(locate(path), use, [(0, small)], may_stream=True)
        except NotRegularFile as error:
            with error.as_stream() as pipe:
                return pipe.read()

    def start_large_reads(files: Iterable[bytes | _LargeFile]) -> None:
        room = window()
        for file in (file for file in files if isinstance(file, _LargeFile)):
            room -= file.size
            if room >= 0 and not file.is_started:
                file.is_started = True
                tasks.pool.start(file.read)

    length = -(-small // budget.block_size) * budget.block_size
    with (
        Pipeline(read_if_small, snapshots, snapshots.adopt, tasks.pool, locate, length) as pipeline,
        LookAhead(
            tasks,
            pipeline.submit,
            paths,
            window,
            cost=lambda path: small,
            result_cost=lambda file: (
                max(len(file), _LEAST_COST) if isinstance(file, bytes) else small
            ),
        ) as files,
    ):
        try:
            for file in files:
                if isinstance(file, _LargeFile):
                    start_large_reads([file, *(later for _, later in files.finished())])
                    file = tasks.result_of(file.read)
                yield file
        finally:
            for _, later in files.finished():
                if isinstance(later, _LargeFile):
                    later.read.cancel()
