"""From a path to one version of a file, and starting again if the file changes."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from tffs.cache.names import FileKey, Name
from tffs.cache.stats import Ticket
from tffs.core.read import planner
from tffs.core.read.local import LocalSnapshot
from tffs.core.read.memory_tier import MemoryTier
from tffs.core.read.remote import RemoteSnapshot
from tffs.core.read.snapshot import Snapshot
from tffs.core.read.tiers import RemoteFile
from tffs.core.runtime import Budget, TaskGroup, Trace, log
from tffs.core.store import Location, Store
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Stat

Result = TypeVar("Result")

Ranges = Sequence[tuple[int, int]]
"""(offset, length) pairs."""

# A file that is replaced during this many tries in a row is reported as changing.
_TRIES = 8


def restart_on_change(
    attempt: Callable[[], Result],
    recover: Callable[[OSError], bool] = lambda error: isinstance(error, FileChangedError),
) -> Result:
    """Call `attempt` again if a file changes under it, so that the caller sees no error.

    `recover` says whether an error is due to such a change, and prepares for the next try.
    """
    for _ in range(_TRIES - 1):
        try:
            return attempt()
        except OSError as error:
            if not recover(error):
                raise
            log.debug("restart on %s: %s", error.filename, error.strerror)
    return attempt()


class Snapshots:
    """Makes the snapshots of one FileSystem."""

    def __init__(
        self, memory: MemoryTier, tasks: TaskGroup, budget: Budget, trace: Trace | None
    ) -> None:
        self._memory = memory
        self._tasks = tasks
        self._budget = budget
        self._trace = trace

    def pin(
        self,
        location: Location,
        wanted: Ranges = ((0, 1),),
        *,
        stat: Stat | None = None,
        tasks: TaskGroup | None = None,
        follow: bool = False,
        may_stream: bool = False,
    ) -> Snapshot:
        """Pin the current version of a file, or with no request at all, the one in `stat`.

        If the version is not known, the requests that learn it also fetch the start of what is
        `wanted`, so that a small read costs one round trip. Cancelling `tasks` stops the
        snapshot's bulk reads. `follow` lets a local file change in place. With `may_stream`, a
        pipe or device raises NotRegularFile, which the caller must catch.
        """
        store, path = location
        tasks = tasks or self._tasks
        if store.is_local:
            return LocalSnapshot(location, stat, tasks.served, follow=follow, may_stream=may_stream)
        self._memory.start_pruning()
        name = location.name
        first_blocks: dict[int, bytes] | None = None

        def ask_store() -> Stat:
            nonlocal first_blocks
            found, first_blocks = self._ask_store(tasks, location, name, wanted)
            return found

        if stat is None:
            stat = location.stat() if path.endswith("/") else store.cached_stat(name, ask_store)
        if stat.is_dir:
            raise path_error(IsADirectoryError, path)
        key = FileKey(name, stat.version, stat.size)
        return self._remote(location, key, stat, first_blocks, tasks)

    def needs_one_request(self, store: Store, name: Name, length: int) -> bool:
        """False if a cache may have bytes of the file, or it was last seen empty or longer."""
        seen = store.last_stat(name)
        return (seen is None or 0 < seen.size <= length) and not self._memory.may_hold(name)

    def adopt(
        self, location: Location, name: Name, stat: Stat, start: bytes, ticket: Ticket
    ) -> Snapshot | bytes:
        """Like `pin`, for a file whose stat and first whole blocks have been fetched already.

        A file of one block is read at once, which spares it a snapshot.
        """
        self._memory.start_pruning()
        key, size = FileKey(name, stat.version, stat.size), self._budget.block_size
        location.store.keep_stat(name, stat, ticket)
        if 0 < stat.size <= size and self._trace is None:
            self._memory.blocks.put(key, 0, start, is_read=True)
            self._tasks.served.credit("store", stat.size)
            return start
        blocks = _blocks_of(start, size)
        for index, block in blocks.items():
            self._memory.blocks.put(key, index, block)
        return self._remote(location, key, stat, blocks, self._tasks)

    def adopt_uncached(
        self, location: Location, name: Name, stat: Stat, start: bytes, ticket: Ticket
    ) -> Snapshot:
        """Like `adopt`, for a bulk read."""
        key, size = FileKey(name, stat.version, stat.size), self._budget.block_size
        return self._remote(location, key, stat, _blocks_of(start, size), self._tasks)

    def read(
        self,
        location: Location,
        use: Callable[[Snapshot], Result],
        wanted: Ranges,
        tasks: TaskGroup | None = None,
        *,
        may_stream: bool = False,
    ) -> Result:
        """Call `use` on a snapshot, and on a new one if the file changes meanwhile."""

        def attempt() -> Result:
            with self.pin(location, wanted, tasks=tasks, may_stream=may_stream) as snapshot:
                return use(snapshot)

        return restart_on_change(attempt)

    def _remote(
        self,
        location: Location,
        key: FileKey,
        stat: Stat,
        first_blocks: dict[int, bytes] | None,
        tasks: TaskGroup,
    ) -> Snapshot:
        file = RemoteFile(location, key, stat, self._budget.block_size)
        return RemoteSnapshot(file, first_blocks, self._memory, tasks, self._budget, self._trace)

    def _ask_store(
        self, tasks: TaskGroup, location: Location, name: Name, wanted: Ranges
    ) -> tuple[Stat, dict[int, bytes]]:
        """The current stat, and the blocks of that version that came with it."""
        # Where a tier may have the bytes already, this asks only which version is current.
        runs = [] if self._memory.may_hold(name) else self._first_runs(wanted)
        if not runs:
            return location.store.request_stat(location.path), {}
        fetch = partial(self._fetch_unpinned, tasks, location, name)
        if len(runs) == 1:
            return fetch(runs[0])
        with contextlib.closing(tasks.map(fetch, runs)) as replies:
            stat, blocks = next(replies)
            with contextlib.suppress(OSError):  # The read that follows fetches what is missing.
                for other, more in replies:
                    if (other.version, other.size) == (stat.version, stat.size):
                        blocks |= more
        return stat, blocks

    def _first_runs(self, wanted: Ranges) -> list[range]:
        """The blocks to ask for before the file's size is known, in one wave of requests."""
        budget, size = self._budget, self._budget.block_size
        runs = [
            range(offset // size, (offset + min(length, budget.first_request) - 1) // size + 1)
            for offset, length in wanted[: budget.connections]
            if length
        ]
        if len(runs) <= 1 or sum(map(len, runs)) * size > budget.cached_read:
            return runs[:1]
        indices = sorted({index for run in runs for index in run})
        return list(planner.plan_runs(indices, budget.first_request // size))

    def _fetch_unpinned(
        self, tasks: TaskGroup, location: Location, name: Name, run: range
    ) -> tuple[Stat, dict[int, bytes]]:
        """Fetch blocks of whichever version is current, and cache them under that version."""
        (store, path), size = location, self._budget.block_size
        blocks = {}
        with store.read(tasks, path, run.start * size, run.stop * size, None) as stream:
            stat = stream.stat()
            key = FileKey(name, stat.version, stat.size)
            for index in range(run.start, min(run.stop, -(-stat.size // size))):
                blocks[index] = stream.read(min(size, stat.size - index * size))
                self._memory.blocks.put(key, index, blocks[index])
        return stat, blocks


def _blocks_of(start: bytes, size: int) -> dict[int, bytes]:
    return {at // size: start[at : at + size] for at in range(0, len(start), size)}
