"""Carries out a plan. Every copy, move and sync of many files runs here.

Cancelling the `tasks` that a function is given stops it, and publishes no partial file.
"""

import contextlib
import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tffs.core.runtime import Progress, TaskGroup, no_progress
from tffs.core.store import Entry, Location
from tffs.core.tree import checks, directories, indexes, listing
from tffs.core.tree.copier import Copier
from tffs.core.tree.listing import is_link
from tffs.core.tree.plan import FileTransfer, TransferPlan, guard_confusable, plan_tree
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import DIRECTORY, Condition, Stat


class TransferResult(NamedTuple):
    copied: dict[Location, Stat]  # Each source of a copy, with the version that was read.
    deleted: list[Location]  # What went of `delete_first` and `delete_last`.


def run_plan(
    tasks: TaskGroup,
    copier: Copier,
    plan: TransferPlan,
    progress: Progress = no_progress,
    *,
    watch: Callable[[FileTransfer], contextlib.AbstractContextManager[Progress]] | None = None,
    copy_file: Callable[[TaskGroup, FileTransfer, Progress], Stat] | None = None,
) -> TransferResult:
    """Delete what is in the way, run the transfers stage by stage, and then delete the rest.

    The first error cancels the transfers under way, and is raised. `indexes` has the rules that
    keep a checkpoint from being left as a mix of two.

    Args:
        progress: Hears each count of bytes, from any thread.
        watch: Gives a context manager for each transfer, which yields that transfer's `progress`.
            If it swallows an error, the other transfers go on, but `delete_last` is not deleted.
        copy_file: Replaces `Copier.copy_file`, and returns the stat of what it read.
    """
    if len(plan.transfers) == 1:
        checks.refuse_lone_delta(plan.transfers[0].source, plan.transfers[0].target)
    unwatched = contextlib.nullcontext(progress)
    copied: dict[Location, Stat] = {}
    unfinished: set[Location] = set()
    succeeded: list[Location] = []
    emptied: list[Location] = []
    deleted: list[Location] = []

    def run_one(group: TaskGroup, transfer: FileTransfer) -> None:
        source, stat, target, condition, *_ = transfer
        unfinished.add(target)
        with watch(transfer) if watch else unwatched as report:
            if transfer.stage and indexes.describes_any(transfer, unfinished.copy()):
                cause = "It was not copied, because a file of its checkpoint was not. Try again"
                raise path_error(FileChangedError, source.path, cause)
            if stat.is_dir and not (plan.move and is_link(source)):
                if plan.folder_markers or target.store.plugin.real_directories:
                    target.refuse_if_read_only()
                    target.store.make_directory(target.path)
                if plan.move and not checks.is_same(source, target):
                    emptied.append(source)
            elif plan.move:
                overwrite = not condition.must_be_absent
                rename(group, copier, source, target, overwrite=overwrite, progress=report)
            elif copy_file:
                copied[source] = copy_file(group, transfer, report)
            else:
                copied[source], _ = copier.copy_file(group, transfer, report)
            unfinished.discard(target)
            succeeded.append(target)

    def delete(places: list[Location]) -> None:
        if places:
            directories.remove_files(tasks, places[0], [place.path for place in places])
            deleted.extend(places)

    def withdraw(_: TaskGroup, index: FileTransfer) -> None:
        if indexes.must_withdraw(index, (files[each] for each in covered[index.target])):
            copier.withdraw(index.target)

    transfers = indexes.in_stages(guard_confusable(plan.transfers))
    files = {each.target: each for each in transfers if not each.stat.is_dir}
    covered = indexes.covered_files((each for each in files if files[each].stage), files)
    stages = defaultdict(list)
    for transfer in transfers:
        # Links move first, while what they lead to is still there.
        is_early = plan.move and is_link(transfer.source)
        stages[not is_early, transfer.stage].append(transfer)
    if not plan.is_deferred:
        tasks.run_all(withdraw, [files[index] for index in covered])
    delete([place for place, _ in plan.delete_first])
    for stage in sorted(stages):
        if plan.move or plan.is_deferred:  # These do not read through `fetched`.
            copier.run_by_size(tasks, run_one, ((each, each.stat.size) for each in stages[stage]))
        else:
            copier.run_copies(tasks, run_one, stages[stage])
    _remove_emptied(tasks, emptied)
    if len(succeeded) == len(plan.transfers):
        delete([place for place, stat in plan.delete_last if not _is_rewritten(place, stat)])
    return TransferResult(copied, deleted)


def copy(
    tasks: TaskGroup,
    copier: Copier,
    source: Location,
    target: Location,
    *,
    overwrite: bool,
    merge: bool = False,
    progress: Progress = no_progress,
) -> None:
    """Copy a file or tree. With `overwrite` and `merge`, a tree replaces files in a directory.

    Links are followed, and a copy onto itself does nothing. Between disks a file gets its source's
    mode, but not its times or owner. `checks.check_entries` says which trees are refused.
    """
    target.refuse_if_read_only()
    stat = source.stat(fresh=True)
    if not checks.check_target(source, stat, target, overwrite=overwrite, merge=merge):
        return
    checks.refuse_lone_delta(source, target)
    if stat.is_dir:
        _copy_tree(tasks, copier, source, target, progress, merge=overwrite and merge)
    else:
        transfer = FileTransfer(source, stat, target, Condition(must_be_absent=not overwrite))
        copier.copy_file(tasks, transfer, progress)


def rename(
    tasks: TaskGroup,
    copier: Copier,
    source: Location,
    target: Location,
    *,
    overwrite: bool,
    progress: Progress = no_progress,
) -> None:
    """Move a file or tree in one step, or else copy it, and delete it if it has not changed."""
    source.refuse_if_read_only()
    target.refuse_if_read_only()
    source_is_link = is_link(source)
    condition = Condition(must_be_absent=not overwrite)
    # A link that leads nowhere, or replaces another link, is moved without looking behind it.
    only_links = source_is_link and (source.find(fresh=True) is None or is_link(target))
    if only_links and _rename_in_one_step(source, target, condition):
        return
    stat = source.stat(fresh=True)
    if not checks.check_target(source, stat, target, overwrite=overwrite):
        return
    checks.refuse_lone_delta(source, target)
    if _rename_in_one_step(source, target, condition):
        return
    if stat.is_dir:
        copied = _copy_tree(tasks, copier, source, target, progress, merge=False)
        if not source_is_link:
            entries = listing.descendants(tasks, source)
            checks.refuse_bytes_in_markers(source, entries)
            cause = "The file changed while its tree was being moved, so the tree was not deleted"
            require_copied(source, entries, copied, cause)
            directories.remove_listed(tasks, source, entries)
            return
    else:
        read, _ = copier.copy_file(tasks, FileTransfer(source, stat, target, condition), progress)
        if source.stat(fresh=True).version != read.version:
            cause = "The file was replaced while it was being moved, so it was not deleted"
            raise path_error(FileChangedError, source.path, cause)
    source.store.delete(source.path.removesuffix("/"))


def require_copied(
    top: Location, entries: Iterable[Entry], copied: Mapping[Location, Stat], cause: str
) -> None:
    """Raise FileChangedError for a listed file that was not copied in its present version."""
    for name, stat in entries:
        read = copied.get(file := top.child(name))
        if not stat.is_dir and (read is None or read.version != stat.version):
            raise path_error(FileChangedError, file.path, cause)


def _copy_tree(
    tasks: TaskGroup,
    copier: Copier,
    source: Location,
    target: Location,
    progress: Progress,
    *,
    merge: bool,
) -> dict[Location, Stat]:
    entries = listing.descendants(tasks, source, follow_links=True)
    checks.refuse_bytes_in_markers(source)
    # The target was empty. On a disk it costs nothing to insist that each file is new.
    overwrite = merge or not target.store.plugin.real_directories
    plan = plan_tree(source, entries, target, overwrite=overwrite)
    if not entries:
        plan = TransferPlan([FileTransfer(source, DIRECTORY, target.child(""))])
    return run_plan(tasks, copier, plan, progress).copied


def _rename_in_one_step(source: Location, target: Location, condition: Condition) -> bool:
    if source.store is not target.store:
        return False
    try:
        source.store.rename(source.path, target.path, condition)
    except UnsupportedError:
        return False
    return True


def _remove_emptied(tasks: TaskGroup, moved: Sequence[Location]) -> None:
    """Remove the source directories of a move, but for those in which something is left."""
    tasks.run_all(lambda _, directory: checks.refuse_bytes_in_markers(directory), moved)
    for directory in sorted(moved, key=lambda each: each.path, reverse=True):
        try:
            directories.remove_directory(directory)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


def _is_rewritten(place: Location, listed: Stat) -> bool:
    """On a disk that ignores case, copying `A` writes the file that was listed as `a`."""
    is_file_on_disk = place.store.plugin.real_directories and listed.version and not is_link(place)
    return bool(is_file_on_disk) and place.find(fresh=True) != listed
