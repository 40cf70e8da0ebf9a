import base64
import sys

import google_crc32c
import pytest

from tests.support.filesystems import noise
from tffs_s3 import checksums

DATA = noise(3 << 20)
KINDS = {
    "bytes": lambda: memoryview(DATA),
    "writable": lambda: memoryview(bytearray(DATA)),
    "read-only": lambda: memoryview(bytearray(DATA)).toreadonly(),
}


@pytest.mark.parametrize("has_c_function", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_pieces_of_any_memory_give_the_checksum_of_the_whole(kind, has_c_function, monkeypatch):
    if not has_c_function:
        monkeypatch.setattr(checksums, "_c_function", lambda: None)
    view = KINDS[kind]()
    pieces = [view[1:7], view[7:2_000_000], view[:0], view[2_000_000:]]
    expected = google_crc32c.Checksum(DATA[1:]).digest()
    assert base64.b64decode(checksums.crc32c(pieces)) == expected
    for piece in pieces:
        piece.release()  # This raises if the memory is still exported.


@pytest.mark.skipif(sys.platform != "linux", reason="other wheels may hide the C function")
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_piece_avoids_the_function_that_keeps_the_gil(kind, monkeypatch):
    assert checksums._c_function() is not None
    monkeypatch.delattr(google_crc32c, "extend")
    assert checksums.crc32c([KINDS[kind]()])
