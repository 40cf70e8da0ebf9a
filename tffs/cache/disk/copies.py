"""A local copy: real files that hold one version of a file or folder.

Its path is a digest of its names and versions, so it never changes. A file appears in it only when
whole, and its path is given out only when all have. What a killed process leaves is counted, and is
completed by the next that asks, or evicted. Unlike a fault with blocks, a fault here is raised.
"""

import contextlib
import errno
import itertools
import os
import shutil
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tffs.cache.disk import copy_files
from tffs.cache.disk.entries import PAGE, round_to_pages
from tffs.cache.disk.heartbeats import Heartbeat
from tffs.cache.disk.holds import Hold, lock_of_copy, share_or_raise
from tffs.cache.disk.index import Index
from tffs.cache.disk.locks import if_free
from tffs.cache.disk.tier import DiskCache
from tffs.cache.names import FileKey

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
    """Is held, and so not evicted, for as long as `hold` is, once that has been taken."""

    def __init__(
        self, cache: DiskCache, files: Sequence[CopiedFile], folders: Iterable[str]
    ) -> None:
        self._cache, self._root = cache, cache.root
        self._files = files
        self._folders = sorted({"", *folders, *(os.path.dirname(file.name) for file in files)})
        self._evictions = 0
        cache.prepare_directory()
        if copy_files.other_boots(self._root):
            self._in_index(lambda _: copy_files.spoil_unsynced(self._root))
        self._locks = copy_files.copy_locks(self._root)
        share_or_raise(self._locks, copy_files.boot_lock(), self._locks, self._root)
        self._key = self._choose_key()
        self.path = copy_files.copy_path(self._root, self._key)
        self.hold = Hold(self._root, self._key)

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
        self.with_room(partial(copy_files.make_folders, self._root))
        for folder in folders:
            self.with_room(partial(os.makedirs, folder, exist_ok=True))
        return missing

    def add(
        self, file: CopiedFile, download: Download, check: Callable[[], None], retry_time: float
    ) -> None:
        """Put a file in place. While another process downloads it, `check` may end the wait.

        That process may be waiting for the store, for up to `retry_time`.
        """
        kept, path = copy_files.file_path(self._root, file.key), f"{self.path}/{file.name}"
        turn, stalls, first_lock = 0, 0, copy_files.lock_of(file.key)
        heartbeat = Heartbeat(self._locks, first_lock)
        while not file.is_at(kept):
            work = partial(self._download, file, turn, download, heartbeat)
            if if_free(self._locks, first_lock + turn, partial(self.with_room, work)):
                break
            check()
            heartbeat.wait()
            if not heartbeat.silent_seconds:
                stalls = 0
            elif heartbeat.silent_seconds > _STALLED_SECONDS:
                if (stalls := stalls + 1) > copy_files.TURNS + retry_time / _STALLED_SECONDS:
                    cause = "The processes that download it are stopped. Resume them, or end them"
                    raise TimeoutError(errno.ETIMEDOUT, cause, path)
                turn = (turn + 1) % copy_files.TURNS
                heartbeat = Heartbeat(self._locks, first_lock + turn)
        self.with_room(partial(_link, file, kept, path))

    def with_room(self, write: Callable[[], object]) -> None:
        """Call `write`, and evict for as long as the disk is full.

        `reserve` cannot foresee a quota, other writers, or how little a killed download had taken.
        """

        def evict(seen: int, index: Index) -> bool:
            if self._evictions == seen and index.evict_some():  # Or another thread has just.
                self._evictions += 1
            return self._evictions != seen

        while True:
            seen = self._evictions
            try:
                write()
                return
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and self._in_index(partial(evict, seen))):
                    raise

    def sync_later(self) -> None:
        """In a thread, since the disk may be slower than the store. The next to ask goes on."""
        if paths := copy_files.unsynced(self._root, (file.key for file in self._files)):
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
                sync = partial(copy_files.sync, paths, self._locks)
                threading.Thread(target=sync, daemon=True).start()

    def _choose_key(self) -> str:
        """Pass over a copy that someone has added files to, or empty it if it is not in use."""
        contents = [self._folders, sorted(file[:2] for file in self._files)]
        names = [*self._folders, *(file.name for file in self._files)]
        for attempt in itertools.count():
            key = copy_files.digest([*contents, attempt] if attempt else contents)
            if not _has_other_names(path := copy_files.copy_path(self._root, key), names):
                break
            remove = partial(shutil.rmtree, path, ignore_errors=True)
            if if_free(*lock_of_copy(self._root, key), remove) and not os.path.lexists(path):
                break
        return key

    def _download(
        self, file: CopiedFile, turn: int, download: Download, heartbeat: Heartbeat
    ) -> None:
        if file.is_at(copy_files.file_path(self._root, file.key)):
            return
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


def discard(root: str, source: FileKey) -> None:
    """Have a damaged file downloaded again by the next that asks for it."""
    with contextlib.suppress(OSError):
        copy_files.spoil(copy_files.file_path(root, copy_files.digest(source)))


def _has_other_names(top: str, names: Iterable[str]) -> bool:
    spelled = partial(unicodedata.normalize, "NFD")  # As some disks list names.
    expected: set[str] = set()
    for name in map(spelled, names):
        while name and name not in expected:
            expected.add(name)
            name = name.rpartition("/")[0]
    return any(
        spelled(f"{folder}/{name}"[len(top) + 1 :]) not in expected
        for folder, folders, files in os.walk(top)
        for name in folders + files
    )


def _link(file: CopiedFile, source: str, target: str) -> None:
    """A right file that is there already stays, as someone may have it open or mapped."""
    try:
        os.link(source, target)
    except FileExistsError:
        if not file.is_at(target):  # In one step, as another process may be about to open it.
            temporary = Path(target).with_name(f".{os.urandom(8).hex()}")
            try:
                os.link(source, temporary)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)
