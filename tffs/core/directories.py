"""Making and removing files and directories."""

import contextlib
import errno
import os
from collections.abc import Sequence

from tffs.core import listing
from tffs.core.engine import Engine
from tffs.core.stores import Location
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import as_directory

_DELETE_BATCH = 1000

# S3 takes 3,500 deletes a second under one prefix.
_BATCHES_AT_ONCE = 4


def make_directory(engine: Engine, location: Location, *, parents: bool, exist_ok: bool) -> None:
    store, path = location
    existing = engine.find(_without_slash(location), fresh=True)
    if existing is not None:
        if existing.is_dir and exist_ok:
            return
        raise path_error(FileExistsError, path)
    parent = location.parent()
    while parent is not None:
        above = engine.find(_without_slash(parent), fresh=True)
        if above is not None:
            if above.is_dir or engine.find(parent) is not None:
                break
            raise path_error(NotADirectoryError, path)
        if not parents and not store.plugin.real_directories:
            raise path_error(FileNotFoundError, path, "The parent directory does not exist")
        if not parents:
            engine.stat(Location(store, os.path.join(path, ".")))  # The system knows the cause.
        parent = parent.parent()
    store.call(store.plugin.make_directory, path)


def remove_file(engine: Engine, location: Location) -> None:
    store, path = location
    if not store.plugin.is_link(path) and engine.stat(location, fresh=True).is_dir:
        raise path_error(IsADirectoryError, path)
    try:
        store.call(store.plugin.delete, path)
    finally:
        engine.invalidate(location)


def remove_directory(engine: Engine, location: Location) -> None:
    store, path = location
    if next(listing.children(engine, location), None) is not None:
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    listing.require_directory(engine, location)
    store.call(store.plugin.remove_directory, path)


def remove_tree(engine: Engine, location: Location) -> None:
    plugin = location.store.plugin
    if plugin.is_link(location.path):
        raise path_error(NotADirectoryError, location.path, "Is a symbolic link")
    entries = listing.descendants(engine, location)
    if not entries:
        listing.require_directory(engine, location)
    remove_listed(engine, location, entries)


def remove_listed(engine: Engine, top: Location, entries: Sequence[listing.Entry]) -> None:
    """Remove a directory and the listed things in it, and nothing that has come since."""
    store = top.store
    plugin = store.plugin
    files, directories = [], [top.path]
    for name, stat in entries:
        path = top.child(name).path
        if stat.is_dir and not plugin.is_link(path):
            directories.append(path + "/")
        else:
            files.append(path)
    try:
        remove_files(engine, top, files)
        directories.sort(key=lambda path: len(as_directory(path)), reverse=True)
        if plugin.real_directories:  # Children must go before their parents.
            for path in directories:
                with contextlib.suppress(FileNotFoundError):
                    store.call(plugin.remove_directory, path)
        else:
            engine.pool.run_all(lambda path: store.call(plugin.remove_directory, path), directories)
    finally:
        engine.invalidate_tree(top)


def remove_files(engine: Engine, top: Location, paths: Sequence[str]) -> None:
    """Delete files of `top`'s store in batches. The caller invalidates."""
    store = top.store

    def remove_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            store.call(store.plugin.delete, path)

    def remove_batch(start: int) -> None:
        batch = paths[start : start + _DELETE_BATCH]
        try:
            store.call(store.plugin.delete_many, batch, requests=0)
        except UnsupportedError:
            engine.pool.run_all(remove_one, batch)

    engine.pool.run_all(remove_batch, range(0, len(paths), _DELETE_BATCH), ahead=_BATCHES_AT_ONCE)


def _without_slash(location: Location) -> Location:
    path = location.path.removesuffix("/")
    return location if not path or path.endswith(":/") else Location(location.store, path)
