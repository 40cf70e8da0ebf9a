"""The folders that this process made on object stores, where making one writes nothing.

Libraries make a folder and then check that it is there. A marker object would pass that check too,
but other tools take a marker for a file. A folder is forgotten once it holds a file, so that it
vanishes with its last file, as any other prefix does.
"""

import threading
from collections.abc import Iterator

from tffs.cache.names import Name
from tffs.core.store import Entry, Location
from tffs.plugin import DIRECTORY, hold_forks

_children: dict[Name, set[str]] = {}
_lock = threading.Lock()  # So that no set is dropped as empty while a thread adds to it.


def add(folder: Location) -> None:
    """Remember a folder, and those above it, unless its store has real directories."""
    if folder.store.plugin.real_directories:
        return
    with hold_forks(), _lock:
        while (parent := folder.parent()) is not None:
            _children.setdefault(parent.name, set()).add(_last_part(folder))
            folder = parent


def note_written(file: Location) -> None:
    """Forget the folders above a new file, up to one that still leads to an empty folder."""
    if not _children or file.store.plugin.real_directories:
        return
    with hold_forks(), _lock:
        folder = file.parent()
        while folder is not None and not _children.get(folder.name):
            _children.pop(folder.name, None)
            if (parent := folder.parent()) is not None:
                _children.get(parent.name, set()).discard(_last_part(folder))
            folder = parent


def has(folder: Location) -> bool:
    parent = folder.parent() if _children else None
    return parent is not None and _last_part(folder) in _children.get(parent.name, ())


def has_inside(folder: Location) -> bool:
    return bool(_children.get(folder.child("").name))


def below(folder: Location, depth: int | None) -> Iterator[Entry]:
    """The folders inside, down to `depth` levels, by relative name."""
    if _children and depth != 0:
        for child in list(_children.get(folder.child("").name, ())):
            yield child, DIRECTORY
            for name, stat in below(folder.child(f"{child}/"), depth and depth - 1):
                yield f"{child}/{name}", stat


def forget(folder: Location) -> None:
    """Forget a folder and those inside it."""
    for child in list(_children.pop(folder.child("").name, ())):
        forget(folder.child(f"{child}/"))
    if (parent := folder.parent()) is not None:
        _children.get(parent.name, set()).discard(_last_part(folder))


def _last_part(folder: Location) -> str:
    return folder.path.removesuffix("/").rpartition("/")[2]
