"""The checksums of an upload's part, computed while other threads run."""

import base64
import ctypes
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import google_crc32c

# Less takes under 40 microseconds, and getting the GIL back can take far longer.
_WORTH_RELEASING_GIL = 256 << 10

# Indexing gives private copies, whose argument types no other library can change.
_get_buffer = ctypes.pythonapi["PyObject_GetBuffer"]
_release_buffer = ctypes.pythonapi["PyBuffer_Release"]


def crc32c(pieces: Sequence[memoryview]) -> str:
    """In base64, as S3's headers have it."""
    checksum = functools.reduce(_extend, pieces, 0)
    return base64.b64encode(checksum.to_bytes(4, "big")).decode()


def md5(pieces: Sequence[memoryview]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return base64.b64encode(digest.digest()).decode()


def _extend(checksum: int, piece: memoryview) -> int:
    """google-crc32c releases the GIL only for a MiB or more of `bytes`, so call its C function."""
    extend = _c_function() if len(piece) >= _WORTH_RELEASING_GIL else None
    if extend is None:
        return int(google_crc32c.extend(checksum, piece))
    # `from_buffer` refuses read-only memory. A Py_buffer is 11 words or fewer, the address first.
    buffer = (ctypes.c_void_p * 11)()
    try:
        _get_buffer(ctypes.py_object(piece), buffer, 0)
        return int(extend(checksum, buffer[0], piece.nbytes))
    finally:
        _release_buffer(buffer)


@functools.cache
def _c_function() -> Any:
    """None where the package was built without its C library, or hides that library's symbols."""
    try:
        extend = ctypes.CDLL(google_crc32c.extend.__self__.__file__).crc32c_extend
    except (AttributeError, OSError):
        return None
    extend.argtypes = ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t
    extend.restype = ctypes.c_uint32
    return extend
