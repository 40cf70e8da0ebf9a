"""The checksums that go with a request's body, and the one that an ETag may be."""

import base64
import functools
import hashlib
import re
from collections.abc import Sequence
from types import ModuleType

from tffs.plugin import FileChecksum, Stat, hold_forks

_MIB = 1 << 20

# A smaller piece takes under 40 µs, and getting the GIL back can take 5 ms.
_RELEASE_GIL_FROM = 256 << 10

# An MD5, or the MD5 of the parts' MD5s and their number. Some gateways give every object zeros.
_MD5_ETAG = re.compile(r"(?!0{32})([0-9a-f]{32})(?:-([1-9][0-9]{0,4}))?")

# Of tffs, boto3 and aws; rclone; MinIO's clients; s5cmd and s3fs; and copies inside S3 by tffs.
_USUAL_PART_SIZES = [size * _MIB for size in (8, 5, 16, 50, 128)]


def crc32c_header(pieces: Sequence[memoryview]) -> str:
    crc32c, checksum = _crc32c_module().crc32c, 0
    for piece in pieces:
        checksum = crc32c(piece, checksum, len(piece) >= _RELEASE_GIL_FROM)
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()


@functools.cache
def _crc32c_module() -> ModuleType:
    with hold_forks():
        import crc32c  # Slow to import, and only multipart uploads need it.

    return crc32c


def md5_header(pieces: Sequence[bytes | memoryview]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return base64.b64encode(digest.digest()).decode()


def checksum_in_etag(stat: Stat) -> FileChecksum | None:
    """An encrypted object's ETag looks like an MD5 too, but matches no other bytes."""
    match = _MD5_ETAG.fullmatch(stat.version)
    if match is None:
        return None
    part_sizes = _likely_part_sizes(stat.size, int(match[2])) if match[2] else None
    return FileChecksum("md5", match[1], part_sizes)


def _likely_part_sizes(size: int, count: int) -> tuple[int, ...]:
    """An ETag gives the number of its parts, but not their size."""
    if count == 1:
        return (size,)
    least = -(-size // (count * _MIB)) * _MIB
    guesses = dict.fromkeys([*_USUAL_PART_SIZES, least or _MIB])
    return tuple(guess for guess in guesses if -(-size // guess) == count)
