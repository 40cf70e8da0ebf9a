"""A local copy: real files that hold one version of a file or folder.

Its path is a digest of its names and versions, so it never changes. A file appears in it only when
whole, and its path is given out only when all have. What a killed process leaves is counted, and is
completed by the next that asks, or evicted. Unlike a fault with blocks, a fault here is raised.
"""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tffs.cache.blocks import FileKey
from tffs.cache.disk import copy_files
from tffs.cache.disk.entries import PAGE, round_to_pages
from tffs.cache.disk.heartbeats import Heartbeat
from tffs.cache.disk.index import Index
from tffs.cache.disk.tier import DiskCache

Result = TypeVar("Result")

# Another process's download that receives nothing for this long is stopped or stalled. Longer than
# for a block, since a whole file is then fetched twice.
_STALLED_SECONDS = 10.0

# Evicting a large copy holds the index for seconds.
_INDEX_WAIT_SECONDS = 60.0


class CopiedFile(NamedTuple):
    name: str
    """Its path inside the copy, with no `..`."""
    source: FileKey
    mtime_ns: int

    @property
    def key(self) -> str:
        return copy_files.digest(self.source)

    @property
    def local_mtime_ns(self) -> int:
        """In whole seconds, since only some of a store's replies have more."""
        return self.mtime_ns - self.mtime_ns % 10**9

    def is_at(self, path: str) -> bool:
        """Root can write to a read-only file. That makes it newer than the store's."""
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            return False
        return status.st_size == self.source.size and status.st_mtime_ns <= self.local_mtime_ns


Download = Callable[[int, Callable[[], None]], None]
"""Writes a file's bytes to a descriptor, and calls the function whenever some have arrived."""


class Copy:
    """Is held, and so not evicted, from when it is made until `release` or the process's end."""

    def __init__(
        self, cache: DiskCache, files: Sequence[CopiedFile], folders: Iterable[str]
    ) -> None:
        self._cache, self._root = cache, cache.root
        self._files = files
        self._folders = sorted({"", *folders, *(os.path.dirname(file.name) for file in files)})
        self._key = copy_files.digest([self._folders, sorted(file[:2] for file in files)])
        self.path = copy_files.copy_path(self._root, self._key)
        cache.prepare_directory()
        if copy_files.other_boots(self._root):
            self._in_index(lambda _: copy_files.spoil_unsynced(self._root))
        self._locks = copy_files.copy_locks(self._root)
        # Not a method, which would keep the list of files for as long as the copy is held.
        hold = copy_files.lock_of(self._key), object()
        self.release: Callable[[], None] = partial(self._locks.unshare, *hold)
        for lock, owner in (copy_files.boot_lock(), None), hold:
            while not self._locks.share(lock, owner):  # Its files are being removed.
                time.sleep(0.01)

    def reserve(self) -> list[CopiedFile]:
        """Make room for the files that are missing, and return those. ENOSPC if there is none."""
        missing = [file for file in self._files if not file.is_at(f"{self.path}/{file.name}")]
        folders = [f"{self.path}/{folder}" for folder in self._folders]
        if not missing and all(map(os.path.isdir, folders)):
            with contextlib.suppress(OSError):
                self._cache.for_user(lambda index: index.copies.note_use(self._key))
            return []
        charges = {file.key: round_to_pages(file.source.size) for file in self._files}
        charges[self._key] = PAGE * len(folders)
        free = shutil.disk_usage(self._root).free
        limit = self._in_index(lambda index: index.admit_copy(self._key, charges, free))
        while self._in_index(lambda index: index.shrink_some(limit)):
            pass
        copy_files.make_folders(self._root)
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        return missing

    def add(self, file: CopiedFile, download: Download, check: Callable[[], None]) -> None:
        """Put a file in place. While another process downloads it, `check` may end the wait."""
        kept, path = copy_files.file_path(self._root, file.key), f"{self.path}/{file.name}"
        turn, first_lock = 0, copy_files.lock_of(file.key)
        heartbeat = Heartbeat(self._locks, first_lock)
        while not file.is_at(kept):
            if self._locks.acquire(first_lock + turn, 1):
                try:
                    if not file.is_at(kept):
                        self._download(file, turn, download, heartbeat)
                finally:
                    self._locks.release(first_lock + turn, 1)
                break
            check()
            heartbeat.wait()
            if heartbeat.silent_seconds > _STALLED_SECONDS:
                turn = (turn + 1) % copy_files.TURNS
                heartbeat = Heartbeat(self._locks, first_lock + turn)
        _link(file, kept, path)

    def sync_later(self) -> None:
        """In a thread, since the disk may be slower than the store. The next to ask goes on."""
        if paths := copy_files.unsynced(self._root, (file.key for file in self._files)):
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                sync = partial(copy_files.sync, paths, self._locks)
                threading.Thread(target=sync, daemon=True).start()

    def _download(
        self, file: CopiedFile, turn: int, download: Download, heartbeat: Heartbeat
    ) -> None:
        path = Path(copy_files.unsynced_path(self._root, file.key, turn))
        path.unlink(missing_ok=True)
        try:
            with open(path, "xb", buffering=0, opener=partial(os.open, mode=0o444)) as target:
                download(target.fileno(), heartbeat.beat)
                os.utime(target.fileno(), ns=(time.time_ns(), file.local_mtime_ns))
            _link(file, str(path), copy_files.file_path(self._root, file.key))
        finally:
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_nlink == 1:  # It is not whole, or another process was first.
                    path.unlink()

    def _in_index(self, work: Callable[[Index], Result]) -> Result:
        deadline = time.monotonic() + _INDEX_WAIT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return self._cache.for_user(work)
            time.sleep(0.01)
        return self._cache.for_user(work)


def _link(file: CopiedFile, source: str, target: str) -> None:
    """A right file that is there already stays, as someone may have it open or mapped."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not file.is_at(target):
            Path(target).unlink(missing_ok=True)
            _link(file, source, target)
