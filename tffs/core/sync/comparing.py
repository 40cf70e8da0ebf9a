"""Whether two files hold the same bytes. One machine's clock is never compared with another's."""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from stat import S_ISLNK
from typing import NamedTuple

from tffs.core.read import Snapshots
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import FileChangedError
from tffs.plugin import Stat

_MIB = 1 << 20
_SECOND = 10**9

# An MD5, or the MD5 of the parts' MD5s and their number.
_ETAG = re.compile(r"[0-9a-f]{32}(?:-[1-9][0-9]{0,4})?")

# Of tffs, boto3 and aws; rclone; MinIO's clients; s5cmd and s3fs; and copies inside S3 by tffs.
_USUAL_PART_SIZES = [size * _MIB for size in (8, 5, 16, 50, 128)]


class File(NamedTuple):
    """One version of a file."""

    location: Location
    stat: Stat
    ctime_ns: int  # On a disk, when the file last changed. Unlike the mtime, no program can set it.

    @property
    def stamp(self) -> str:
        """Changes whenever the bytes do."""
        return f"{self.stat.version}/{self.ctime_ns}"

    @property
    def has_stamp(self) -> bool:
        """Some S3 gateways give every object an ETag of zeros."""
        return bool(self.stat.version) and not self.stat.version.startswith("0" * 32)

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
    return File(location, stat, status.st_ctime_ns)


def wait_for_clock_tick(files: Iterable[File]) -> None:
    """Call before reading. Two writes in one tick of a store's clock would share a stamp."""
    now = time.time()

    def rest_of_tick(file: File) -> float:
        if file.location.store.plugin.read_only:  # On FTP or HTTP, the time may be the version.
            return 1.0 if file.stat.mtime_ns and not file.stat.mtime_ns % _SECOND else 0.0
        tick = 2.0 if file.has_coarse_times else 0.02
        return min(max(file.ctime_ns / _SECOND + tick - now, 0), tick)

    time.sleep(max(map(rest_of_tick, files), default=0))


def have_same_etag(one: File, other: File) -> bool:
    return _etag(one) is not None and _etag(one) == _etag(other)


def have_same_checksum(tasks: TaskGroup, snapshots: Snapshots, one: File, other: File) -> bool:
    """Reads only files on a disk. False if that cannot tell, as with an encrypted object's ETag."""
    local, other = (one, other) if _is_on_disk(one.location) else (other, one)
    if not _is_on_disk(local.location):
        return False
    size = local.stat.size

    def md5(file: File, start: int = 0, length: int = size) -> bytes:
        digest, end = hashlib.md5(usedforsecurity=False), min(start + length, size)
        buffer = memoryview(bytearray(min(_MIB, size)))
        with snapshots.pin(file.location, stat=file.stat) as snapshot:
            for offset in range(start, end, _MIB):
                tasks.check()
                piece = buffer[: end - offset]
                snapshot.read_into([(offset, piece)], bulk=True)
                digest.update(piece)
        return digest.digest()

    def md5_of_parts(part_size: int) -> str:
        starts = range(0, size, part_size)
        parts = tasks.map(lambda start: md5(local, start, part_size), starts, ahead=os.cpu_count())
        return hashlib.md5(b"".join(parts), usedforsecurity=False).hexdigest()

    try:
        if _is_on_disk(other.location):
            return md5(local) == md5(other)
        checksum, _, count = (_etag(other) or "").partition("-")
        if count:
            return checksum in map(md5_of_parts, _likely_part_sizes(size, int(count)))
        return bool(checksum) and checksum == md5(local).hex()
    except (FileChangedError, FileNotFoundError, PermissionError):
        return False  # The copy takes the new version, or reports the error.


def _likely_part_sizes(size: int, count: int) -> list[int]:
    """An ETag does not give the size of its parts. Each guess costs a pass over the file."""
    if count == 1:
        return [size]
    least = -(-size // (count * _MIB)) * _MIB
    guesses = dict.fromkeys([*_USUAL_PART_SIZES, least])
    return [guess for guess in guesses if -(-size // guess) == count]


def _etag(file: File) -> str | None:
    """Other stores' versions say nothing about the bytes, and two files may share one."""
    is_etag = file.location.store.scheme == "s3" and _ETAG.fullmatch(file.stat.version)
    return file.stat.version if is_etag and file.has_stamp else None


def _is_on_disk(location: Location) -> bool:
    return location.store.scheme == "file"
