"""CRC32C, and the masked form in which TensorFlow stores it."""

from typing import Any

import google_crc32c


def crc32c(data: Any, running: int = 0) -> int:
    """The CRC of any contiguous bytes-like object, continued from `running`."""
    return int(google_crc32c.extend(running, data))


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF


def masked_crc32c(data: Any) -> int:
    return mask(crc32c(data))
