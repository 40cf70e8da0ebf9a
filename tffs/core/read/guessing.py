"""Lets a load begin on the disk tier while the store is still being asked for the version.

That hides the one round trip of a warm load. What is read from a guessed version must reach nobody
until `Guess.confirm` has returned.
"""

from typing import TYPE_CHECKING

from tffs.core.read.pinning import Snapshots
from tffs.core.read.remote import RemoteSnapshot
from tffs.core.read.snapshot import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Stat

if TYPE_CHECKING:
    from tffs.cache.disk import DiskCache


class Guess:
    """A snapshot of the version last seen. If that proves wrong, `tasks` is cancelled."""

    def __init__(
        self,
        disk: "DiskCache",
        snapshots: Snapshots,
        tasks: TaskGroup,
        location: Location,
        stat: Stat,
    ) -> None:
        def check() -> None:
            now = location.find()
            if now is None or (now.version, now.size) != (stat.version, stat.size):
                disk.forget_seen(location.name)
                tasks.cancel()
                raise path_error(FileChangedError, location.path, "The file has changed")

        self.snapshot = snapshots.pin(location, stat=stat, tasks=tasks)
        self._check = tasks.pool.submit(check)

    def confirm(self) -> None:
        """Wait for the store's answer, and raise FileChangedError if the guess was wrong."""
        self._check.result()


class Guesses:
    def __init__(self, disk: "DiskCache", snapshots: Snapshots) -> None:
        self._disk = disk
        self._snapshots = snapshots

    def guess(self, tasks: TaskGroup, location: Location) -> Guess | None:
        """None unless a version of the file has been seen on this machine."""
        seen = None if location.store.is_local else self._disk.last_seen(location.name)
        if seen is None:
            return None
        stat = Stat(seen.size, 0, is_dir=False, version=seen.version)
        return Guess(self._disk, self._snapshots, tasks, location, stat)

    def remember(self, snapshot: Snapshot) -> None:
        if isinstance(snapshot, RemoteSnapshot):
            self._disk.note_seen(snapshot.file.key)
