"""`rm`: deleting files in batches, and the directories that held them."""

import contextlib
from collections import defaultdict
from typing import Any

from fsspec import AbstractFileSystem

from tffs.core import tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import Locate, Location, Store
from tffs.errors import path_error
from tffs.integrations.fsspec.namespace import directories, made_folders, patterns


def remove_file(location: Location, *, missing_ok: bool) -> None:
    try:
        tree.remove_file(location)
    except FileNotFoundError:
        directories.require_bucket(location)
        if not missing_ok:
            raise


def remove(
    tasks: TaskGroup,
    fs: AbstractFileSystem,
    locate: Locate,
    paths: list[Any],
    recursive: bool,
    maxdepth: int | None,
    missing_ok: bool,
) -> None:
    """Remove what paths and patterns stand for. With `maxdepth`, only emptied directories go."""
    whole_trees = recursive and maxdepth is None
    try:
        names = list(patterns.expand(fs, paths, recursive and not whole_trees, maxdepth))
    except FileNotFoundError:
        names = []
    given, matches = list(map(locate, paths)), list(map(locate, names))
    files, folders = _files_and_folders(tasks, matches)
    in_use = {location.root() for location in files + folders}
    for root in {location.root() for location in given} - in_use:
        directories.require_bucket(root)
    if given and not in_use and not missing_ok:
        raise path_error(FileNotFoundError, given[0].path)
    if not recursive and (named := set(folders).intersection(given)):
        raise path_error(
            IsADirectoryError, min(each.path for each in named), "Needs recursive=True"
        )
    by_store: dict[Store, list[Location]] = defaultdict(list)
    for file in files:
        by_store[file.store].append(file)
    for group in by_store.values():
        tree.remove_files(tasks, group[0], [file.path for file in group])
    if whole_trees:
        # A lone file may hide a prefix of the same name.
        for top in matches if len(matches) == 1 else folders:
            with contextlib.suppress(FileNotFoundError):  # It may have been in an earlier tree.
                tree.remove_tree(tasks, top)
            made_folders.forget(top)
    elif recursive:
        directories.remove_if_empty(folders)


def _files_and_folders(
    tasks: TaskGroup, locations: list[Location]
) -> tuple[list[Location], list[Location]]:
    """Sort the locations that exist by kind. A link counts as a file, wherever it leads."""
    links = {location for location in locations if tree.is_link(location)}
    others = [location for location in locations if location not in links]
    files = list(links)
    folders: list[Location] = []
    for location, stat in zip(others, tree.find_many(tasks, others), strict=True):
        if stat is not None:
            (folders if stat.is_dir else files).append(location)
        elif made_folders.has(location):
            folders.append(location)
    return files, folders
