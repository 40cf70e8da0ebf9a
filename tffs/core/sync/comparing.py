"""Whether two files hold the same bytes. One machine's clock is never compared with another's."""

import contextlib
import fcntl
import hashlib
import os
import signal
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from stat import S_ISLNK, S_ISREG
from typing import NamedTuple

import xxhash

from tffs.cache import machine
from tffs.core.read import Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import FileChangedError
from tffs.plugin import FileChecksum, Stat

_MIB = 1 << 20
_SECOND = 10**9
_HASHED_BYTES = 256 << 10


class File(NamedTuple):
    """One version of a file."""

    location: Location
    stat: Stat
    ctime_ns: int  # On a disk, when the file last changed. Unlike the mtime, no program can set it.
    digest: str = ""  # Only in a tmpfs, where writes through a memory map leave no other trace.

    @property
    def stamp(self) -> str:
        """Changes whenever the bytes do."""
        return f"{self.stat.version}/{self.ctime_ns}{self.digest}"

    @property
    def has_stamp(self) -> bool:
        """False for a version of zeros too, which some gateways give to every file."""
        return bool(self.stat.version) and not self.stat.version.startswith("0" * 32)

    @property
    def checksum(self) -> FileChecksum | None:
        return self.location.store.plugin.checksum(self.stat)

    @property
    def has_coarse_times(self) -> bool:
        return self.ctime_ns > 0 and not self.ctime_ns % _SECOND


def describe(location: Location, stat: Stat, *, follow_link: bool = True) -> File:
    """A link that is not followed has no version, and so equals nothing."""
    if not _is_on_disk(location):
        return File(location, stat, 0)
    try:
        status = os.stat(location.path, follow_symlinks=follow_link)
    except OSError:  # A link that leads nowhere, or a file that has just gone.
        return File(location, stat, 0)
    if S_ISLNK(status.st_mode):
        stat = replace(stat, version="")
    digest = ""
    if S_ISREG(status.st_mode) and machine.filesystem_type(status.st_dev) == "tmpfs":
        with contextlib.suppress(OSError):
            digest = "/" + _digest(location.path, status.st_size)
    return File(location, stat, status.st_ctime_ns, digest)


def _digest(path: str, size: int) -> str:
    """In few system calls, as each hands the GIL over. A file that grows gets a new ctime."""
    hasher, descriptor = xxhash.xxh3_128(), os.open(path, os.O_RDONLY)
    try:
        while size > 0 and (data := os.read(descriptor, min(size, _HASHED_BYTES))):
            hasher.update(data)
            size -= len(data)
    finally:
        os.close(descriptor)
    return hasher.hexdigest()


def expose_mapped_writes(file: File) -> None:
    """Call before reading. A write through a map sets the times only if its page was clean."""
    if _is_on_disk(file.location) and file.stat.version:
        with contextlib.suppress(OSError), open(file.location.path, "rb", buffering=0) as opened:
            if _may_have_writers(opened.fileno()):
                os.fsync(opened)


def _may_have_writers(descriptor: int) -> bool:
    """Linux grants a lease only if there is none. That spares a new checkpoint the flush."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # A writer that came meanwhile would otherwise raise SIGIO, which ends the process.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
    return True


def wait_for_clock_tick(files: Iterable[File]) -> None:
    """Call before reading. Two writes in one tick of a store's clock would share a stamp."""
    now = time.time()

    def rest_of_tick(file: File) -> float:
        if file.location.store.plugin.read_only:  # On FTP or HTTP, the time may be the version.
            return 1.0 if file.stat.mtime_ns and not file.stat.mtime_ns % _SECOND else 0.0
        tick = 2.0 if file.has_coarse_times else 0.02
        return min(max(file.ctime_ns / _SECOND + tick - now, 0), tick)

    time.sleep(max(map(rest_of_tick, files), default=0))


def have_same_stored_checksum(one: File, other: File) -> bool:
    """Whether the files' stores give them equal checksums. Reads nothing."""
    return (checksum := one.checksum) is not None and checksum == other.checksum


def have_same_checksum(tasks: TaskGroup, snapshots: Snapshots, one: File, other: File) -> bool:
    """Hashes only files on a disk. False if that cannot show that the two are equal."""
    local, other = (one, other) if _is_on_disk(one.location) else (other, one)
    if not _is_on_disk(local.location):
        return False
    size = local.stat.size

    def digest(algorithm: str, file: File, start: int = 0, length: int = size) -> bytes:
        hasher, end = hashlib.new(algorithm, usedforsecurity=False), min(start + length, size)
        buffer = memoryview(bytearray(min(_MIB, size)))
        with snapshots.pin(file.location, stat=file.stat) as snapshot:
            for offset in range(start, end, _MIB):
                tasks.check()
                piece = buffer[: end - offset]
                snapshot.read_into([(offset, piece)], bulk="other")
                hasher.update(piece)
        return hasher.digest()

    def digest_of_parts(algorithm: str, part_size: int) -> str:
        part = partial(digest, algorithm, local, length=part_size)
        parts = tasks.map(part, range(0, size, part_size), ahead=os.cpu_count())
        return hashlib.new(algorithm, b"".join(parts), usedforsecurity=False).hexdigest()

    try:
        if _is_on_disk(other.location):
            return digest("md5", local) == digest("md5", other)
        if (stored := other.checksum) is None:
            return False
        if stored.part_sizes is None:
            return stored.digest == digest(stored.algorithm, local).hex()
        return stored.digest in map(partial(digest_of_parts, stored.algorithm), stored.part_sizes)
    except (FileChangedError, FileNotFoundError, PermissionError):
        return False  # The copy takes the new version, or reports the error.


def _is_on_disk(location: Location) -> bool:
    return location.store.scheme == "file"
