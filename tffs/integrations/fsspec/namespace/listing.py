"""Stats and listings, in which the folders that this process made count as directories."""

from collections.abc import Callable, Iterator
from typing import Any

from tffs.core import tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Location
from tffs.integrations.fsspec.namespace import made_folders
from tffs.plugin import DIRECTORY, Stat

Info = dict[str, Any]

# `walk` lists one directory at a time, so it tries a flat listing once it has met more than this.
_FEW_DIRECTORIES = 2


def describe(name: str, stat: Stat) -> Info:
    info = {"name": name, "size": stat.size, "type": "directory" if stat.is_dir else "file"}
    if not stat.is_dir:
        info["ETag"] = stat.version
    if stat.mtime_ns or not stat.is_dir:
        info["mtime"] = stat.mtime_ns / 1e9
    return info


def stat_of(location: Location, *, fresh: bool = False) -> Stat:
    try:
        return location.stat(fresh=fresh)
    except FileNotFoundError:
        if made_folders.has(location):
            return DIRECTORY
        raise


def find_stat(location: Location) -> Stat | None:
    return location.find() or (DIRECTORY if made_folders.has(location) else None)


def is_stored_directory(location: Location) -> bool:
    """Whether the store itself has this directory. A folder that was only made does not count."""
    stat = location.find()
    return stat is not None and stat.is_dir


def list_directory(location: Location) -> dict[str, Stat]:
    try:
        stored = tree.list_directory(location)
    except FileNotFoundError:
        if not made_folders.has(location):
            raise
        stored = {}
    made = list(made_folders.below(location, 1))
    return tree.by_name([*stored.items(), *made]) if made else stored


def find(
    tasks: TaskGroup, top: Location, name: str, maxdepth: int | None, withdirs: bool, prefix: str
) -> dict[str, Stat]:
    """`top`, which is called `name`, and all below it whose relative name starts with `prefix`."""
    check_depth(maxdepth)
    entries = _list_tree(tasks, top, maxdepth, prefix)
    found = {f"{name}/{inside}": stat for inside, stat in entries if not stat.is_dir}
    if withdirs:
        made = made_folders.below(top, maxdepth)
        entries += [entry for entry in made if entry[0].startswith(prefix)]
        directories = {above[:-1]: DIRECTORY for above in tree.by_directory(entries)}
        directories |= {inside: stat for inside, stat in entries if stat.is_dir}
        for inside, stat in directories.items():
            if inside and not inside.endswith("/"):
                found.setdefault(f"{name}/{inside}", stat)
    if entries and not top.store.plugin.real_directories:
        own: Stat | None = DIRECTORY
    else:
        own = None if prefix else find_stat(top)
    if own is not None and (withdirs or not own.is_dir):
        found[name] = own
    return found


def walk(
    top: Location,
    name: str,
    describe: Callable[[str, Stat], Info],
    maxdepth: int | None,
    topdown: bool,
    on_error: Any,
    detail: bool,
) -> Iterator[tuple[str, Any, Any]]:
    """The steps of fsspec's `walk` through `top`, which is called `name`."""
    check_depth(maxdepth)
    flat, directories_met = tree.FlatListing(top), 0
    levels: dict[str, list[Entry]] = {}

    def children(folder: Location, inside: str) -> dict[str, Stat]:
        is_wide = directories_met > _FEW_DIRECTORIES
        if is_wide and not levels and flat.read_instead_of(directories_met):
            levels.update(tree.by_directory(flat.entries))
        if inside in levels:
            return tree.by_name([*levels[inside], *made_folders.below(folder, 1)])
        return list_directory(folder)

    def visit(folder: Location, path: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
        nonlocal directories_met
        try:
            found = children(folder, f"{path}/"[len(name) + 1 :])
        except NotADirectoryError:
            found = {"": folder.stat()}  # fsspec walks a file as a directory with one empty name.
        except OSError as error:
            _report(error, on_error)
            return
        directories: Any = {}
        files: Any = {}
        for child, stat in found.items():
            info = describe(f"{path}/{child}" if child else path, stat)
            (directories if stat.is_dir else files)[child] = info
        if not detail:
            directories, files = list(directories), list(files)
        if topdown:
            yield path, directories, files
        if depth != maxdepth:
            directories_met += len(directories)
            for child in directories:
                yield from visit(folder.child(child), f"{path}/{child}", depth + 1)
        if not topdown:
            yield path, directories, files

    return visit(top, name, 1)


def check_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise ValueError("maxdepth must be at least 1")


def _list_tree(tasks: TaskGroup, top: Location, depth: int | None, prefix: str) -> list[Entry]:
    """What is stored below `top`, down to `depth` levels. Empty if `top` is no directory."""
    if depth is None:
        try:
            return tree.descendants(tasks, top, prefix)
        except (FileNotFoundError, NotADirectoryError):
            if top.store.plugin.real_directories and is_stored_directory(top):
                raise  # Something further down vanished, so the rest was not listed.
            return []

    def children(above: str) -> list[Entry]:
        try:
            entries = tree.children(top.child(above), "" if above else prefix)
            return [(above + name, stat) for name, stat in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []

    flat = tree.FlatListing(top, prefix)
    found: list[Entry] = []
    directories = [""]
    for _ in range(depth):
        if len(directories) > tree.REQUESTS_PER_PAGE and flat.read_instead_of(len(directories)):
            return [
                (above + name, stat)
                for above, entries in tree.by_directory(flat.entries).items()
                if above.count("/") < depth
                for name, stat in entries
            ]
        level = [entry for entries in tasks.map(children, directories) for entry in entries]
        found += level
        directories = [
            f"{name}/" for name, stat in level if stat.is_dir and not tree.is_link(top.child(name))
        ]
        if not directories:
            break
    return found


def _report(error: OSError, on_error: Any) -> None:
    if callable(on_error):
        on_error(error)
    elif on_error == "raise":
        raise error
    elif on_error is None and not isinstance(error, FileNotFoundError):
        error.add_note('To leave out what cannot be listed, pass on_error="omit".')
        raise error
