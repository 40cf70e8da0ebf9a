"""Runs a sync's plan, and records each file that it copies."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tffs.core import tree
from tffs.core.runtime import Progress, TaskGroup, no_progress
from tffs.core.store import Location
from tffs.core.sync import comparing
from tffs.core.sync.plan import SyncPlan
from tffs.errors import FileChangedError, is_about
from tffs.plugin import Stat


@dataclass(frozen=True)
class SyncResult:
    """The files that were written and deleted, as sorted paths in the target."""

    copied: list[str]
    deleted: list[str]
    bytes_copied: int


def dry_run_result(plan: SyncPlan) -> SyncResult:
    deleted = [place for place, _ in (*plan.changes.delete_first, *plan.changes.delete_last)]
    return _result(plan, deleted, (pair.source.stat for pair in plan.pairs.values()))


def run_sync(
    tasks: TaskGroup, copier: tree.Copier, plan: SyncPlan, progress: Progress = no_progress
) -> SyncResult:
    """If a source vanishes or keeps changing, the others are copied before the error is raised."""
    failures: list[OSError] = []

    @contextlib.contextmanager
    def watch(transfer: tree.FileTransfer) -> Iterator[Progress]:
        try:
            yield progress
        except (FileChangedError, FileNotFoundError) as error:
            if not is_about(error, transfer.source.path):
                raise
            failures.append(error)  # One busy log must not keep a checkpoint from being copied.

    def copy_and_record(group: TaskGroup, transfer: tree.FileTransfer, report: Progress) -> Stat:
        pair = plan.pairs[transfer.target]
        comparing.expose_mapped_writes(pair.source)
        read, written = copier.copy_file(group, transfer, report)
        new = comparing.describe(transfer.target, written)
        if read == transfer.stat and not new.has_coarse_times:
            plan.record.add(pair.name, pair.source, new)
        plan.record.save_if_due()
        return read

    try:
        done = tree.run_plan(tasks, copier, plan.changes, watch=watch, copy_file=copy_and_record)
    finally:
        plan.record.save()
    if failures:
        raise failures[0]
    return _result(plan, done.deleted, done.copied.values())


def _result(plan: SyncPlan, deleted: list[Location], read: Iterable[Stat]) -> SyncResult:
    """Directories are left out, and so are links that were deleted only to be replaced."""
    paths = (place.path for place in deleted if place not in plan.pairs)
    return SyncResult(
        [target.path for target in plan.pairs],
        sorted(path for path in paths if not path.endswith("/")),
        sum(stat.size for stat in read),
    )
