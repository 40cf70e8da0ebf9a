"""The files that hold blocks, eight neighbours to an entry.

A block is written in place, and believed only if its identity and checksum are right. So a missing,
torn, damaged or foreign one is a miss, and reading needs no lock.

Block `i` of a file is in slot `i % 8` of its entry, whose modification time is its last use. A slot
takes whole pages, and an empty one is a hole. It holds, with integers little-endian:

    "TFFSBLK" | u8 version | u64 offset | u64 length | u32 n | n bytes of identity | u64 XXH3 | data
"""

import contextlib
import hashlib
import json
import os
import re
import struct
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import xxhash

from tffs.cache.names import FileKey

_FORMAT_VERSION = 2

# With a file for each block, a large read spent a third of its time opening and closing them.
BLOCKS_PER_ENTRY = 8

_MAGIC = b"TFFSBLK"
_CHECKSUM_BYTES = 8
_NAME = re.compile(r"[0-9a-f]{16}\.block")
_FOLDERS = "0123456789abcdef"

# What a file takes from a disk is a whole number of these.
PAGE = 4096

_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


class Addition(NamedTuple):
    """Blocks that are about to be written to one entry."""

    key: int
    blocks: int
    charge: int
    full_charge: int  # Of the entry with all its blocks.
    is_start: bool  # If not, a new file takes one more page, for its first bytes.
    visited: int  # A bit for each slot that the read counts as a visit to.


class Entries:
    """The entries of one file version. Their keys are consecutive, and so are its blocks' locks."""

    def __init__(self, root: str, file: FileKey, block_size: int) -> None:
        self._root = root
        self._size = file.size
        self._block_size = block_size
        self._identity = json.dumps([*file.name, file.version, file.size]).encode()
        head = struct.Struct(f"<7sBQQI{len(self._identity)}sQ")
        self._pack, self._head_size = head.pack, head.size
        self._slot_size = round_to_pages(self._head_size + block_size)
        digest = hashlib.sha256(b"%d %s" % (block_size, self._identity)).digest()
        self._first_key = int.from_bytes(digest[:8], "big") >> 6
        self.first_lock = self._first_key * BLOCKS_PER_ENTRY

    def length(self, index: int) -> int:
        return min(self._block_size, self._size - index * self._block_size)

    def charge(self, index: int) -> int:
        """What a block takes of the disk."""
        return round_to_pages(self._head_size + self.length(index))

    @staticmethod
    def split(indices: range) -> Iterator[range]:
        """Cut a run of blocks where one entry ends and the next begins."""
        start = indices.start
        while start < indices.stop:
            stop = min(start - start % BLOCKS_PER_ENTRY + BLOCKS_PER_ENTRY, indices.stop)
            yield range(start, stop)
            start = stop

    def additions(self, indices: range, unvisited: Container[int]) -> list[Addition]:
        """What storing a run of blocks would add to each entry."""
        additions = []
        for run in self.split(indices):
            number, slot = divmod(run.start, BLOCKS_PER_ENTRY)
            last = min((number + 1) * BLOCKS_PER_ENTRY, -(-self._size // self._block_size)) - 1
            charge = self._end(run[-1]) - slot * self._slot_size
            key = self._first_key + number
            visited = sum(1 << index % BLOCKS_PER_ENTRY for index in run if index not in unvisited)
            additions.append(Addition(key, len(run), charge, self._end(last), not slot, visited))
        return additions

    def may_have(self, index: int) -> bool:
        return os.access(self._path(index), os.F_OK)

    def first_written(self, indices: range) -> int:
        """The first block that has been begun, whether or not it is right, or else the end."""
        for run in self.split(indices):
            with contextlib.suppress(OSError), self._opened(run.start) as descriptor:
                for index in run:
                    head = self._head(index, 0)[:-_CHECKSUM_BYTES]
                    if os.pread(descriptor, len(head), self._start(index)) == head:
                        return index
        return indices.stop

    def read_into(self, first: int, blocks: Sequence[Sequence[memoryview]], now: int | None) -> int:
        """Fill neighbouring blocks of one entry, each in one or more views. `now` notes its use.

        Returns how many in a row are right. The others may hold rubbish.
        """
        head_size, slot_size = self._head_size, self._slot_size
        heads = [bytearray(head_size) for _ in blocks]
        padding = bytearray(slot_size - head_size - self._block_size)
        buffers: list[bytearray | memoryview] = []
        for head, views in zip(heads, blocks, strict=True):
            buffers += (padding, head, *views)
        right = 0
        with contextlib.suppress(OSError), self._opened(first) as descriptor:
            left = os.preadv(descriptor, buffers[1:], self._start(first))
            # Hashing empties the processor's caches, so the rest is quicker when done in one go.
            checksums = list(map(_checksum, blocks[: -(-left // slot_size)]))
            for index, checksum in enumerate(checksums, first):
                is_whole = left >= slot_size or left >= head_size + self.length(index)
                if not (is_whole and heads[right] == self._head(index, checksum)):
                    break
                left -= slot_size
                right += 1
            if right and now is not None:
                os.utime(descriptor, ns=(now, now))  # Last, since it fails on a read-only disk.
        return right

    def write(self, index: int, data: bytes, now: int) -> None:
        path, start = self._path(index), self._start(index)
        head = self._head(index, _checksum([data]))
        try:
            descriptor = os.open(path, _WRITE_FLAGS, 0o600)
        except FileNotFoundError:
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.dirname(path), 0o700)
            descriptor = os.open(path, _WRITE_FLAGS, 0o600)
        try:
            if start:
                os.pwrite(descriptor, _MAGIC, 0)  # By which `scan` knows the file as ours.
            written = os.pwritev(descriptor, [head, data], start)
            while written < len(head) + len(data):  # On a full disk, the next write says so.
                written += os.pwrite(descriptor, (head + data)[written:], start + written)
            os.utime(descriptor, ns=(now, now))
        finally:
            os.close(descriptor)

    def spoil(self, indices: range) -> None:
        """Make blocks fail their checksums, so that they are fetched again as damaged ones are."""
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        for run in self.split(indices):
            with contextlib.suppress(OSError), self._opened(run.start, flags) as descriptor:
                for index in run:
                    head, start = self._head(index, 0), self._start(index)
                    identity = head[:-_CHECKSUM_BYTES]
                    if os.pread(descriptor, len(identity), start) == identity:
                        os.pwrite(descriptor, head, start)

    @contextlib.contextmanager
    def _opened(self, index: int, flags: int = _READ_FLAGS) -> Iterator[int]:
        descriptor = os.open(self._path(index), flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _path(self, index: int) -> str:
        return entry_path(self._root, self._first_key + index // BLOCKS_PER_ENTRY)

    def _start(self, index: int) -> int:
        return index % BLOCKS_PER_ENTRY * self._slot_size

    def _end(self, index: int) -> int:
        return self._start(index) + self.charge(index)

    def _head(self, index: int, checksum: int) -> bytes:
        offset, identity = index * self._block_size, self._identity
        return self._pack(
            _MAGIC, _FORMAT_VERSION, offset, self.length(index), len(identity), identity, checksum
        )


def entry_path(root: str, key: int) -> str:
    return f"{root}/{key & 15:x}/{key:016x}.block"


def round_to_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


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
                if 0 <= key < 1 << 59 and file.path == entry_path(root, key) and _is_ours(file):
                    status = file.stat()
                    size = min(status.st_size, status.st_blocks * 512)  # Less its holes.
                    yield key, round_to_pages(size), status.st_mtime_ns


def _checksum(pieces: Sequence[bytes | memoryview]) -> int:
    """XXH3, which takes half the time of a CRC32C."""
    if len(pieces) == 1:
        return xxhash.xxh3_64_intdigest(pieces[0])
    state = xxhash.xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.intdigest()


def _is_ours(file: os.DirEntry[str]) -> bool:
    if not file.is_file(follow_symlinks=False):
        return False
    try:
        with open(file.path, "rb", buffering=0) as opened:
            return _MAGIC.startswith(opened.read(len(_MAGIC)))
    except OSError:
        return False
