"""Copies the bytes of one file, inside a store or between two, within the memory budget."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tffs.cache import machine
from tffs.core.read import Snapshot, Snapshots, restart_on_change
from tffs.core.runtime import Budget, Progress, TaskGroup, new_memory, no_progress
from tffs.core.store import Location
from tffs.core.tree.checks import refuse_lone_rank_index, refuse_special_file
from tffs.core.tree.plan import FileTransfer
from tffs.core.tree.small_downloads import fetched_batches, is_small_download
from tffs.core.write import Uploads, UploadSession, needs_new_upload
from tffs.errors import FileChangedError, UnsupportedError, is_about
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

    def copy_file(
        self, tasks: TaskGroup, transfer: FileTransfer, progress: Progress = no_progress
    ) -> tuple[Stat, Stat]:
        """Copy the version in `transfer.stat`, or a later one if that has gone.

        Returns the stats of what was read and what was written.
        """
        source, stat, target, condition, _, fetched = transfer
        if source.store is target.store:
            condition = replace(condition, inherits_from=source.path)

        def head() -> bytes:
            with self._snapshots.pin(source, stat=stat) as snapshot:
                return snapshot.read(0, 4096)

        def attempt() -> tuple[Stat, Stat]:
            refuse_special_file(source, stat)
            refuse_lone_rank_index(source, target, head)
            if isinstance(fetched, OSError):
                raise copy.copy(fetched) from fetched.__cause__  # The original would make a cycle.
            written = self._copy_in_store(tasks, transfer, stat, progress)
            if written is not None:
                return stat, written
            start = partial(
                self._uploads.start, target, condition, stat.size, tasks=tasks, progress=progress
            )
            if fetched is not None:
                return stat, start().commit(fetched)
            with self._snapshots.pin(source, stat=stat) as snapshot:
                session = start()
                self._add_contents(tasks, snapshot, session)
                return stat, session.commit()

        def look_again(error: OSError) -> bool:
            nonlocal stat, fetched
            if not isinstance(error, FileChangedError) or not is_about(error, source.path):
                return needs_new_upload(error)
            stat, fetched = source.stat(fresh=True), None
            return True

        return restart_on_change(attempt, look_again)

    def withdraw(self, index: Location) -> None:
        """Delete an index. For a user who may not delete, an empty file stops readers too."""
        index.refuse_if_read_only()
        try:
            index.store.delete(index.path)
        except FileNotFoundError:
            pass
        except PermissionError:
            self._uploads.write_bytes(index, memoryview(b""), Condition())

    def start_append(
        self, tasks: TaskGroup, location: Location, attributes: Mapping[str, Any] | None = None
    ) -> tuple[UploadSession, int]:
        """Start an append, and return it with the file's old size.

        Most stores cannot append in place. There the upload starts with a copy of the old bytes,
        and is published only if nobody has replaced them.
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
                    unchanged = Condition(
                        version=old.stat.version, attributes=attributes, inherits_from=location.path
                    )
                    session = self._uploads.start(location, unchanged)
                    copied = 0
                self._add_contents(tasks, old, session, copied)
                return session, old.stat.size

        with contextlib.suppress(UnsupportedError):
            upload, size = location.store.append(location.path)
            return self._uploads.drive(location, upload), size
        try:
            return restart_on_change(copy_old_bytes)
        except FileNotFoundError:
            return self._uploads.start(location, Condition(True, attributes=attributes)), 0

    def run_copies(
        self,
        tasks: TaskGroup,
        copy_one: Callable[[TaskGroup, FileTransfer], object],
        transfers: Sequence[FileTransfer],
    ) -> None:
        """Like `run_by_size`, but small downloads come with their bytes."""
        if len(small := list(filter(is_small_download, transfers))) > 1:
            transfers = [each for each in transfers if not is_small_download(each)]
            # Threads overlap the waits for a disk, and in memory they only contend for the GIL.
            is_in_memory = machine.filesystem_type_at(small[0].target.path) == "tmpfs"
            batches = fetched_batches(tasks, self._snapshots, self._budget, small)
            with contextlib.closing(batches):
                for batch in batches:
                    tasks.run_all(copy_one, batch, at_once=1 if is_in_memory else None)
        self.run_by_size(tasks, copy_one, ((each, each.stat.size) for each in transfers))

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
        budget = self._budget

        def at_once() -> int:
            return min(budget.widened(budget.copy_ahead) // max(largest, 1), budget.connections)

        tasks.run_all(work, small, at_once=at_once)
        tasks.run_all(work, large, at_once=_LARGE_AT_ONCE)

    def _add_contents(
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
            source.read_into([(offset, view)], bulk="other", request_size=_COPY_BYTES, tasks=reads)
            return view

        offsets = range(start, source.stat.size, _COPY_BYTES)

        def ahead() -> int:
            return self._budget.widened(self._budget.copy_ahead) // _COPY_BYTES

        with session.aborting_on_error(), tasks.child() as reads:
            views = reads.map(fetch, offsets, ahead=ahead) if offsets[1:] else map(fetch, offsets)
            for view in views:
                session.write(view, borrow=True)
                if not session.may_borrow:
                    spare.append(view)

    def _copy_in_store(
        self, tasks: TaskGroup, transfer: FileTransfer, stat: Stat, progress: Progress
    ) -> Stat | None:
        """Have the store make the copy. Returns None if the bytes must pass through here."""
        source, _, target, condition, *_ = transfer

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
