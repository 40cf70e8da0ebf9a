"""An open checkpoint of any format: its pinned files, its names and their entries."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from tffs.checkpoints.entries import Entry
from tffs.core.engine import Engine
from tffs.core.snapshot import Snapshot
from tffs.core.stores import Location
from tffs.errors import CorruptFileError, path_error

# What the request that learns a file's version also brings. Most headers fit.
_HEAD = (0, 64 << 10)

Load = Callable[[Sequence[tuple[Entry, bool]]], list[Any]]
"""Loads distinct entries. Each comes with whether it was saved from torch."""


class Files:
    """The snapshots that one load holds, to be closed together."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.opened: list[tuple[Location, Snapshot]] = []
        self.has_index = False

    def open(self, location: Location, *, head: bool = True) -> Snapshot:
        snapshot = self.engine.snapshot(location, wanted=_HEAD if head else (0, 0))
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

    def any_changed(self) -> bool:
        """Ask the store whether a file is no longer the version that was opened."""

        def changed(item: tuple[Location, Snapshot]) -> bool:
            stat = self.engine.find(item[0], fresh=True)
            return stat is None or stat.version != item[1].stat.version

        return any(list(self.engine.pool.map(changed, self.opened)))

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


def sibling(location: Location, name: str) -> Location:
    folder, slash, _ = location.path.rpartition("/")
    return Location(location.store, folder + slash + name)
