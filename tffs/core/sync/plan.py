"""What a sync would copy and delete. Every refusal comes from here, before anything changes."""

import os
from functools import partial
from typing import NamedTuple

from tffs.core import tree
from tffs.core.read import Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Location
from tffs.core.sync import checks, comparing
from tffs.core.sync.comparing import File
from tffs.core.sync.records import SyncRecord
from tffs.errors import path_error
from tffs.plugin import DIRECTORY, Condition, Stat, as_directory

Deletions = list[tuple[Location, Stat]]


class FilePair(NamedTuple):
    name: str  # In the source, and in the record.
    source: File
    old: File | None  # What the target holds.


class SyncPlan(NamedTuple):
    changes: tree.TransferPlan
    pairs: dict[Location, FilePair]  # The files to copy, by target, in order.
    record: SyncRecord


def plan_sync(
    tasks: TaskGroup,
    snapshots: Snapshots,
    source: Location,
    target: Location,
    select: tree.Filter,
    *,
    delete: bool,
) -> SyncPlan:
    """Links in the source are followed. Links in the target are replaced, and never followed.

    Empty directories are kept. A file in place of a directory is an error without `delete`.
    """
    target.refuse_if_read_only()
    if not (source.path and target.path):
        raise path_error(FileNotFoundError, "")
    checks.refuse_nesting(source, target, checks.holds_by_path, delete=delete)
    if delete:
        select.refuse_excludes_with_path(source.path)
        select.refuse_excludes_with_path(target.path)
    entries, existing = tasks.map(
        lambda top: _list(tasks, top, select, follow_links=top is source), (source, target)
    )
    holds = partial(checks.holds_by_listing, {source: entries, target: existing})
    checks.refuse_nesting(source, target, holds, delete=delete)
    if entries or (stat := source.stat(fresh=True)).is_dir:
        return _plan_tree(tasks, snapshots, source, entries, target, existing, select, delete)
    return _plan_file(tasks, snapshots, source, stat, target, select)


def _list(
    tasks: TaskGroup, top: Location, select: tree.Filter, *, follow_links: bool
) -> list[Entry]:
    try:
        return tree.descendants(tasks, top, follow_links=follow_links, skip=select.excludes_all_in)
    except (FileNotFoundError, NotADirectoryError) as error:
        if error.filename not in (top.path, as_directory(top.path)):
            raise  # A subdirectory has just gone, so the listing is not complete.
        return []


def _plan_file(
    tasks: TaskGroup,
    snapshots: Snapshots,
    source: Location,
    stat: Stat,
    target: Location,
    select: tree.Filter,
) -> SyncPlan:
    name = source.path.rpartition("/")[2]
    old = target.find(fresh=True)
    if target.path.endswith("/") or (old is not None and old.is_dir):
        target = target.child(name)
        old = target.find(fresh=True)
    if old is not None and old.is_dir:
        raise path_error(IsADirectoryError, target.path)
    record = SyncRecord(source, target, [""])
    old_file = comparing.describe(target, old) if old else None
    pair = FilePair("", comparing.describe(source, stat), old_file)
    pairs = _differing(tasks, snapshots, {target: pair} if select(name) else {}, record)
    transfers = [tree.FileTransfer(source, stat, target) for _ in pairs]
    return SyncPlan(tree.TransferPlan(transfers), pairs, record)


def _plan_tree(
    tasks: TaskGroup,
    snapshots: Snapshots,
    source: Location,
    entries: list[Entry],
    target: Location,
    existing: list[Entry],
    select: tree.Filter,
    delete: bool,
) -> SyncPlan:
    """Here names are spelled as in the target, and a directory's ends in "/"."""
    selected = select.entries(entries)
    tree.check_entries(source, selected, target)
    if delete:
        checks.refuse_doubtful_source(source, entries, selected, select)
    if not existing and (top := target.find(fresh=True)) is not None and not top.is_dir:
        raise path_error(NotADirectoryError, target.path)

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
    needed = tree.parents(wanted) | wanted.keys()
    kept = occupied | in_source if delete else needed
    first, last = _deletions(target, present, needed, kept, select if delete else None)

    pairs, transfers = {}, []
    present_directories = tree.parents(present) | present.keys()
    for spelling, (name, stat) in sorted(wanted.items()):
        place = target.child(spelling)
        if not stat.is_dir:
            old = present.get(spelling)
            old_file = comparing.describe(place, old, follow_link=False) if old else None
            pairs[place] = FilePair(name, comparing.describe(source.child(name), stat), old_file)
        elif spelling not in present_directories:
            transfers.append(tree.FileTransfer(source.child(name), stat, place))
    if on_disk and not (entries or existing):
        transfers.append(tree.FileTransfer(source, DIRECTORY, target.child("")))
    record = SyncRecord(source, target, {name for name, _ in entries})
    pairs = _differing(tasks, snapshots, pairs, record)

    # What follows costs a request, or a call for each file. A sync with nothing to do skips it.
    if pairs and select(""):
        tree.refuse_bytes_in_markers(source)
    only_new = set(map(target.child, tree.confusable_names(target, wanted) if pairs else ()))
    lost = [place for place, _ in first + last]
    for place, (_, file, old_file) in pairs.items():
        condition = Condition(must_be_absent=place in only_new)
        transfers.append(tree.FileTransfer(file.location, file.stat, place, condition))
        if old_file is not None:
            lost.append(place)
            if on_disk and not old_file.stat.version:  # A write would go through a link or pipe.
                first.append((place, old_file.stat))
    if source.store is target.store:
        sources = (source.child(name) for name, _ in entries)
        tree.check_overlap(sources, [place for place in lost if not tree.is_link(place)])
    changes = tree.TransferPlan(transfers, delete_first=first, delete_last=last)
    return SyncPlan(changes, pairs, record)


def _deletions(
    target: Location,
    present: dict[str, Stat],
    needed: set[str],
    kept: set[str],
    select: tree.Filter | None,
) -> tuple[Deletions, Deletions]:
    """The selected names that are `present` and not `kept`: those in the way, and the rest.

    A name is in the way if the other kind, file or directory, is `needed` there. It is an error if
    such a name must stay. With no `select`, all must stay.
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


def _differing(
    tasks: TaskGroup, snapshots: Snapshots, pairs: dict[Location, FilePair], record: SyncRecord
) -> dict[Location, FilePair]:
    """Leave out the pairs that the record or a checksum shows to be equal."""
    equal, doubtful = set(), []
    for name, file, old in pairs.values():
        if old is not None and old.stat.version and old.stat.size == file.stat.size:
            if record.has(name, file, old) or comparing.have_same_stored_checksum(file, old):
                equal.add(name)
            else:
                doubtful.append((name, file, old))

    def compare(group: TaskGroup, pair: tuple[str, File, File]) -> None:
        name, file, old = pair
        if not file.stat.size or comparing.have_same_checksum(group, snapshots, file, old):
            equal.add(name)
            record.add(name, file, old)

    to_read = [pair.source for pair in pairs.values() if pair.name not in equal]
    comparing.wait_for_clock_tick(to_read + [old for _, _, old in doubtful])
    tasks.run_all(compare, doubtful, at_once=os.cpu_count())
    return {target: pair for target, pair in pairs.items() if pair.name not in equal}


def _other_kind(name: str) -> str:
    return name[:-1] if name.endswith("/") else name + "/"
