"""Matches the listings of two trees by name.

Names here are spelled as in the target, and a directory's ends in "/".
"""

from typing import NamedTuple

from tffs.core import tree
from tffs.core.store import Entry, Location
from tffs.core.sync.comparing import File, describe
from tffs.errors import path_error
from tffs.plugin import DIRECTORY, Stat, as_directory

Deletions = list[tuple[Location, Stat]]


class FilePair(NamedTuple):
    name: str  # As the source and the record spell it.
    source: File
    old: File | None  # What the target holds.


class TreeMatch(NamedTuple):
    names: list[str]  # Of the selected files and empty directories.
    pairs: dict[Location, FilePair]  # Every selected file, by target, in order.
    new_directories: list[tree.FileTransfer]
    in_the_way: Deletions  # Files where the source has a directory, and the reverse.
    extra: Deletions


def match_trees(
    source: Location,
    entries: list[Entry],
    selected: list[Entry],
    target: Location,
    existing: list[Entry],
    deletable: tree.Filter | None,
) -> TreeMatch:
    """`deletable` selects what may be deleted from the target. With None, nothing may."""
    on_disk = target.store.plugin.real_directories

    def spelled(name: str, stat: Stat) -> str:
        return (tree.disk_spelling(name) if on_disk else name) + "/" * stat.is_dir

    in_source = {spelled(*entry) for entry in entries}
    occupied = tree.parents(in_source)  # A directory is not empty just because of the filter.
    wanted = {name: entry for entry in selected if (name := spelled(*entry)) not in occupied}
    # A link to a directory counts as a file, so that nothing is written or deleted behind it.
    present = {
        name + "/" if stat.is_dir and not tree.is_link(target.child(name)) else name: stat
        for name, stat in existing
    }
    present_directories = tree.parents(present) | present.keys()
    pairs, new_directories = {}, []
    for spelling, (name, stat) in sorted(wanted.items()):
        place = target.child(spelling)
        if not stat.is_dir:
            old = present.get(spelling)
            old_file = describe(place, old, follow_link=False) if old else None
            pairs[place] = FilePair(name, describe(source.child(name), stat), old_file)
        elif spelling not in present_directories:
            new_directories.append(tree.FileTransfer(source.child(name), stat, place))
    if on_disk and not (entries or existing):
        new_directories.append(tree.FileTransfer(source, DIRECTORY, target.child("")))

    needed = tree.parents(wanted) | wanted.keys()
    kept = occupied | in_source if deletable else needed
    in_the_way, extra = _deletions(target, present, needed, kept, deletable)
    return TreeMatch(list(wanted), pairs, new_directories, in_the_way, extra)


def _deletions(
    target: Location,
    present: dict[str, Stat],
    needed: set[str],
    kept: set[str],
    select: tree.Filter | None,
) -> tuple[Deletions, Deletions]:
    """The selected names that are `present` and not `kept`: those in the way, and the rest.

    A name is in the way if the other kind, file or directory, is `needed` there. It is an error if
    such a name is not selected.
    """
    others = {name: stat for name, stat in present.items() if name not in kept}
    spared = {
        name
        for name, stat in others.items()
        if not (select and select(name) and select(as_directory(name) if stat.is_dir else name))
    }
    spared |= tree.parents(spared)
    in_the_way: Deletions = []
    extra: Deletions = []
    for name, stat in sorted(others.items()):
        leaving = {name, *tree.parents([name])} - kept
        is_in_the_way = not needed.isdisjoint(map(_other_kind, leaving))
        if name not in spared:
            (in_the_way if is_in_the_way else extra).append((target.child(name), stat))
        elif is_in_the_way:
            remedy = "the filters spare it" if select else "delete is not set"
            cause = f"It is in the way of a file or directory of the source, and {remedy}"
            raise path_error(FileExistsError, target.child(name).path, cause)
    return in_the_way, extra


def _other_kind(name: str) -> str:
    return name[:-1] if name.endswith("/") else name + "/"
