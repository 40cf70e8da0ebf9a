"""Fetches the small files of a download by polling, ahead of the threads that write them.

With a thread for each file, handing the GIL around at each system call took half of the CPU time.
"""

from collections.abc import Generator, Sequence
from functools import partial

from tffs.core.read import Fetched, Pipeline, Snapshot, Snapshots
from tffs.core.runtime import Budget, LookAhead, TaskGroup
from tffs.core.store import Location, PathLike
from tffs.core.tree.plan import FileTransfer

# Threads fetch a larger file as cheaply.
_LARGEST = 128 << 10

# A file counts as at least this much, which bounds how many wait to be written.
_LEAST_COST = 32 << 10

_BATCH = 128


def is_small_download(transfer: FileTransfer) -> bool:
    source, stat, target, *_ = transfer
    is_download = target.store.is_local and not source.store.is_local
    return is_download and bool(stat.version) and 0 < stat.size <= _LARGEST


def fetched_batches(
    tasks: TaskGroup, snapshots: Snapshots, budget: Budget, transfers: Sequence[FileTransfer]
) -> Generator[list[FileTransfer], None, None]:
    """The transfers in order, each with its `fetched` unless its source has changed."""
    by_path: dict[PathLike, FileTransfer] = {each.source.path: each for each in transfers}

    def fetch(path: PathLike, polled: Fetched) -> memoryview | OSError | None:
        source, stat, *_ = by_path[path]
        try:
            snapshot = polled if isinstance(polled, Snapshot) else snapshots.pin(source, stat=stat)
            with snapshot:
                if (snapshot.stat.version, snapshot.stat.size) != (stat.version, stat.size):
                    return None
                data = memoryview(bytearray(stat.size))
                snapshot.read_into([(0, data)], bulk="other", tasks=reads)
                return data
        except OSError as error:
            return error

    def locate(path: PathLike) -> Location:
        return by_path[path].source

    length = -(-_LARGEST // budget.block_size) * budget.block_size
    pipeline = Pipeline(fetch, snapshots, snapshots.adopt_uncached, tasks.pool, locate, length)
    with (
        tasks.child() as reads,
        pipeline,
        LookAhead(
            tasks,
            lambda each: pipeline.submit(each.source.path),
            transfers,
            partial(budget.widened, budget.copy_ahead // 4),
            cost=lambda each: max(each.stat.size, _LEAST_COST),
        ) as results,
    ):
        batch = []
        for each, result in zip(transfers, results, strict=True):
            is_own = by_path[each.source.path].stat == each.stat  # A path may be named twice.
            batch.append(each._replace(fetched=result) if is_own else each)
            # After a failure, each later fetch could wait out an outage of its own.
            if len(batch) == _BATCH or isinstance(result, OSError):
                yield batch
                batch = []
        yield batch
