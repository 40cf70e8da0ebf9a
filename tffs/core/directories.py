"""Making and removing files and directories."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence

from tffs.core import listing
from tffs.core.engine import Engine
from tffs.core.snapshot import Progress
from tffs.core.stores import Location, Store, refuse_read_only
from tffs.errors import UnsupportedError, path_error

_DELETE_BATCH = 1000

# S3 takes 3,500 deletes a second under one prefix.
_BATCHES_AT_ONCE = 4


def make_directory(engine: Engine, location: Location, *, parents: bool, exist_ok: bool) -> None:
    refuse_read_only(location)
    store, path = location
    existing = engine.find(_without_slash(location), fresh=True)
    if existing is not None:
        if existing.is_dir and exist_ok:
            return
        raise path_error(FileExistsError, path)
    parent = nearest = location.parent()
    while nearest is not None:
        above = engine.find(_without_slash(nearest), fresh=True)
        if above is not None:
            if above.is_dir or engine.find(nearest) is not None:  # It may be a file and a prefix.
                break
            raise path_error(NotADirectoryError, path)
        nearest = nearest.parent()
    if not parents and nearest != parent:
        raise path_error(FileNotFoundError, path, "The parent directory does not exist")
    store.call(store.plugin.make_directory, path)


def remove_file(engine: Engine, location: Location) -> None:
    refuse_read_only(location)
    store, path = location
    if not store.plugin.is_link(path) and engine.stat(location, fresh=True).is_dir:
        raise path_error(IsADirectoryError, path)
    try:
        store.call(store.plugin.delete, path)
    finally:
        engine.invalidate(location)


def remove_directory(engine: Engine, location: Location) -> None:
    refuse_read_only(location)
    store, path = location
    _refuse_link(location)
    if next(listing.children(engine, location), None) is not None:
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    listing.require_directory(engine, location)
    store.call(store.plugin.remove_directory, path)


def remove_tree(engine: Engine, location: Location) -> None:
    refuse_read_only(location)
    _refuse_link(location)
    entries = listing.descendants(engine, location)
    if not entries:
        listing.require_directory(engine, location)
    remove_listed(engine, location, entries)


def remove_listed(
    engine: Engine,
    top: Location,
    entries: Sequence[listing.Entry],
    progress: Progress | None = None,
) -> None:
    """Remove a directory and the listed things in it, and nothing that has come since.

    `progress` hears the number of files in each batch that a remote store has deleted.
    """
    store = top.store
    plugin = store.plugin
    files, directories = [], []
    for name, stat in entries:
        path = top.child(name).path
        if stat.is_dir and not plugin.is_link(path):
            directories.append(path + "/")
        else:
            files.append(path)
    try:
        remove_files(engine, top, files, progress)
        if plugin.real_directories:
            for path in sorted(directories, reverse=True):  # Children go before their parents.
                _remove_if_there(store, plugin.remove_directory, path)
        else:
            _remove_in_batches(engine, store, plugin.remove_directory, directories)
        _remove_if_there(store, plugin.remove_directory, top.path)
    finally:
        engine.invalidate_tree(top)


def remove_files(
    engine: Engine, top: Location, paths: Sequence[str], progress: Progress | None = None
) -> None:
    """Delete files of `top`'s store in batches. The caller invalidates."""
    refuse_read_only(top)
    _remove_in_batches(engine, top.store, top.store.plugin.delete, paths, progress)


def _remove_in_batches(
    engine: Engine,
    store: Store,
    remove_one: Callable[[str], None],
    paths: Sequence[str],
    progress: Progress | None = None,
) -> None:
    def remove_batch(start: int) -> None:
        batch = paths[start : start + _DELETE_BATCH]
        try:
            store.call(store.plugin.delete_many, batch, requests=0)
        except UnsupportedError:
            engine.pool.run_all(lambda path: _remove_if_there(store, remove_one, path), batch)
        if progress is not None:
            progress(len(batch))

    if store.plugin.uses_descriptors:  # Threads only slow a local disk.
        for path in paths:
            _remove_if_there(store, remove_one, path)
    else:
        starts = range(0, len(paths), _DELETE_BATCH)
        engine.pool.run_all(remove_batch, starts, ahead=_BATCHES_AT_ONCE)


def _remove_if_there(store: Store, remove: Callable[[str], None], path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        store.call(remove, path, requests=int(not store.plugin.uses_descriptors))


def _refuse_link(location: Location) -> None:
    if location.store.plugin.is_link(location.path):
        raise path_error(NotADirectoryError, location.path, "Is a symbolic link")


def _without_slash(location: Location) -> Location:
    path = location.path.removesuffix("/")
    return location if not path or path.endswith(":/") else Location(location.store, path)
