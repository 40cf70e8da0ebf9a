"""An open checkpoint of any format: its pinned files, its names and their entries."""

import difflib
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tffs.checkpoints.formats.safetensors import MAX_HEADER
from tffs.checkpoints.frameworks.destination import Wanted
from tffs.checkpoints.readers.snapshots import ReadingAhead, Reopened, descriptors_are_scarce
from tffs.checkpoints.tensors.entries import Entry
from tffs.core.read import Guess, Guesses, RemoteSnapshot, SequentialReaders, Snapshot, Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import CorruptFileError, UnsupportedError, path_error
from tffs.formats.arrays import Box, Read
from tffs.formats.errors import Damaged
from tffs.formats.urls import split_query

# What the request that learns a file's version also brings. Most headers fit.
_HEAD = (0, 64 << 10)

# Each holds a descriptor while it is being opened.
_LOCAL_FILES_AT_ONCE = 16

Item = TypeVar("Item")
Result = TypeVar("Result")

Load = Callable[[Wanted], list[Any]]


class LeftOut(NamedTuple):
    """Something in the file `path` that a load does not give, to be named in a warning."""

    what: str
    path: str
    why: str


def names_left_out(names: Iterable[str], path: str, why: str) -> list[LeftOut]:
    shown = ", ".join(f"{name!r:.200}" for name in names)
    return [LeftOut(shown, path, why)] if shown else []


def listed(items: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def bytes_left_out(count: int, path: str) -> list[LeftOut]:
    why = "they are no part of its tensors. Was more written to the same file?"
    return [LeftOut(f"{count} bytes", path, why)] if count else []


class Files:
    """The snapshots that one load holds, to be closed together.

    `readers` is for files that will be read a tensor at a time, and so gain from read-ahead.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        tasks: TaskGroup,
        guesses: Guesses | None,
        readers: SequentialReaders | None,
        *,
        may_guess: bool,
        uncached: bool = False,
    ) -> None:
        self.tasks = tasks.child()  # Cancelled when the load ends, which stops all of its files.
        self.opened: list[tuple[Location, Snapshot]] = []
        self.has_index = False
        self._may_guess = may_guess
        self._uncached = uncached
        self._snapshots = snapshots
        self._guesses = guesses
        self._readers = readers
        self._guessed: list[Guess] = []

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        guesses = self._guesses
        if self._uncached:
            location.invalidate()
            snapshot = self._snapshots.pin(location, [], tasks=self.tasks)
            snapshot.discard(0, snapshot.stat.size)
        elif (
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
        if self.has_index and descriptors_are_scarce(snapshot):
            snapshot = Reopened(snapshot, location, self._snapshots)
        elif (
            self._readers and isinstance(snapshot, RemoteSnapshot) and snapshot.budget.keeps_blocks
        ):
            snapshot = ReadingAhead(snapshot, self._readers)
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

    def versions(self) -> dict[str, object]:
        """What other processes have too, if they opened the same. A disk's versions are its own."""
        return {
            location.path: (file.stat.size, hashlib.sha256(file.read(*_HEAD)).digest())
            if location.store.is_local
            else file.stat.version
            for location, file in self.opened
        }

    def close(self) -> None:
        for _, snapshot in self.opened:
            snapshot.close()


class Archive:
    """Every format must state in `left_out` what its files hold beside the entries."""

    def __init__(
        self,
        path: str,
        entries: dict[str, Entry],
        metadata: dict[str, str] | None = None,
        *,
        left_out: list[LeftOut],
    ) -> None:
        self.path = path
        self.known = entries
        self.names: Collection[str] = entries.keys()
        self.metadata = metadata or {}
        self.left_out = left_out
        self.unlisted: list[str] = []
        """Tensors that are in `known` but have no name in `names`. They load only if asked for."""
        self.is_from_torch = False
        self.load_state: Callable[[Load], Any] | None = None
        """Gives the nested state, in formats that keep one."""
        self.named_tree: Any = None
        """The stored tree that `load_state` decodes, if it has namedtuples."""
        self.has_str_keys = False
        """Whether the format stores each key of a dict as a string."""
        self.writer_of: Callable[[Entry, Box, int], int | None] = lambda *_: None
        """The rank that saved the start of a box, if ranks of that world size saved it."""

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.known

    def leave_out_unlisted(self) -> None:
        why = "a state_dict() would not hold them. Ask for them by name to load them"
        self.left_out += names_left_out(self.unlisted, self.path, why)

    def look_up(self, names: Iterable[str]) -> dict[str, Entry]:
        """The entries of names that exist. Some formats must read to find them."""
        return {name: self.known[name] for name in names}

    def check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self:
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


def parse_twice(file: Snapshot, parse: Callable[[Read], Result]) -> Result:
    """If the header is damaged, read it again past the caches, which may be at fault."""
    try:
        return parse(reader_of(file))
    except Damaged:
        file.discard(0, MAX_HEADER)
    return parse(reader_of(file))


def read_whole(file: Snapshot, read: Read, limit: int) -> bytes:
    if file.stat.size > limit:
        raise Damaged(f"The index has {file.stat.size} bytes, over the limit of {limit}")
    return read(0, file.stat.size)
