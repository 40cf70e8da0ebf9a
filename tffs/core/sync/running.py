"""Carries out a plan. Extra files are deleted last, and only if every copy has succeeded."""

from collections.abc import Mapping
from dataclasses import dataclass

from tffs.core import tree
from tffs.core.runtime import Progress, TaskGroup, no_progress
from tffs.core.store import Location
from tffs.core.sync import comparing
from tffs.core.sync.planning import Copy, Plan
from tffs.errors import FileChangedError
from tffs.plugin import Condition, Stat


@dataclass(frozen=True)
class SyncResult:
    """The files that were written and deleted, as sorted paths in the target."""

    copied: list[str]
    deleted: list[str]
    bytes_copied: int


def dry_run_result(plan: Plan) -> SyncResult:
    return SyncResult(
        [copy.target.path for copy in plan.copies],
        sorted(_files(plan.target, plan.in_the_way | plan.extra)),
        sum(copy.source.stat.size for copy in plan.copies),
    )


def run_sync(
    tasks: TaskGroup, copier: tree.Copier, plan: Plan, progress: Progress = no_progress
) -> SyncResult:
    target, record = plan.target, plan.record
    sizes: list[int] = []
    failures: list[OSError] = []

    def copy_one(group: TaskGroup, copy: Copy) -> None:
        location, stat, _ = copy.source
        condition = Condition(must_be_absent=copy.old is None and copy.name in plan.ambiguous)
        try:
            read, written = copier.copy_file(
                group, location, stat, copy.target, condition, progress
            )
        except (FileChangedError, FileNotFoundError) as error:
            if error.filename != location.path:
                raise
            failures.append(error)  # One busy log must not keep a checkpoint from being copied.
            return
        sizes.append(read.size)
        new = comparing.describe(copy.target, written)
        if read == stat and not new.has_coarse_times:
            record.add(copy.name, copy.source, new)
        record.save_if_due()

    try:
        tree.remove_files(tasks, target, plan.links)
        deleted = _delete(tasks, target, plan.in_the_way)
        tasks.run_all(
            lambda _, name: target.store.make_directory(target.child(name).path),
            plan.new_directories,
        )
        copier.run_by_size(tasks, copy_one, ((copy, copy.source.stat.size) for copy in plan.copies))
    finally:
        record.save()
    if failures:
        raise failures[0]
    deleted += _delete(tasks, target, _not_rewritten(target, plan.extra))
    return SyncResult([copy.target.path for copy in plan.copies], sorted(deleted), sum(sizes))


def _not_rewritten(top: Location, extra: dict[str, Stat]) -> dict[str, Stat]:
    """On a disk that ignores case, copying `A` writes the file that was listed as `a`."""
    if not top.store.plugin.real_directories:
        return extra

    def is_rewritten(place: Location, stat: Stat) -> bool:
        is_file = stat.version and not top.store.plugin.is_link(place.path)
        return bool(is_file) and place.find(fresh=True) != stat

    return {name: stat for name, stat in extra.items() if not is_rewritten(top.child(name), stat)}


def _delete(tasks: TaskGroup, top: Location, entries: Mapping[str, Stat]) -> list[str]:
    files = _files(top, entries)
    tree.remove_files(tasks, top, files)
    directories = [top.child(name).path for name in entries if name.endswith("/")]
    tree.remove_directories(tasks, top, directories)
    return files


def _files(top: Location, entries: Mapping[str, Stat]) -> list[str]:
    return [top.child(name).path for name in entries if not name.endswith("/")]
