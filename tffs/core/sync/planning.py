"""What a sync would copy and delete. All that it refuses is refused here, before any change."""

import errno
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tffs.core import tree
from tffs.core.read import Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Location
from tffs.core.sync import comparing
from tffs.core.sync.comparing import File
from tffs.core.sync.records import Record
from tffs.errors import path_error
from tffs.plugin import Stat, as_directory


class Copy(NamedTuple):
    name: str
    source: File
    target: Location
    old: File | None  # What the target holds now.


@dataclass
class Plan:
    """Names are relative to `target`. A directory's ends in "/"."""

    target: Location
    record: Record
    copies: list[Copy] = field(default_factory=list)
    new_directories: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # And pipes: replaced, not written through.
    in_the_way: dict[str, Stat] = field(default_factory=dict)  # Deleted before the copies.
    extra: dict[str, Stat] = field(default_factory=dict)  # Deleted after them.
    ambiguous: set[str] = field(default_factory=set)  # A disk may take one for another.


def plan_sync(
    tasks: TaskGroup,
    snapshots: Snapshots,
    source: Location,
    target: Location,
    select: tree.Filter,
    *,
    delete: bool,
) -> Plan:
    target.refuse_if_read_only()
    if not (source.path and target.path):
        raise path_error(FileNotFoundError, "")
    _refuse_nesting(source, target, _is_within, delete=delete)
    if delete:
        select.refuse_excludes_with_path(source.path)
        select.refuse_excludes_with_path(target.path)

    entries, existing = tasks.map(
        lambda top: _listing(tasks, top, select, follow_links=top is source), (source, target)
    )
    listed = partial(_is_listed_within, {source: entries, target: existing})
    _refuse_nesting(source, target, listed, delete=delete)
    if entries or (stat := source.stat(fresh=True)).is_dir:
        plan = _plan_tree(source, entries, target, existing, select, delete=delete)
        plan.copies = _differing(tasks, snapshots, plan.copies, plan.record)
        _check_changes(plan, source, entries, select)
    else:
        plan = _plan_file(source, stat, target, select)
        plan.copies = _differing(tasks, snapshots, plan.copies, plan.record)
    return plan


def _listing(
    tasks: TaskGroup, top: Location, select: tree.Filter, *, follow_links: bool
) -> list[Entry]:
    try:
        return tree.descendants(tasks, top, follow_links=follow_links, skip=select.excludes_all_in)
    except (FileNotFoundError, NotADirectoryError) as error:
        if error.filename not in (top.path, as_directory(top.path)):
            raise  # A part has just gone, and the rest must not pass for the whole.
        return []


def _plan_file(source: Location, stat: Stat, target: Location, select: tree.Filter) -> Plan:
    name = source.path.rpartition("/")[2]
    old = target.find(fresh=True)
    if target.path.endswith("/") or (old is not None and old.is_dir):
        target = target.child(name)
        old = target.find(fresh=True)
    if old is not None and old.is_dir:
        raise path_error(IsADirectoryError, target.path)
    plan = Plan(target, Record(source, target, [""]))
    if select(name):
        old_file = comparing.describe(target, old) if old else None
        plan.copies = [Copy("", comparing.describe(source, stat), target, old_file)]
    return plan


def _plan_tree(
    source: Location,
    entries: list[Entry],
    target: Location,
    existing: list[Entry],
    select: tree.Filter,
    *,
    delete: bool,
) -> Plan:
    selected = select.entries(entries)
    tree.check_entries(source, selected, target)
    if delete:
        _refuse_doubtful_source(source, entries, selected, select)
    if not existing and (top := target.find(fresh=True)) is not None and not top.is_dir:
        raise path_error(NotADirectoryError, target.path)

    on_disk = target.store.plugin.real_directories
    # A directory whose files are all left out is not an empty one.
    occupied = _parents(_spelled(entry, on_disk) for entry in entries)
    wanted = {
        name: entry for entry in selected if (name := _spelled(entry, on_disk)) not in occupied
    }
    present = {}
    for name, stat in existing:
        # A link to a directory counts as a file, so that nothing is written or deleted behind it.
        is_directory = stat.is_dir and not target.store.plugin.is_link(target.child(name).path)
        present[name + "/" * is_directory] = stat
    plan = Plan(target, Record(source, target, {name for name, _ in entries}))
    for spelled, (name, stat) in sorted(wanted.items()):
        if not stat.is_dir:
            place, old = target.child(spelled), present.get(spelled)
            file = comparing.describe(source.child(name), stat)
            old_file = comparing.describe(place, old, follow_link=False) if old else None
            plan.copies.append(Copy(name, file, place, old_file))

    if on_disk:
        plan.ambiguous = tree.ambiguous_names(wanted)
    directories = _parents(present) | present.keys()
    plan.new_directories = [name for name in wanted.keys() - directories if name.endswith("/")]
    if not entries and not existing and on_disk:
        plan.new_directories = [""]

    needed = _parents(wanted) | wanted.keys()
    kept = occupied | {_spelled(entry, on_disk) for entry in entries} if delete else needed
    _plan_deletes(plan, present, needed, kept, select if delete else None)
    return plan


def _plan_deletes(
    plan: Plan,
    present: dict[str, Stat],
    needed: set[str],
    kept: set[str],
    select: tree.Filter | None,
) -> None:
    """What is `present` in the target and not `kept` goes, if it is selected.

    Raises if something stays where the other kind, file or directory, is `needed`.
    """
    others = {name: stat for name, stat in present.items() if name not in kept}
    spared = {
        name
        for name, stat in others.items()
        if not (select and select(name) and select(as_directory(name) if stat.is_dir else name))
    }
    spared |= _parents(spared)
    for name, stat in sorted(others.items()):
        clashes = (_other_kind(each) for each in (name, *_parents([name])) if each not in kept)
        is_in_the_way = not needed.isdisjoint(clashes)
        if name not in spared:
            (plan.in_the_way if is_in_the_way else plan.extra)[name] = stat
        elif is_in_the_way:
            remedy = "the filters spare it" if select else "delete is not set"
            cause = f"It is in the way of a file or directory of the source, and {remedy}"
            raise path_error(FileExistsError, plan.target.child(name).path, cause)


def _differing(
    tasks: TaskGroup, snapshots: Snapshots, copies: list[Copy], record: Record
) -> list[Copy]:
    current, doubtful = set(), []
    for name, file, _, old in copies:
        if old is not None and old.stat.version and old.stat.size == file.stat.size:
            if record.has(name, file, old) or comparing.have_same_stored_checksum(file, old):
                current.add(name)
            else:
                doubtful.append((name, file, old))

    def compare(group: TaskGroup, pair: tuple[str, File, File]) -> None:
        name, file, old = pair
        if not file.stat.size or comparing.have_same_checksum(group, snapshots, file, old):
            current.add(name)
            record.add(name, file, old)

    to_read = [copy.source for copy in copies if copy.name not in current]
    comparing.wait_for_clock_tick(to_read + [old for _, _, old in doubtful])
    tasks.run_all(compare, doubtful, at_once=os.cpu_count())
    return [copy for copy in copies if copy.name not in current]


def _check_changes(plan: Plan, source: Location, entries: list[Entry], select: tree.Filter) -> None:
    """These cost a request or a call for each file, which a sync with nothing to do is spared."""
    target, is_link = plan.target, plan.target.store.plugin.is_link
    replaced = {copy.target: copy.old.stat for copy in plan.copies if copy.old is not None}
    if target.store.plugin.real_directories:
        plan.links = [place.path for place, old in replaced.items() if not old.version]
    lost = [*replaced, *map(target.child, (*plan.in_the_way, *plan.extra))]
    if plan.copies and select(""):
        tree.refuse_bytes_in_markers(source)
    if lost and source.store is target.store:
        sources = {source.child(name).name for name, _ in entries}
        for place in lost:
            if place.name in sources and not is_link(place.path):
                cause = "The sync would replace or delete a file of its own source"
                raise OSError(errno.EINVAL, cause, source.path, None, place.path)


def _refuse_nesting(
    source: Location,
    target: Location,
    is_within: Callable[[Location, Location], bool],
    *,
    delete: bool,
) -> None:
    if is_within(target, source):
        cause = "The target is the source, or lies inside it"
    elif delete and is_within(source, target):
        cause = "Refusing to delete in a target that holds the source"
    else:
        return
    raise OSError(errno.EINVAL, cause, source.path, None, target.path)


def _is_within(inner: Location, outer: Location) -> bool:
    if inner.store is not outer.store:
        return False
    if inner.store.scheme == "file" and os.path.exists(outer.path):
        # Mounts, links and disks that ignore case all give one directory several names.
        paths = Path(os.path.abspath(inner.path)), Path(os.path.realpath(inner.path))
        above = (each for path in paths for each in (path, *path.parents))
        return any(os.path.exists(each) and each.samefile(outer.path) for each in above)
    return as_directory(inner.name[1]).startswith(as_directory(outer.name[1]))


def _is_listed_within(
    listings: dict[Location, list[Entry]], inner: Location, outer: Location
) -> bool:
    """Whether `outer` lists the very files of `inner`, below a directory that ends `inner`'s path.

    Only this shows that `az://box` is `abfs://box` or `az://box@account`, which depends on the
    credentials. It is not for disks and S3, where a link or a copy has its original's version.
    """
    if {inner.store.scheme, outer.store.scheme} & {"file", "s3"}:
        return False
    stats, parts = dict(listings[outer]), inner.path.removesuffix("/").split("/")
    return any(
        stat.version and stats.get(f"{below}/{name}") == stat
        for below in ("/".join(parts[start:]) for start in range(2, len(parts)))
        for name, stat in listings[inner]
    )


def _refuse_doubtful_source(
    source: Location, entries: list[Entry], selected: list[Entry], select: tree.Filter
) -> None:
    """A wrong path or a missing mount must not empty the target."""
    if all(stat.is_dir for _, stat in selected):
        lack = "no files" if select.selects_all else "no files that the filters select"
        raise OSError(errno.EINVAL, f"Refusing to delete, as the source has {lack}", source.path)
    for name, stat in entries:
        if not (stat.is_dir or stat.version or select.excludes_all_in(name)):
            tree.refuse_special_file(source.child(name), stat)  # It may stand for a directory.


def _spelled(entry: Entry, on_disk: bool) -> str:
    """The name in the target. On a disk, the keys `a//b` and `./a/b` are both `a/b`."""
    name, stat = entry
    if on_disk:
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
    return name + "/" if stat.is_dir else name


def _parents(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while (name := name[: name.rfind("/", 0, -1) + 1]) and name not in found:
            found.add(name)
    return found


def _other_kind(name: str) -> str:
    return name[:-1] if name.endswith("/") else name + "/"
