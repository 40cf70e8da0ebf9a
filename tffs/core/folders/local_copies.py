"""`cached_path`: from a remote file or folder to a copy of its current version on this machine."""

import errno
import os
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from tffs.cache.disk import DiskCache
from tffs.cache.disk.copies import CopiedFile, Copy, discard
from tffs.cache.disk.holds import Hold, release_given
from tffs.cache.names import FileKey
from tffs.core import tree
from tffs.core.read import DiskTier, LowerTier, RemoteFile, planner, restart_on_change, streaming
from tffs.core.runtime import Budget, TaskGroup
from tffs.core.store import Entry, Location
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Stat

_PARENT = re.compile(r"(?<![^/])\.\.(?![^/])")

# In a sweep, a quarter of this and twice this both took a fifth longer.
_WRITE_BYTES = 1 << 20


def release_path(local: Location) -> None:
    if not local.store.plugin.real_directories:
        raise ValueError(f"release_path takes what cached_path returned, not {local.path!r}")
    release_given(os.path.realpath(local.path))


class LocalCopies:
    def __init__(
        self,
        cache: DiskCache,
        disk_tier: DiskTier | None,
        shared_tier: LowerTier | None,
        copier: tree.Copier,
        budget: Budget,
        here: Location,
        retry_time: float,
    ) -> None:
        self.cache = cache
        self._disk_tier = disk_tier
        self._shared_tier = shared_tier
        self._copier = copier
        self._budget = budget
        self._here = here  # The cache's folder.
        self._retry_time = retry_time

    def cached_path(self, tasks: TaskGroup, location: Location, select: tree.Filter) -> str:
        def attempt() -> str:
            stat = _current_stat(location)
            if stat.is_dir:
                return self._hold_folder(tasks, location, select)
            return self.hold_files(tasks, location, {location: stat}, for_process=True)[0][0]

        if location.store.is_local:
            location.stat()
            return location.path
        return restart_on_change(attempt)

    def hold_files(
        self,
        tasks: TaskGroup,
        top: Location,
        stats: Mapping[Location, Stat],
        *,
        for_process: bool = False,
    ) -> tuple[list[str], Hold]:
        """The paths of copies of those versions, and what holds them all. Errors name `top`.

        With `for_process`, they are held until `release_path` instead.
        """
        files = {}
        for number, (location, stat) in enumerate(stats.items()):
            tree.refuse_special_file(location, stat)
            folder = f"{number}/" if len(stats) > 1 else ""  # Their last names may be the same.
            files[folder + _last_name(location)] = location, stat
        copy = self._hold(tasks, top, files, [], for_process)
        return [f"{copy.path}/{name}" for name in files], copy.hold

    def discard(self, location: Location, stat: Stat) -> None:
        """Have the next call fetch this version again, because its copy has proved damaged."""
        key = FileKey(location.name, stat.version, stat.size)
        if tier := self._disk_tier or self._shared_tier:  # The copy may stem from damaged blocks.
            file = RemoteFile(location, key, stat, self._budget.block_size)
            tier.discard(file, file.indices)
        discard(self.cache.root, key)

    def _hold_folder(self, tasks: TaskGroup, top: Location, select: tree.Filter) -> str:
        listed = tree.descendants(tasks, top, follow_links=True)
        if not listed:
            tree.list_directory(top)  # Raises if the folder has just been deleted.
        entries = select.entries(listed)
        if not (entries or select.selects_all):
            raise path_error(FileNotFoundError, top.path, "`include` and `exclude` leave no file")
        inside: list[Entry] = [(_PARENT.sub("%2E%2E", name), stat) for name, stat in entries]
        tree.check_entries(top, inside, self._here)
        self._refuse_merged_names(top, (name for name, _ in inside))
        folder = _last_name(top)
        files, folders = {}, [folder]
        for (name, stat), (local_name, _) in zip(entries, inside, strict=True):
            path = os.path.normpath(f"{folder}/{local_name}")
            if stat.is_dir:
                folders.append(path)
            else:
                files[path] = top.child(name), stat
        copy = self._hold(tasks, top, files, folders, for_process=True)
        return f"{copy.path}/{folder}"

    def _refuse_merged_names(self, top: Location, names: Iterable[str]) -> None:
        """Some disks ignore case or Unicode form. Only a trial tells whether this one does."""
        spellings = set(map(tree.disk_spelling, names))
        first: dict[str, str] = {}
        for name in sorted(spellings | {each[:-1] for each in tree.parents(spellings)}):
            other = first.setdefault(unicodedata.normalize("NFD", name).casefold(), name)
            if other != name and self._are_one_name(name, other):
                cause = f"The disk of {self._here.path} cannot tell this name from {other!r}. "
                cause += "Leave one out with `exclude`, or set TFFS_DISK_CACHE_DIR to another disk"
                raise path_error(UnsupportedError, top.child(name).path, cause)

    def _are_one_name(self, one: str, other: str) -> bool:
        self.cache.prepare_directory()
        with tempfile.TemporaryDirectory(dir=self.cache.root) as trial:
            os.makedirs(f"{trial}/{one}")
            return os.path.lexists(f"{trial}/{other}")

    def _hold(
        self,
        tasks: TaskGroup,
        top: Location,
        sources: dict[str, tuple[Location, Stat]],
        folders: list[str],
        for_process: bool,
    ) -> Copy:
        def add(group: TaskGroup, file: CopiedFile) -> None:
            location, stat = sources[file.name]
            source = RemoteFile(location, file.source, stat, self._budget.block_size)
            download = partial(self._download, group, source, copy)
            copy.add(file, download, group.check, self._retry_time)

        files = [
            CopiedFile(name, FileKey(location.name, stat.version, stat.size), stat.mtime_ns)
            for name, (location, stat) in sources.items()
        ]
        try:
            copy = Copy(self.cache, files, folders)
            try:
                copy.hold.take()
                missing = [(file, file.source.size) for file in copy.reserve()]
                self._copier.run_by_size(tasks, add, missing)
                copy.sync_later()
                if for_process:
                    copy.hold.pass_to_process()
                return copy
            except BaseException:
                copy.hold()
                raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = f"No room for a copy in {self._here.path}. {error.strerror}. "
                cause += "Raise disk_cache_size, free the disk, or call release_path"
                raise OSError(error.errno, cause, top.path) from None
            if isinstance(error, FileNotFoundError) and self.cache.root in str(error.filename):
                cause = "The cache's folder was deleted during the download"
                raise path_error(FileChangedError, top.path, cause) from error
            is_the_caches = "://" not in str(error.filename)
            if is_the_caches and not isinstance(error, TimeoutError):
                need = f"The copy of {top.path!r} needs a writable local disk, with hard links"
                error.add_note(f"{need}. Set TFFS_DISK_CACHE_DIR in place of {self._here.path}")
            raise

    def _download(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        copy: Copy,
        descriptor: int,
        on_bytes: Callable[[], None],
    ) -> None:
        """Uses the blocks that the disk tier has, but adds none: they would take the room twice."""

        def write(offset: int, data: memoryview) -> None:
            while data:  # On a full disk, the next write says so.
                count = os.pwrite(descriptor, data, offset)
                data, offset = data[count:], offset + count
            on_bytes()

        def fetch(group: TaskGroup, run: range) -> None:
            def store(offset: int, data: memoryview) -> None:
                # Under the guard, because a cancel closes the descriptor.
                copy.with_room(lambda: group.guard(None, write, offset, data))

            def deliver(index: int, block: bytes, source: str) -> None:
                store(index * file.block_size, memoryview(block))

            first = run.start
            if self._disk_tier is not None:
                first = self._disk_tier.read_stored(group, file, run, deliver, file.new_block)
            if self._shared_tier is not None:
                rest = range(first, run.stop)
                self._shared_tier.read_blocks(group, file, rest, deliver, file.new_block, on_bytes)
                return
            start, end = first * file.block_size, min(run.stop * file.block_size, file.key.size)
            buffer = memoryview(bytearray(max(min(end - start, _WRITE_BYTES), 0)))
            with streaming(group, file, start, end) as stream:
                for offset in range(start, end, _WRITE_BYTES):
                    stream.fill(data := buffer[: end - offset], on_bytes)
                    store(offset, data)

        blocks = planner.part_size(file.key.size, file.requests_at_once()) // file.block_size
        tasks.run_all(fetch, planner.plan_runs(file.indices, blocks), at_once=file.requests_at_once)


def _current_stat(location: Location) -> Stat:
    try:
        return location.stat(fresh=True)
    except PermissionError:  # A policy for `team/*` hides `team`, but not `team/`.
        if (folder := location.child("").find()) is None:
            raise
        return folder


def _last_name(location: Location) -> str:
    """Tools tell formats by a file's extension, and steps by a folder's name."""
    is_web = location.store.scheme in ("http", "https")
    path = location.path.partition("?")[0] if is_web else location.path
    name = path.rstrip("/").rpartition("/")[2]
    return name if name.strip(".") else "copy"
