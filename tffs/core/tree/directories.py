"""Making and removing files and directories."""

import contextlib
import errno
import os
from collections.abc import Sequence

from tffs.core.runtime import Progress, TaskGroup, no_progress
from tffs.core.store import Entry, Location, Store
from tffs.core.tree import listing
from tffs.errors import UnsupportedError, path_error

_DELETE_BATCH = 1000

# S3 takes 3,500 deletes a second under one prefix.
_BATCHES_AT_ONCE = 4


def make_directory(location: Location, *, parents: bool, exist_ok: bool) -> None:
    location.refuse_if_read_only()
    store, path = location
    try:
        existing = _without_slash(location).find(fresh=True)
    except PermissionError:  # A policy for `team/*` hides `team`, but not `team/`.
        existing = None if exist_ok else location.child("").find()
    if existing is not None:
        if existing.is_dir and exist_ok:
            return
        raise path_error(FileExistsError, path)
    parent = nearest = location.parent()
    while nearest is not None:
        try:
            above = _without_slash(nearest).find(fresh=True)
        except PermissionError:  # Making a directory takes no right to look at those above it.
            break
        if above is not None:
            if above.is_dir or nearest.find() is not None:  # It may be a file and a prefix.
                break
            raise path_error(NotADirectoryError, path)
        nearest = nearest.parent()
    if not parents and nearest != parent:
        raise path_error(FileNotFoundError, path, "The parent directory does not exist")
    store.make_directory(path)


def remove_file(location: Location) -> None:
    location.refuse_if_read_only()
    if not listing.is_link(location) and location.stat(fresh=True).is_dir:
        raise path_error(IsADirectoryError, location.path)
    location.store.delete(location.path)


def remove_directory(location: Location) -> None:
    location.refuse_if_read_only()
    _refuse_link(location)
    if next(listing.children(location), None) is not None:
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), location.path)
    listing.require_directory(location)
    location.store.remove_directory(location.path)


def remove_tree(tasks: TaskGroup, location: Location) -> None:
    location.refuse_if_read_only()
    _refuse_link(location)
    entries = listing.descendants(tasks, location)
    if not entries:
        listing.require_directory(location)
    remove_listed(tasks, location, entries)


def remove_listed(
    tasks: TaskGroup, top: Location, entries: Sequence[Entry], progress: Progress = no_progress
) -> None:
    """Remove a directory and its listed entries, but nothing that has appeared since."""
    paths = []
    for name, stat in entries:
        place = top.child(name)
        paths.append(place.path + "/" if stat.is_dir and not listing.is_link(place) else place.path)
    try:
        remove_files(tasks, top, paths, progress)
        with contextlib.suppress(FileNotFoundError):
            top.store.remove_directory(top.path)
    finally:
        top.store.invalidate_tree(top.path)


def remove_files(
    tasks: TaskGroup, top: Location, paths: Sequence[str], progress: Progress = no_progress
) -> None:
    """Delete files of `top`'s store in batches, and pass over those that are missing.

    Paths that end in "/" are directories that this leaves empty, and they go last. `progress` hears
    the number of files in each batch that a remote store has deleted.
    """
    top.refuse_if_read_only()
    store = top.store
    _remove_in_batches(tasks, store, [path for path in paths if not path.endswith("/")], progress)
    directories = [path for path in paths if path.endswith("/")]
    if store.plugin.real_directories:
        for path in sorted(directories, reverse=True):  # Children go before their parents.
            _remove_if_there(store, path)
    else:
        _remove_in_batches(tasks, store, directories, no_progress)


def _remove_in_batches(
    tasks: TaskGroup, store: Store, paths: Sequence[str], progress: Progress
) -> None:
    def remove_batch(group: TaskGroup, start: int) -> None:
        batch = paths[start : start + _DELETE_BATCH]
        try:
            store.delete_many(batch)
        except UnsupportedError:
            group.run_all(lambda _, path: _remove_if_there(store, path), batch)
        progress(len(batch))

    if store.is_local:  # Threads only slow a local disk.
        for path in paths:
            _remove_if_there(store, path)
    else:
        tasks.run_all(remove_batch, range(0, len(paths), _DELETE_BATCH), at_once=_BATCHES_AT_ONCE)


def _remove_if_there(store: Store, path: str) -> None:
    remove = store.remove_directory if path.endswith("/") else store.delete
    with contextlib.suppress(FileNotFoundError):
        remove(path)


def _refuse_link(location: Location) -> None:
    if listing.is_link(location):
        raise path_error(NotADirectoryError, location.path, "Is a symbolic link")


def _without_slash(location: Location) -> Location:
    path = location.path.removesuffix("/")
    return location if not path or path.endswith(":/") else Location(location.store, path)
