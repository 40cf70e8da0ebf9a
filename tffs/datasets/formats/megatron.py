"""The `.idx` that Megatron and fairseq write beside a `.bin` of tokens.

After the header come an int32 length for each sequence, and then an int64 offset for each.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy

from tffs.formats.errors import Damaged

_MAGIC = b"MMIDIDX\0\0"

# The magic, the version, the dtype's code and the sequences. Megatron adds 8 bytes to fairseq's.
_HEADER = struct.Struct("<9sQBQ")

_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


def describe(
    read: Callable[[int, int], bytes | memoryview], size: int
) -> tuple[numpy.dtype[Any], int] | None:
    """The dtype and the bytes of the `.bin`. None for another kind of index, or one of floats.

    Forks disagree on which of the codes 6 and 7 is float32.
    """
    head = bytes(read(0, min(size, _HEADER.size)))
    if not head.startswith(_MAGIC):
        return None
    _, _, code, count = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    start = _HEADER.size if size == _HEADER.size + 12 * count else _HEADER.size + 8
    if size < start + 12 * count:
        raise Damaged(f"The index is cut short: {size} bytes cannot hold {count} sequences")
    if code not in _DTYPES:
        return None
    dtype = numpy.dtype(_DTYPES[code])
    if not count:
        return dtype, 0
    length = int.from_bytes(read(start + 4 * count - 4, 4), "little")
    offset = int.from_bytes(read(start + 12 * count - 8, 8), "little")
    return dtype, offset + length * dtype.itemsize
