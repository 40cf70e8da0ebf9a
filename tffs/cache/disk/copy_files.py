"""Where local copies lie in the disk tier's folder.

Each version of a file is kept once, in `files`. A copy is a folder of hard links to those, so
copies that have a file in common share its download, its disk space and its memory. A file
is also in `unsynced/<boot id>` until it is on the disk, so that it is not believed after a crash.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from tffs.cache import machine
from tffs.cache.disk.entries import PAGE, round_to_pages
from tffs.cache.disk.locks import KeyLocks, if_free, locks_for

# A file has two locks, each with its own place to download to. The second is for when the holder
# of the first has stalled.
TURNS = 2

# The copy that an index is rebuilt with, for the files that no other has a link to.
_STRAYS = "0" * 32

# Later than any time in a store, whatever this machine's clock says after a restart.
_SPOILED_SECONDS = 2**32


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def copy_locks(root: str) -> KeyLocks:
    """A process acquires a file's lock to download it, and shares that of its boot."""
    locks = locks_for(root, "copy-locks")
    locks.reopen_if_replaced()
    return locks


def lock_of(key: str) -> int:
    return int(key[:15], 16) * TURNS


def boot_lock() -> int:
    """Each process shares this, to show that its machine has not gone down."""
    return lock_of(digest(machine.boot_id()))


def copy_path(root: str, key: str) -> str:
    return f"{root}/copies/{key}"


def file_path(root: str, key: str) -> str:
    return f"{root}/files/{key}"


def unsynced_path(root: str, key: str, turn: int) -> str:
    """Where a file is downloaded to. It keeps this name too until its bytes are on the disk."""
    return f"{root}/unsynced/{machine.boot_id()}/{key}.{turn}"


def make_folders(root: str) -> None:
    for folder in "copies", "files", f"unsynced/{machine.boot_id()}":
        os.makedirs(f"{root}/{folder}", exist_ok=True)


def unsynced(root: str, keys: Iterable[str]) -> dict[str, int]:
    """Those files' unsynced paths, each with the lock that a download to it holds."""
    names = set(_names_in(f"{root}/unsynced/{machine.boot_id()}"))
    return {
        unsynced_path(root, key, turn): lock_of(key) + turn
        for key in (keys if names else ())
        for turn in range(TURNS)
        if f"{key}.{turn}" in names
    }


def sync(paths: Mapping[str, int], locks: KeyLocks) -> None:
    for path, lock in paths.items():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if (status := os.fstat(file.fileno())).st_nlink < 2:  # It is still being downloaded.
                continue
            os.fsync(file.fileno())
            if_free(locks, lock, partial(_unlink_if_same, path, status))


def _unlink_if_same(path: str, status: os.stat_result) -> None:
    """A newer download may have taken the name during the fsync."""
    if os.path.samestat(status, os.stat(path)):
        os.unlink(path)


def spoil(path: str) -> None:
    """Mark a file as changed, under all its names, so that it is downloaded again."""
    os.utime(path, (_SPOILED_SECONDS, _SPOILED_SECONDS))


def other_boots(root: str) -> list[str]:
    return [boot for boot in _names_in(f"{root}/unsynced") if boot != machine.boot_id()]


def spoil_unsynced(root: str) -> None:
    """Mark as changed the files that were not synced before their machine went down.

    Another boot that is still running is a sandbox. Call this inside a transaction, or a second
    caller would take the first for such a one.
    """

    def spoil_all(folder: str) -> None:
        for name in _names_in(folder):
            with contextlib.suppress(FileNotFoundError):
                spoil(f"{folder}/{name}")
        shutil.rmtree(folder, ignore_errors=True)

    for boot in other_boots(root):
        work = partial(spoil_all, f"{root}/unsynced/{boot}")
        if_free(copy_locks(root), lock_of(digest(boot)), work)


def remove(root: str, copy: str, files: Iterable[str]) -> None:
    shutil.rmtree(copy_path(root, copy), ignore_errors=True)
    for key in files:
        for path in file_path(root, key), *(unsynced_path(root, key, n) for n in range(TURNS)):
            Path(path).unlink(missing_ok=True)


def scan(root: str) -> Iterator[tuple[str, dict[str, int]]]:
    """Each copy's key, with the charge of each of its files."""
    kept: dict[int, tuple[str, int]] = {}
    for folder in f"{root}/files", f"{root}/unsynced/{machine.boot_id()}":
        for name in _names_in(folder):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(f"{folder}/{name}")
                kept[status.st_ino] = name.partition(".")[0], round_to_pages(status.st_size)
    strays = dict(kept.values())
    for copy in _names_in(f"{root}/copies"):
        charges = {copy: 0}
        for folder, _, names in os.walk(copy_path(root, copy)):
            charges[copy] += PAGE
            for name in names:
                with contextlib.suppress(FileNotFoundError, KeyError):
                    key, charges[key] = kept[os.lstat(f"{folder}/{name}").st_ino]
                    strays.pop(key)
        yield copy, charges
    if strays:
        yield _STRAYS, strays


def _names_in(folder: str) -> list[str]:
    """Less hidden files, which a file manager may have left."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []
