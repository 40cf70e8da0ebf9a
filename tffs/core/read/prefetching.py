"""Brings files into the lowest cache, in order, until it is full."""

from collections.abc import Iterable, Iterator

from tffs.core.read.memory_tier import MemoryTier
from tffs.core.read.pinning import Snapshots, restart_on_change
from tffs.core.read.remote import RemoteSnapshot
from tffs.core.read.tiers import CacheTier, RemoteFile
from tffs.core.runtime import Budget, Progress, TaskGroup, log, no_progress
from tffs.core.store import Location


class Prefetcher:
    def __init__(
        self, snapshots: Snapshots, memory: MemoryTier, tasks: TaskGroup, budget: Budget
    ) -> None:
        self._snapshots = snapshots
        self._memory = memory
        self._tasks = tasks
        self._budget = budget

    def prefetch(self, locations: Iterable[Location], progress: Progress = no_progress) -> None:
        """Going on past the cache's size would only evict the first files, so this warns."""
        tier = self._memory.lowest_cache()
        room = tier.room()

        def pin(location: Location) -> RemoteFile | None:
            # The request that learns a file's size brings its start too, unless that may not fit.
            share = room // (4 * self._budget.connections)
            wanted = [(0, share)] if share >= self._budget.block_size else []
            with restart_on_change(lambda: self._snapshots.pin(location, wanted)) as snapshot:
                if isinstance(snapshot, RemoteSnapshot):
                    return snapshot.file
                progress(snapshot.stat.size)  # The kernel caches a local file.
                return None

        def with_their_room(files: Iterable[RemoteFile]) -> Iterator[tuple[RemoteFile, int]]:
            nonlocal room
            for file in files:
                yield file, room
                blocks, room = _fit(tier, file, room)
                if blocks != file.indices:
                    message = "prefetch stopped at byte %d of %r: no more fits in %s"
                    log.warning(
                        message, blocks.stop * file.block_size, file.location.path, tier.limit
                    )
                    return

        def fetch(item: tuple[RemoteFile, int]) -> None:
            pinned, its_room = [item[0]], item[1]

            def attempt() -> None:
                if file := pinned.pop() if pinned else pin(item[0].location):
                    tier.prefetch(group, file, _fit(tier, file, its_room)[0], progress)

            restart_on_change(attempt)

        with self._tasks.child() as group:
            files = filter(None, group.map(pin, dict.fromkeys(locations)))
            for _ in group.map(fetch, with_their_room(files)):
                pass


def _fit(tier: CacheTier, file: RemoteFile, room: int) -> tuple[range, int]:
    """The first blocks of a file that fit in `room`, and the room that they leave."""
    for index, charge in enumerate(tier.charges(file)):
        if charge > room:
            return range(index), room
        room -= charge
    return file.indices, room
