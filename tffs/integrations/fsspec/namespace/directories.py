"""Making directories, and removing empty ones."""

import contextlib
import errno
import os
from collections.abc import Iterable

from tffs.core import tree
from tffs.core.store import Location
from tffs.errors import path_error
from tffs.integrations.fsspec.namespace import made_folders


def make(location: Location, *, parents: bool = True, exist_ok: bool = True) -> None:
    """Make a directory. On an object store this writes nothing, and makes no bucket."""
    if location.store.plugin.real_directories:
        tree.make_directory(location, parents=parents, exist_ok=exist_ok)
    elif location.parent() is None:
        require_bucket(location)


def remove(location: Location) -> None:
    if made_folders.has_inside(location):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), location.path)
    try:
        tree.remove_directory(location)
    except FileNotFoundError:
        if not made_folders.has(location):
            raise
    made_folders.forget(location)


def remove_if_empty(locations: Iterable[Location]) -> None:
    """Remove the empty ones of these directories, children before their parents."""
    for location in sorted(locations, key=lambda location: location.path, reverse=True):
        try:
            remove(location)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


def require_bucket(location: Location) -> None:
    if location.store.scheme == "s3":
        with contextlib.suppress(PermissionError):  # Other calls do not need the right to list.
            if location.root().find() is None:
                raise path_error(FileNotFoundError, location.path, "The bucket does not exist")
