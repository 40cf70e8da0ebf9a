"""The files of one load, each pinned to one version, and how their headers are read."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import TypeVar

from tffs.checkpoints.locations import named_by
from tffs.checkpoints.tensors.snapshots import (
    ReadAheadSnapshot,
    ReopeningSnapshot,
    descriptors_are_scarce,
)
from tffs.core import Components
from tffs.core.read import Guess, RemoteSnapshot, Snapshot
from tffs.core.store import Location
from tffs.errors import CorruptFileError, is_about, path_error
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged

# The request that learns a file's version also brings these bytes, in which most headers fit.
_HEAD = (0, 64 << 10)

# Each local file holds a descriptor while it is being opened.
_LOCAL_FILES_AT_ONCE = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


class Access(Enum):
    """How a load uses its files."""

    PLAIN = auto()
    GUESSING = auto()
    """Start on the version in the disk cache, and confirm at the end that it is current."""
    LAZY = auto()
    """Keep them open, to be read a tensor at a time with read-ahead."""
    PARTS = auto()
    """Read parts of data files, which the disk cache need not remember for guesses."""
    UNCACHED = auto()
    MAPPED = auto()


class OpenFiles:
    """The snapshots that one load holds, to be closed together."""

    def __init__(self, core: Components, access: Access) -> None:
        self.tasks = core.tasks.child()  # Cancelled when the load ends, which stops its reads.
        self.opened: list[tuple[Location, Snapshot]] = []
        self.has_index = False
        """Whether one file named others, so that a mismatch may be due to a newer save."""
        self.listing: Collection[str] | None = None
        """The names in the checkpoint's folder, if finding the checkpoint took a listing."""
        self._core = core
        self._access = access
        self._guessed: list[Guess] = []

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        snapshot = self._pin(location, head)
        if self.has_index and descriptors_are_scarce(snapshot):
            snapshot = ReopeningSnapshot(snapshot, location, self._core.snapshots)
        elif (
            self._access is Access.LAZY
            and isinstance(snapshot, RemoteSnapshot)
            and snapshot.budget.keeps_blocks
        ):
            snapshot = ReadAheadSnapshot(snapshot, self._core.readers)
        self.opened.append((location, snapshot))
        return snapshot

    def open_named(self, location: Location, index: str, *, head: bool = True) -> Snapshot:
        """Open a file that the file `index` names. If it is missing, the index is corrupt."""
        self.has_index = True
        try:
            return self.open(location, head=head)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            cause = f"It names {location.path!r}, which is missing"
            raise path_error(CorruptFileError, index, cause) from None

    def open_if_there(self, index: Location, name: str) -> Snapshot | None:
        """Open a file that may lie beside `index`. Without the right to list, S3 says "denied"."""
        if self.listing is not None and name not in self.listing:
            return None
        try:
            return self.open(named_by(index, name))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None
        except PermissionError:
            if self.listing is not None or index.store.is_local:
                raise
            return None

    def expect_shards(self, index: Location, shards: Sequence[Location]) -> None:
        """Called before the shards of a model are opened."""

    def open_each(
        self, index: Location, open_shard: Callable[[Item], Result], shards: Collection[Item]
    ) -> dict[Item, Result]:
        ahead = _LOCAL_FILES_AT_ONCE if index.store.is_local else None
        return dict(zip(shards, self.tasks.map(open_shard, shards, ahead=ahead), strict=True))

    def confirm_guesses(self) -> None:
        for guess in self._guessed:
            guess.confirm()

    def any_changed(self) -> bool:
        """Ask the store whether a file is no longer the version that was opened."""

        def changed(item: tuple[Location, Snapshot]) -> bool:
            stat = item[0].find(fresh=True)
            return stat is None or stat.version != item[1].stat.version

        return any(list(self.tasks.map(changed, self.opened)))

    def discard_once(self, error: OSError, discarded: set[str]) -> bool:
        """Have the caches forget the file that `error` blames. Returns whether to read it again."""
        for location, file in self.opened:
            if is_about(error, file.path) and not (
                location.store.is_local or file.path in discarded
            ):
                discarded.add(file.path)
                self._discard(location, file)
                return True
        return False

    def read_twice(self, read: Callable[[], Result]) -> Result:
        """If `read` finds damage, call it again past the caches, which may be at fault."""
        discarded: set[str] = set()
        while True:
            try:
                return read()
            except CorruptFileError as error:
                if not self.discard_once(error, discarded):
                    raise

    def versions(self) -> dict[str, object]:
        """Versions to compare between ranks. Local files go by content, not by their disk's."""
        return {
            location.path: (file.stat.size, hashlib.sha256(file.read(*_HEAD)).digest())
            if location.store.is_local
            else file.stat.version
            for location, file in self.opened
        }

    def close(self) -> None:
        for _, snapshot in self.opened:
            snapshot.close()

    def _discard(self, location: Location, file: Snapshot) -> None:
        file.discard(0, file.stat.size)

    def _pin(self, location: Location, head: bool) -> Snapshot:
        snapshots, guesses, access = self._core.snapshots, self._core.guesses, self._access
        if access is Access.UNCACHED:
            snapshot = snapshots.pin(location, [], tasks=self.tasks)
            snapshot.discard(0, snapshot.stat.size)
            return snapshot
        if guesses and access is Access.GUESSING and (guess := guesses.guess(self.tasks, location)):
            self._guessed.append(guess)
            return guess.snapshot
        snapshot = snapshots.pin(location, [_HEAD] if head else [], tasks=self.tasks)
        if guesses and access is not Access.PARTS:
            guesses.remember(snapshot)
        return snapshot


def with_fresh_stats(location: Location) -> Location:
    """A load asks the store for each version. A listing of its own answers for the files in it."""
    store, path = location
    return location if store.is_local else Location(store.with_own_stat_cache(), path)


def header_reader(file: Snapshot) -> Read:
    """Reads for a parser. Holds the file's head, so that it is fetched once with any cache."""
    head = file.read(*_HEAD)

    def read(offset: int, length: int) -> bytes:
        held = head[offset : offset + length]
        if len(held) == length or len(head) == file.stat.size:
            return held
        return held + file.read(offset + len(held), length - len(held))

    return read


def read_whole(file: Snapshot, read: Read, limit: int) -> bytes:
    if file.stat.size > limit:
        raise Damaged(f"The index has {file.stat.size} bytes, over the limit of {limit}")
    return read(0, file.stat.size)
