"""CRC32C, and the masked form in which TensorFlow stores it."""

import ctypes
import functools
import logging
from typing import Any

import google_crc32c

# Less takes a few microseconds, and getting the interpreter's lock back can take longer.
_WORTH_UNLOCKING = 128 << 10

if google_crc32c.implementation != "c":
    logging.getLogger("tffs").warning(
        "google-crc32c has fallen back to pure Python, so checksums of TFRecords, checkpoints and "
        "uploads are very slow. Install one of its binary wheels, or build its C extension."
    )


def crc32c(data: Any, running: int = 0) -> int:
    """The CRC of any contiguous bytes-like object, continued from `running`."""
    return int(google_crc32c.extend(running, data))


def crc32c_in_parallel(view: memoryview, running: int = 0) -> int:
    """`crc32c` of a flat, writable view, while other threads run.

    google-crc32c keeps the interpreter's lock for all but `bytes`, so its C function is called.
    """
    extend = _native_extend()
    if extend is None or len(view) < _WORTH_UNLOCKING:
        return crc32c(view, running)
    return int(extend(running, ctypes.byref(ctypes.c_char.from_buffer(view)), len(view)))


@functools.cache
def _native_extend() -> Any:
    """None where the package was built without the C library, or hides its symbols."""
    try:
        extend = ctypes.CDLL(google_crc32c._crc32c.__file__).crc32c_extend
    except (AttributeError, OSError):
        return None
    extend.argtypes = ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t
    extend.restype = ctypes.c_uint32
    return extend


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF


def masked_crc32c(data: Any) -> int:
    return mask(google_crc32c.extend(0, data))  # One call fewer counts for small records.
