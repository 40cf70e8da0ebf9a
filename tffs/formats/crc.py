"""CRC32C, and the masked form in which TensorFlow stores it."""

from typing import Any

import google_crc32c

# The library takes only `bytes` and arrays. Other buffers are copied in pieces that stay in cache.
_PIECE = 256 << 10


def crc32c(data: Any, running: int = 0) -> int:
    """The CRC of bytes, a flat byte view or a contiguous array, continued from `running`."""
    if not isinstance(data, memoryview | bytearray):
        return int(google_crc32c.extend(running, data))
    view = memoryview(data)
    for start in range(0, len(view), _PIECE):
        running = google_crc32c.extend(running, bytes(view[start : start + _PIECE]))
    return running


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF


def masked_crc32c(data: Any) -> int:
    return mask(crc32c(data))
