"""One file for each block. docs/stored-formats.md describes it.

An entry is written in place, and believed only if its identity and checksum are right. So a torn,
damaged or foreign file is a miss, and reading needs no lock.
"""

import contextlib
import hashlib
import json
import os
import re
import struct
from collections.abc import Iterator

import google_crc32c

from tffs.cache.blocks import FileKey

FORMAT_VERSION = 1

_MAGIC = b"TFFSBLK"
_HEAD = struct.Struct("<7sBQQI")  # Magic, format version, offset, length, identity's length.
_CHECKSUM = struct.Struct("<I")
_NAME = re.compile(r"[0-9a-f]{16}\.block")
_FOLDERS = "0123456789abcdef"

# What a file takes from a disk is a whole number of these.
_PAGE = 4096


class Entries:
    """The entries of one file version. Their keys are consecutive, so a run is one lock's range."""

    def __init__(self, root: str, file: FileKey, block_size: int) -> None:
        self._root = root
        self._size = file.size
        self._block_size = block_size
        self._identity = json.dumps([*file.name, file.version, file.size]).encode()
        digest = hashlib.sha256(b"%d %s" % (block_size, self._identity)).digest()
        self.first_key = int.from_bytes(digest[:8], "big") >> 2

    def length(self, index: int) -> int:
        return min(self._block_size, self._size - index * self._block_size)

    def charge(self, index: int) -> int:
        size = _HEAD.size + len(self._identity) + _CHECKSUM.size + self.length(index)
        return round_to_pages(size)

    def exists(self, index: int) -> bool:
        return os.access(entry_path(self._root, self.first_key + index), os.F_OK)

    def read_into(self, index: int, buffer: memoryview, now: int) -> bool:
        """Fill `buffer` with a whole block, and note its use. After a miss it holds rubbish."""
        expected = self._head(index)
        head = bytearray(len(expected) + _CHECKSUM.size)
        try:
            descriptor = os.open(entry_path(self._root, self.first_key + index), _READ_FLAGS)
        except OSError:
            return False
        is_right = False
        try:
            if os.preadv(descriptor, [head, buffer], 0) != len(head) + len(buffer):
                return False
            if head != expected + _CHECKSUM.pack(google_crc32c.value(buffer)):
                return False
            is_right = True  # Even on a read-only disk, where the next call fails.
            os.utime(descriptor, ns=(now, now))
            return True
        except OSError:
            return is_right
        finally:
            os.close(descriptor)

    def write(self, index: int, data: bytes, now: int) -> None:
        path = entry_path(self._root, self.first_key + index)
        head = self._head(index) + _CHECKSUM.pack(google_crc32c.value(data))
        try:
            descriptor = os.open(path, _WRITE_FLAGS, 0o600)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            descriptor = os.open(path, _WRITE_FLAGS, 0o600)
        try:
            written = os.writev(descriptor, [head, data])
            while written < len(head) + len(data):  # On a full disk, the next write says so.
                written += os.write(descriptor, (head + data)[written:])
            os.utime(descriptor, ns=(now, now))
        except BaseException:
            remove(self._root, self.first_key + index)
            raise
        finally:
            os.close(descriptor)

    def _head(self, index: int) -> bytes:
        offset, identity = index * self._block_size, self._identity
        return (
            _HEAD.pack(_MAGIC, FORMAT_VERSION, offset, self.length(index), len(identity)) + identity
        )


_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK


def entry_path(root: str, key: int) -> str:
    return f"{root}/{key & 15:x}/{key:016x}.block"


def round_to_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def last_used(root: str, key: int) -> int:
    """When an entry was last read or written, or 0 if it is gone."""
    try:
        return os.stat(entry_path(root, key)).st_mtime_ns
    except FileNotFoundError:
        return 0


def remove(root: str, key: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(entry_path(root, key))


def scan(root: str) -> Iterator[tuple[int, int, int]]:
    """The (key, charge, last use) of every file that is named and begins as an entry does."""
    for folder in _FOLDERS:
        with contextlib.suppress(FileNotFoundError), os.scandir(f"{root}/{folder}") as files:
            for file in files:
                key = int(file.name[:16], 16) if _NAME.fullmatch(file.name) else -1
                if 0 <= key < 1 << 63 and file.path == entry_path(root, key) and _is_ours(file):
                    status = file.stat()
                    yield key, round_to_pages(status.st_size), status.st_mtime_ns


def _is_ours(file: os.DirEntry[str]) -> bool:
    if not file.is_file(follow_symlinks=False):
        return False
    try:
        with open(file.path, "rb", buffering=0) as opened:
            return _MAGIC.startswith(opened.read(len(_MAGIC)))
    except OSError:
        return False
