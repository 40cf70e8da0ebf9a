"""An open checkpoint of any format: its pinned files, its names and their entries."""

import difflib
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tffs.checkpoints.entries import Entry
from tffs.checkpoints.frameworks import Wanted
from tffs.core.read import Guess, Guesses, Snapshot, Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import CorruptFileError, UnsupportedError, path_error
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged
from tffs.formats.urls import split_query

# What the request that learns a file's version also brings. Most headers fit.
_HEAD = (0, 64 << 10)

Load = Callable[[Wanted], list[Any]]


class Files:
    """The snapshots that one load holds, to be closed together."""

    def __init__(
        self, snapshots: Snapshots, tasks: TaskGroup, guesses: Guesses | None, *, may_guess: bool
    ) -> None:
        self.tasks = tasks.child()  # Cancelled when the load ends, which stops all of its files.
        self.opened: list[tuple[Location, Snapshot]] = []
        self.has_index = False
        self._may_guess = may_guess
        self._snapshots = snapshots
        self._guesses = guesses
        self._guessed: list[Guess] = []

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        guesses = self._guesses
        if (
            guesses is not None
            and self._may_guess
            and (guess := guesses.guess(self.tasks, location))
        ):
            self._guessed.append(guess)
            snapshot = guess.snapshot
        else:
            snapshot = self._snapshots.pin(location, [_HEAD] if head else [], tasks=self.tasks)
            if guesses is not None:
                guesses.remember(snapshot)
        self.opened.append((location, snapshot))
        return snapshot

    def open_named(self, location: Location, index: str, *, head: bool = True) -> Snapshot:
        """Open a file that the file `index` promises."""
        self.has_index = True
        try:
            return self.open(location, head=head)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            cause = f"It names {location.path!r}, which is missing"
            raise path_error(CorruptFileError, index, cause) from None

    def confirm_guesses(self) -> None:
        for guess in self._guessed:
            guess.confirm()

    def any_changed(self) -> bool:
        """Ask the store whether a file is no longer the version that was opened."""

        def changed(item: tuple[Location, Snapshot]) -> bool:
            stat = item[0].find(fresh=True)
            return stat is None or stat.version != item[1].stat.version

        return any(list(self.tasks.map(changed, self.opened)))

    def close(self) -> None:
        for _, snapshot in self.opened:
            snapshot.close()


class Archive:
    def __init__(
        self, path: str, entries: dict[str, Entry], metadata: dict[str, str] | None = None
    ) -> None:
        self.path = path
        self.known = entries
        self.names: Collection[str] = entries.keys()
        self.metadata = metadata or {}
        self.load_state: Callable[[Load], Any] | None = None
        """Gives the nested state, in formats that keep one."""

    def look_up(self, names: Iterable[str]) -> dict[str, Entry]:
        """The entries of names that exist. Some formats must read to find them."""
        return {name: self.known[name] for name in names}

    def check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                similar = difflib.get_close_matches(str(name), itertools.islice(self.names, 2000))
                hint = f". Similar names: {', '.join(map(repr, similar))}" if similar else ""
                raise KeyError(f"No tensor {name!r} in {self.path!r}{hint}")

    def readable(self, name: str, entry: Entry) -> Entry:
        if problem := entry.info.problem:
            raise path_error(UnsupportedError, self.path, f"Cannot load {name!r}: {problem}")
        return entry


def sibling(location: Location, name: str) -> Location:
    """The path with `name` in place of its last part. A URL keeps its query."""
    path, query = split_query(location.path)
    folder, slash, _ = path.rpartition("/")
    return Location(location.store, folder + slash + name + query)


def reader_of(file: Snapshot) -> Read:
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
