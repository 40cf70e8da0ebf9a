"""Fetches the files that come next, while the current one is read."""

from collections.abc import Generator, Iterator
from functools import partial

from tffs.core.read import Snapshot
from tffs.core.runtime import LookAhead, Task
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import FileChunks
from tffs.datasets.order.shares import FilePart

# Nobody waits for these requests yet, and S3 limits their number rather than their size.
_REQUEST_SIZE = 4 << 20


def stream_parts(
    files: PinnedFiles, parts: Iterator[FilePart], *, keep: bool
) -> Generator[tuple[FilePart, FileChunks], None, None]:
    """Each part, with its file's bytes. Closing the generator stops the fetching.

    Without `keep`, bytes leave the memory tier as soon as they have been read.
    """
    core = files.core
    limit = core.budget.next_files
    least = max(limit // core.budget.connections, 1)

    def start_fetching(part: FilePart) -> tuple[FilePart, Snapshot | None]:
        # A local file needs no fetching, and would hold a descriptor while it waits.
        if files.locate(part.file).store.is_local:
            return part, None
        snapshot = files.open(part.file, tasks)
        snapshot.read_ahead(0, limit, _REQUEST_SIZE)
        return part, snapshot

    def start_here(part: FilePart) -> Task[tuple[FilePart, Snapshot | None]]:
        # Starting never waits, so a thread of the pool would only add a switch for each file.
        task = Task(partial(start_fetching, part))
        task.run()
        return task

    def cost(part: FilePart) -> int:
        return max(min(part.size, limit), least)

    with (
        core.tasks.child() as tasks,
        LookAhead(tasks, start_here, parts, limit, cost=cost) as upcoming,
    ):
        for part, snapshot in upcoming:
            with FileChunks(files, part.file, snapshot, keep=keep) as chunks:
                upcoming.fill()
                yield part, chunks
