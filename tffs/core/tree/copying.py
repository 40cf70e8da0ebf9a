"""Copying and renaming files and trees, inside a store or between two."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from tffs.core.read import Snapshot, Snapshots, restart_on_change
from tffs.core.runtime import Budget, Progress, TaskGroup, new_memory, no_progress
from tffs.core.store import Entry, Location
from tffs.core.tree import directories, listing
from tffs.core.tree.checks import (
    check_entries,
    check_target,
    refuse_bytes_in_markers,
    refuse_overlap,
    refuse_special_file,
)
from tffs.core.write import Uploads, UploadSession, needs_new_upload
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Condition, Stat

Item = TypeVar("Item")

# A copy between stores fetches its source in requests of this size.
_COPY_BYTES = 8 << 20

# Files up to this size are copied many at a time. Larger ones are parallel inside, and go two at a
# time, which bounds the memory of a copy between stores.
_SMALL_FILE = 4 << 20
_LARGE_AT_ONCE = 2


class Copier:
    """Cancelling the `tasks` that a method is given stops it, and publishes no partial file."""

    def __init__(self, snapshots: Snapshots, uploads: Uploads, budget: Budget) -> None:
        self._snapshots = snapshots
        self._uploads = uploads
        self._budget = budget

    def copy(
        self,
        tasks: TaskGroup,
        source: Location,
        target: Location,
        *,
        overwrite: bool,
        merge: bool = False,
        progress: Progress = no_progress,
    ) -> None:
        """With `overwrite` and `merge`, a tree may go into a directory and replace files in it."""
        target.refuse_if_read_only()
        stat = source.stat(fresh=True)
        if check_target(source, stat, target, overwrite=overwrite, merge=merge):
            if stat.is_dir:
                self._copy_tree(tasks, source, target, progress, merge=overwrite and merge)
            else:
                self.copy_file(tasks, source, stat, target, Condition(not overwrite), progress)

    def rename(
        self,
        tasks: TaskGroup,
        source: Location,
        target: Location,
        *,
        overwrite: bool,
        progress: Progress = no_progress,
    ) -> None:
        source.refuse_if_read_only()
        target.refuse_if_read_only()
        is_link = source.store.plugin.is_link(source.path)
        condition = Condition(must_be_absent=not overwrite)
        # A link that leads nowhere, or replaces another link, is moved without looking behind it.
        only_links = is_link and (
            source.find(fresh=True) is None or target.store.plugin.is_link(target.path)
        )
        if only_links and _rename_in_one_step(source, target, condition):
            return
        stat = source.stat(fresh=True)
        if not check_target(source, stat, target, overwrite=overwrite):
            return
        if _rename_in_one_step(source, target, condition):
            return
        if stat.is_dir:
            copied = self._copy_tree(tasks, source, target, progress)
            if not is_link:
                directories.remove_listed(tasks, source, _unchanged(tasks, source, copied))
                return
        else:
            copied_stat, _ = self.copy_file(tasks, source, stat, target, condition, progress)
            if source.stat(fresh=True).version != copied_stat.version:
                cause = "The file was replaced while it was being moved, so it was not deleted"
                raise path_error(FileChangedError, source.path, cause)
        source.store.delete(source.path.removesuffix("/"))

    def copy_file(
        self,
        tasks: TaskGroup,
        source: Location,
        stat: Stat,
        target: Location,
        condition: Condition,
        progress: Progress = no_progress,
    ) -> tuple[Stat, Stat]:
        """Copy the version in `stat`, or a later one if it has gone.

        Returns the stats of what was read and what was written.
        """

        def attempt() -> tuple[Stat, Stat]:
            refuse_special_file(source, stat)
            written = self._copy_in_store(tasks, source, stat, target, condition, progress)
            if written is None:
                with self._snapshots.pin(source, stat=stat) as snapshot:
                    session = self._uploads.start(
                        target, condition, stat.size, tasks=tasks, progress=progress
                    )
                    self.add_contents(tasks, snapshot, session)
                    written = session.commit()
            return stat, written

        def look_again(error: OSError) -> bool:
            nonlocal stat
            if not isinstance(error, FileChangedError) or error.filename != source.path:
                return needs_new_upload(error)
            stat = source.stat(fresh=True)
            return True

        return restart_on_change(attempt, look_again)

    def start_append(
        self, tasks: TaskGroup, location: Location, attributes: Mapping[str, Any] | None = None
    ) -> tuple[UploadSession, int]:
        """In place, or else on a copy of the old bytes, provided that nobody replaces them.

        Also returns how many those are.
        """

        def copy_old_bytes() -> tuple[UploadSession, int]:
            location.invalidate()
            with self._snapshots.pin(location) as old:
                try:
                    upload, steps = location.store.extend(location.path, old.stat, attributes)
                    session = self._uploads.drive(location, upload)
                    session.run_steps(steps)
                    copied = sum(map(upload.part_size, range(len(steps))))
                except (UnsupportedError, PermissionError):  # A policy may forbid only copies.
                    unchanged = Condition(version=old.stat.version, attributes=attributes)
                    session = self._uploads.start(location, unchanged)
                    copied = 0
                self.add_contents(tasks, old, session, copied)
                return session, old.stat.size

        with contextlib.suppress(UnsupportedError):
            upload, size = location.store.append(location.path)
            return self._uploads.drive(location, upload), size
        try:
            return restart_on_change(copy_old_bytes)
        except FileNotFoundError:
            return self._uploads.start(location, Condition(True, attributes=attributes)), 0

    def add_contents(
        self, tasks: TaskGroup, source: Snapshot, session: UploadSession, start: int = 0
    ) -> None:
        """Write `source` from `start` on. Later stretches are fetched while one is written."""

        spare: list[memoryview] = []  # Touching new memory costs as much as filling it.

        def fetch(offset: int) -> memoryview:
            size = min(_COPY_BYTES, source.stat.size - offset)
            try:
                view = spare.pop()[:size]
            except IndexError:
                view = new_memory(size)
            source.read_into([(offset, view)], bulk=True, request_size=_COPY_BYTES, tasks=reads)
            return view

        offsets = range(start, source.stat.size, _COPY_BYTES)
        ahead = self._budget.copy_ahead // _COPY_BYTES
        with session.aborting_on_error(), tasks.child() as reads:
            views = reads.map(fetch, offsets, ahead=ahead) if offsets[1:] else map(fetch, offsets)
            for view in views:
                session.write(view, borrow=True)
                if not session.may_borrow:
                    spare.append(view)

    def run_by_size(
        self,
        tasks: TaskGroup,
        work: Callable[[TaskGroup, Item], object],
        items: Iterable[tuple[Item, int]],
    ) -> None:
        """Do `work` for each (item, size in bytes): many small ones at once, and few large ones."""
        sized = list(items)
        small = [item for item, size in sized if size <= _SMALL_FILE]
        large = [item for item, size in sized if size > _SMALL_FILE]
        largest = max((size for _, size in sized if size <= _SMALL_FILE), default=0)
        at_once = min(self._budget.copy_ahead // max(largest, 1), self._budget.connections)
        tasks.run_all(work, small, at_once=at_once)
        tasks.run_all(work, large, at_once=_LARGE_AT_ONCE)

    def _copy_in_store(
        self,
        tasks: TaskGroup,
        source: Location,
        stat: Stat,
        target: Location,
        condition: Condition,
        progress: Progress,
    ) -> Stat | None:
        """Returns None if the bytes have to pass through this process."""

        def run_and_report(step: Callable[[], None], share: int) -> None:
            step()
            progress(share)

        if source.store is not target.store:
            return None
        try:
            upload, steps = source.store.copy(source.path, stat, target.path, condition)
            share, rest = divmod(stat.size, len(steps)) if steps else (0, stat.size)
            session = self._uploads.drive(target, upload, tasks)
            session.run_steps([partial(run_and_report, step, share) for step in steps])
            written = session.commit()
        except UnsupportedError:
            return None
        if rest:
            progress(rest)
        return written

    def _copy_tree(
        self,
        tasks: TaskGroup,
        source: Location,
        target: Location,
        progress: Progress,
        *,
        merge: bool = False,
    ) -> dict[str, Stat]:
        """Returns the stat of each file as it was copied, by relative name."""
        entries = listing.descendants(tasks, source, follow_links=True)
        refuse_bytes_in_markers(source)
        check_entries(source, entries, target)
        store = target.store
        files = [entry for entry in entries if not entry[1].is_dir]
        if merge and source.store is store:
            refuse_overlap(source, target, files)
        occupied = {above for name, _ in entries for above in _ancestors(name)}
        empty = [name + "/" for name, stat in entries if stat.is_dir and name not in occupied]
        tasks.run_all(
            lambda _, name: store.make_directory(target.child(name).path),
            empty if entries else [""],
        )
        # A disk may take two names for one, by case or Unicode form. The second must not win.
        condition = Condition(must_be_absent=store.plugin.real_directories and not merge)
        copied = {}

        def copy_one(group: TaskGroup, entry: Entry) -> None:
            name, stat = entry
            copied[name], _ = self.copy_file(
                group, source.child(name), stat, target.child(name), condition, progress
            )

        self.run_by_size(tasks, copy_one, ((entry, entry[1].size) for entry in files))
        return copied


def _rename_in_one_step(source: Location, target: Location, condition: Condition) -> bool:
    if source.store is not target.store:
        return False
    try:
        source.store.rename(source.path, target.path, condition)
    except UnsupportedError:
        return False
    return True


def _unchanged(tasks: TaskGroup, source: Location, copied: dict[str, Stat]) -> list[Entry]:
    """List a copied tree, to delete it. Raises if it holds anything that was not copied."""
    entries = listing.descendants(tasks, source)
    refuse_bytes_in_markers(source, entries)
    for name, stat in entries:
        if not stat.is_dir and (name not in copied or copied[name].version != stat.version):
            cause = "The file changed while its tree was being moved, so the tree was not deleted"
            raise path_error(FileChangedError, source.child(name).path, cause)
    return entries


def _ancestors(name: str) -> Iterator[str]:
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name
