"""CRC32C, and the masked form in which TensorFlow stores it.

The `crc32c` package lets its caller decide when to release the GIL. Libraries that always release
it took 5 ms for a 110 KB record beside a busy thread, where keeping it took 14 µs.
"""

from crc32c import crc32c as _crc32c

# Several threads check a tensor's chunks at once, whereas one thread reads a file's records.
_RELEASE_GIL_FOR_CHUNKS = 128 << 10
_RELEASE_GIL_FOR_RECORDS = 1 << 20


def crc32c(data: bytes | memoryview, running: int = 0) -> int:
    """The CRC of `data`, continued from `running`."""
    return _crc32c(data, running, len(data) >= _RELEASE_GIL_FOR_CHUNKS)


def mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFF_FFFF


def masked_crc32c(data: bytes | memoryview) -> int:
    return mask(_crc32c(data, 0, len(data) >= _RELEASE_GIL_FOR_RECORDS))
