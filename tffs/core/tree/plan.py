"""The plan of a copy, move or sync: a plain value that says what goes where."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tffs.core.store import Entry, Location
from tffs.core.tree import checks, listing
from tffs.plugin import DIRECTORY, Condition, Stat, as_directory


class FileTransfer(NamedTuple):
    """One file and its new name. If `stat` is a directory's, only the directory itself is made."""

    source: Location
    stat: Stat
    target: Location
    condition: Condition = Condition()
    stage: int = 0  # It starts once every transfer of a lower stage has ended.
    fetched: memoryview | OSError | None = None  # What came of reading that version ahead.


@dataclass(frozen=True)
class TransferPlan:
    """All that `run_plan` will do. Deletions are in one store, and a directory's ends in "/"."""

    transfers: Sequence[FileTransfer]
    move: bool = False  # Whether each source is deleted once its copy is whole.
    folder_markers: bool = True  # Whether directories are made on object stores too.
    is_deferred: bool = False  # Whether the copies appear only later, so that no index may go yet.
    delete_first: Sequence[tuple[Location, Stat]] = ()
    delete_last: Sequence[tuple[Location, Stat]] = ()


def plan_tree(
    source: Location,
    entries: Sequence[Entry],
    target: Location,
    *,
    overwrite: bool = True,
    move: bool = False,
) -> TransferPlan:
    """The checked plan that takes the listed files and empty directories of a tree to `target`."""
    if not (move and source.store.plugin.real_directories):  # There, links move as they are.
        checks.check_entries(source, entries, target)
    occupied = listing.parents(name + "/" * stat.is_dir for name, stat in entries)
    files = {name: stat for name, stat in entries if not stat.is_dir}
    directories = {name + "/" for name, stat in entries if stat.is_dir} - occupied
    condition = Condition(must_be_absent=not overwrite)
    transfers = (
        FileTransfer(source.child(name), stat, target.child(name), condition)
        for name, stat in (dict.fromkeys(sorted(directories), DIRECTORY) | files).items()
    )
    plan = TransferPlan(tuple(transfers), move=move)
    check_plan(plan)
    return plan


def check_plan(plan: TransferPlan, *, inside: Location | None = None) -> None:
    """Raise, with no request, if the plan would destroy a source or lose a file.

    With `inside`, a directory on a disk, the targets must also fit in that directory.
    """
    if inside is not None and inside.store.plugin.real_directories:
        start = as_directory(inside.path)
        below = (each for each in plan.transfers if each.target.path.startswith(start))
        checks.check_disk_names(
            inside, [(each.target.path.removeprefix(start), each.stat) for each in below]
        )
    if plan.move:
        checks.check_moves([(each.source, each.target) for each in plan.transfers])
        return
    replaced = [
        each.target
        for each in plan.transfers
        if each.source.store is each.target.store
        and not (each.stat.is_dir or each.condition.must_be_absent or each.source == each.target)
    ]
    checks.check_overlap((each.source for each in plan.transfers), replaced)


def guard_confusable(transfers: Sequence[FileTransfer]) -> Sequence[FileTransfer]:
    """Make the second of two files fail, if the disk takes their targets for one."""
    files = [each.target for each in transfers if not each.stat.is_dir]
    if len(files) < 2:
        return transfers
    only_new = confusable_names(Location(files[0].store, ""), [file.path for file in files])
    return [
        each._replace(condition=Condition(must_be_absent=True))
        if each.target.path in only_new
        else each
        for each in transfers
    ]


def confusable_names(top: Location, names: Collection[str]) -> set[str]:
    """The names that must not replace a file, because the disk may take them for one another.

    Some disks ignore case or Unicode form. A name that has a file of its own in `top` is safe.
    """
    if not top.store.plugin.real_directories:
        return set()
    import unicodedata  # Too slow an import for every read.

    alike = _repeated((name, unicodedata.normalize("NFD", name).casefold()) for name in names)
    present = {name: stat for name in alike if (stat := top.child(name).find(fresh=True))}
    return alike - present.keys() | _repeated(present.items())


def _repeated(pairs: Iterable[tuple[str, object]]) -> set[str]:
    """The names whose value another name has too."""
    values = dict(pairs)
    counts = Counter(values.values())
    return {name for name, value in values.items() if counts[value] > 1}
