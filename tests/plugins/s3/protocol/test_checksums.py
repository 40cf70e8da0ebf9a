import base64
import hashlib

import crc32c
import pytest

from tests.support.filesystems import noise
from tffs.plugin import FileChecksum, Stat
from tffs_s3 import S3Plugin
from tffs_s3.protocol import checksums

DATA = noise(3 << 20)
MD5 = hashlib.md5(b"abc").hexdigest()
KINDS = {
    "bytes": lambda: memoryview(DATA),
    "writable": lambda: memoryview(bytearray(DATA)),
    "read-only": lambda: memoryview(bytearray(DATA)).toreadonly(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_of_any_memory_give_the_checksum_of_the_whole(kind):
    view = KINDS[kind]()
    pieces = [view[1:7], view[7:2_000_000], view[:0], view[2_000_000:]]
    expected = crc32c.crc32c(DATA[1:]).to_bytes(4, "big")
    assert base64.b64decode(checksums.crc32c_header(pieces)) == expected
    for piece in pieces:
        piece.release()  # This raises if the memory is still exported.


def test_only_a_large_piece_releases_the_gil(monkeypatch):
    modes = []
    monkeypatch.setattr(crc32c, "crc32c", lambda data, running, mode: modes.append(mode) or 0)
    checksums.crc32c_header([memoryview(DATA)[:1000], memoryview(DATA)])
    assert modes == [False, True]


@pytest.mark.parametrize(
    ("etag", "size", "expected"),
    [
        (MD5, 3, FileChecksum("md5", MD5)),
        (f"{MD5}-1", 3, FileChecksum("md5", MD5, (3,))),
        (f"{MD5}-2", 9 << 20, FileChecksum("md5", MD5, (8 << 20, 5 << 20))),
        (f"{MD5}-2", 0, FileChecksum("md5", MD5, ())),
        (f"{MD5}-0", 3, None),
        ("0" * 32 + "-1", 3, None),
        ("0x8DC1", 3, None),
    ],
)
def test_an_etag_is_a_checksum_only_if_it_has_the_form_of_an_md5(etag, size, expected):
    assert S3Plugin("s3", {}).checksum(Stat(size, 0, False, etag)) == expected
