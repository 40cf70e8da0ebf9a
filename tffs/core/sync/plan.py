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
from tffs.core.sync.match import FilePair, TreeMatch, match_trees
from tffs.core.sync.records import SyncRecord
from tffs.errors import is_about, path_error
from tffs.plugin import Condition, Stat, as_directory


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
    if not entries and not (stat := source.stat(fresh=True)).is_dir:
        return _plan_file(tasks, snapshots, source, stat, target, select)

    selected = select.entries(entries)
    tree.check_entries(source, selected, target)
    if delete:
        checks.refuse_doubtful_source(source, entries, selected, select)
    if not existing and (top := target.find(fresh=True)) is not None and not top.is_dir:
        raise path_error(NotADirectoryError, target.path)
    match = match_trees(source, entries, selected, target, existing, select if delete else None)
    record = SyncRecord(source, target, {name for name, _ in entries})
    pairs = _differing(tasks, snapshots, match.pairs, record)
    pairs = _with_their_indexes(match.pairs, pairs)
    if pairs and select(""):  # This takes a request, which a sync with nothing to do is spared.
        tree.refuse_bytes_in_markers(source)
    return SyncPlan(_changes(source, entries, target, match, pairs), pairs, record)


def _list(
    tasks: TaskGroup, top: Location, select: tree.Filter, *, follow_links: bool
) -> list[Entry]:
    try:
        return tree.descendants(tasks, top, follow_links=follow_links, skip=select.excludes_all_in)
    except (FileNotFoundError, NotADirectoryError) as error:
        if not (is_about(error, top.path) or is_about(error, as_directory(top.path))):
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


def _changes(
    source: Location,
    entries: list[Entry],
    target: Location,
    match: TreeMatch,
    pairs: dict[Location, FilePair],
) -> tree.TransferPlan:
    """The checked plan that copies `pairs`, and makes and deletes what `match` says."""
    only_new = set(map(target.child, tree.confusable_names(target, match.names) if pairs else ()))
    transfers = [
        tree.FileTransfer(file.location, file.stat, place, Condition(place in only_new))
        for place, (_, file, _) in pairs.items()
    ]
    replaced = [(place, pair.old.stat) for place, pair in pairs.items() if pair.old is not None]
    if source.store is target.store:
        lost = [place for place, _ in replaced + match.in_the_way + match.extra]
        sources = (source.child(name) for name, _ in entries)
        tree.check_overlap(sources, [place for place in lost if not tree.is_link(place)])
    # A link or pipe in the target is deleted first, or the copy would be written through it.
    on_disk = target.store.plugin.real_directories
    links = [(place, stat) for place, stat in replaced if on_disk and not stat.version]
    return tree.TransferPlan(
        (*match.new_directories, *transfers),
        delete_first=(*links, *match.in_the_way),
        delete_last=tuple(match.extra),
    )


def _with_their_indexes(
    every: dict[Location, FilePair], differing: dict[Location, FilePair]
) -> dict[Location, FilePair]:
    """Two models of one shape have equal indexes. The runner withdraws only one that it copies."""
    replaced = [place for place, pair in differing.items() if pair.old is not None]
    covered = tree.covered_files(every, replaced) if len(replaced) > 1 else {}
    return {
        place: pair
        for place, pair in every.items()
        if place in differing or len(covered.get(place, ())) > 1
    }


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
        comparing.expose_mapped_writes(file)
        comparing.expose_mapped_writes(old)
        if not file.stat.size or comparing.have_same_checksum(group, snapshots, file, old):
            equal.add(name)
            record.add(name, file, old)

    to_read = [pair.source for pair in pairs.values() if pair.name not in equal]
    comparing.wait_for_clock_tick(to_read + [old for _, _, old in doubtful])
    tasks.run_all(compare, doubtful, at_once=os.cpu_count())
    return {target: pair for target, pair in pairs.items() if pair.name not in equal}
