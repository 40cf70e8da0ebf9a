"""Making and removing files and directories."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence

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
    store, path = location
    if not store.plugin.is_link(path) and location.stat(fresh=True).is_dir:
        raise path_error(IsADirectoryError, path)
    store.delete(path)


def remove_directory(location: Location) -> None:
    location.refuse_if_read_only()
    store, path = location
    _refuse_link(location)
    if next(listing.children(location), None) is not None:
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
    listing.require_directory(location)
    store.remove_directory(path)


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
    """Remove a directory and the listed things in it, and nothing that has come since.

    `progress` hears the number of files in each batch that a remote store has deleted.
    """
    store = top.store
    files, directories = [], []
    for name, stat in entries:
        path = top.child(name).path
        if stat.is_dir and not store.plugin.is_link(path):
            directories.append(path + "/")
        else:
            files.append(path)
    try:
        remove_files(tasks, top, files, progress)
        remove_directories(tasks, top, directories)
        _remove_if_there(store.remove_directory, top.path)
    finally:
        store.invalidate_tree(top.path)


def remove_files(
    tasks: TaskGroup, top: Location, paths: Sequence[str], progress: Progress = no_progress
) -> None:
    """Delete files of `top`'s store in batches."""
    top.refuse_if_read_only()
    _remove_in_batches(tasks, top.store, top.store.delete, paths, progress)


def remove_directories(tasks: TaskGroup, top: Location, paths: Sequence[str]) -> None:
    """Remove directories of `top`'s store that hold only each other. Each path ends in "/"."""
    store = top.store
    if store.plugin.real_directories:
        for path in sorted(paths, reverse=True):  # Children go before their parents.
            _remove_if_there(store.remove_directory, path)
    else:
        _remove_in_batches(tasks, store, store.remove_directory, paths, no_progress)


def _remove_in_batches(
    tasks: TaskGroup,
    store: Store,
    remove_one: Callable[[str], None],
    paths: Sequence[str],
    progress: Progress,
) -> None:
    def remove_batch(group: TaskGroup, start: int) -> None:
        batch = paths[start : start + _DELETE_BATCH]
        try:
            store.delete_many(batch)
        except UnsupportedError:
            group.run_all(lambda _, path: _remove_if_there(remove_one, path), batch)
        progress(len(batch))

    if store.is_local:  # Threads only slow a local disk.
        for path in paths:
            _remove_if_there(remove_one, path)
    else:
        tasks.run_all(remove_batch, range(0, len(paths), _DELETE_BATCH), at_once=_BATCHES_AT_ONCE)


def _remove_if_there(remove: Callable[[str], None], path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        remove(path)


def _refuse_link(location: Location) -> None:
    if location.store.plugin.is_link(location.path):
        raise path_error(NotADirectoryError, location.path, "Is a symbolic link")


def _without_slash(location: Location) -> Location:
    path = location.path.removesuffix("/")
    return location if not path or path.endswith(":/") else Location(location.store, path)
