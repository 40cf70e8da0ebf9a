"""Where the members of a zip file lie."""

import io
import struct
import zipfile
from dataclasses import dataclass
from typing import Any

from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged, Refused

LOCAL_HEADER = 30
_END_RECORD = 22

MAX_DIRECTORY = 256 << 20  # Over two million members.

_BEST_DEFLATE_RATIO = 1040

# Arrays of zeros do shrink a thousandfold, so a bomb must be over both of these limits.
_BOMB_BYTES = 2 << 30
_BOMB_RATIO = 500


@dataclass(frozen=True, slots=True)
class ZipMember:
    name: str
    size: int
    stored_size: int
    is_deflated: bool
    crc: int
    header_offset: int
    limit: int
    """Where whatever follows this member begins."""
    has_trailer: bool

    @property
    def likely_start(self) -> int:
        """Where the data begins, if the member ends right at `limit`. Only `start` is sure."""
        start = self.limit - self.stored_size
        if self.has_trailer and self.stored_size:
            start -= 24 if (start - 24) % 64 == 0 else 16  # torch aligns its data.
        return max(start, self.header_offset)

    def start(self, local_header: bytes) -> int:
        if not local_header.startswith(b"PK\x03\x04"):
            raise Damaged(f"The header of member {self.name!r:.200} is damaged")
        start = self.header_offset + LOCAL_HEADER + sum(struct.unpack("<HH", local_header[26:]))
        if start + self.stored_size > self.limit:
            raise Damaged(f"Member {self.name!r:.200} overlaps what follows it")
        return int(start)


def members(read: Read, size: int) -> tuple[dict[str, ZipMember], range]:
    """The files in stored order, and the bytes that the zip takes up. Others may surround it."""
    stream: Any = _ZipSource(read, size)
    try:
        with zipfile.ZipFile(stream) as archive:
            items = sorted(archive.infolist(), key=lambda item: item.header_offset)
            directory_offset = archive.start_dir
            end = min(stream.end_record + _END_RECORD + len(archive.comment), size)
    except _ReadFailed as failure:
        raise failure.error from failure.error.__cause__
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise Damaged(f"The zip file is truncated, or its directory is damaged: {error}") from None
    limits = [*(item.header_offset for item in items[1:]), directory_offset]
    found: dict[str, ZipMember] = {}
    for item, limit in zip(items, limits, strict=False):
        member = _member(item, min(limit, size))
        if not member.name.endswith("/") and found.setdefault(member.name, member) is not member:
            raise Damaged(f"Member {member.name!r:.200} appears twice")
    total = sum(member.size for member in found.values())
    if total > max(_BOMB_BYTES, _BOMB_RATIO * size):
        raise Damaged(f"A zip bomb: {size} bytes claim to inflate to {total}")
    return found, range(items[0].header_offset if items else directory_offset, end)


def _member(item: zipfile.ZipInfo, limit: int) -> ZipMember:
    what = f"Member {item.filename!r:.200}"
    if not 0 <= item.header_offset <= limit - LOCAL_HEADER - item.compress_size:
        raise Damaged(f"{what} overlaps what follows it")
    if item.flag_bits & 1:
        raise Refused(f"{what} is encrypted")
    if item.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Refused(f"{what} is compressed with method {item.compress_type}, not deflate")
    is_deflated = item.compress_type == zipfile.ZIP_DEFLATED
    if item.file_size > item.compress_size * (_BEST_DEFLATE_RATIO if is_deflated else 1):
        raise Damaged(f"{what} claims {item.file_size} bytes, but stores {item.compress_size}")
    return ZipMember(
        item.filename,
        item.file_size,
        item.compress_size,
        is_deflated,
        item.CRC,
        item.header_offset,
        limit,
        has_trailer=bool(item.flag_bits & 8),
    )


class _ReadFailed(Exception):
    """Carries an error past zipfile, which would report a network's fault as "not a zip file"."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _ZipSource:
    def __init__(self, read: Read, size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0
        self.end_record = 0  # Where the last one read starts. zipfile finds it, but does not say.

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        self._position = min(max(position, 0), self._size)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, length: int = -1) -> bytes:
        left = self._size - self._position
        length = left if length < 0 else min(length, left)
        if length > MAX_DIRECTORY:
            cause = f"The zip's directory claims {length} bytes, over the limit of {MAX_DIRECTORY}"
            raise _ReadFailed(Damaged(cause))
        try:
            data = self._read(self._position, length)
        except Exception as error:
            raise _ReadFailed(error) from None
        if (found := data.rfind(b"PK\x05\x06")) >= 0:
            self.end_record = max(self.end_record, self._position + found)
        self._position += len(data)
        return data
