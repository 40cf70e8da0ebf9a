"""The protobuf wire format. Bad bytes raise Damaged, which is a ValueError."""

from collections.abc import Iterator
from typing import Any

from tffs.formats.errors import Damaged

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The unsigned 64-bit number at `position`, and the position after it."""
    value = 0
    try:
        for shift in range(0, 70, 7):
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value & 0xFFFF_FFFF_FFFF_FFFF, position
    except IndexError:
        raise Damaged("A number is cut short") from None
    raise Damaged("A number is longer than 10 bytes")


def signed(value: int) -> int:
    """The int64 that a varint stands for."""
    return value - (1 << 64) if value >> 63 else value


def fields(data: bytes | memoryview) -> Iterator[tuple[int, int, Any]]:
    """Yield (field number, wire type, value): a slice of `data` for BYTES, else an unsigned int."""
    position, end = 0, len(data)
    while position < end:
        tag = data[position]
        if tag < 0x80:
            position += 1
        else:
            tag, position = read_varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if not number:
            raise Damaged("A field has the number 0")
        if wire_type in (VARINT, BYTES):
            if position < end and (size := data[position]) < 0x80:
                position += 1
            else:
                size, position = read_varint(data, position)
            if wire_type == VARINT:
                yield number, VARINT, size
                continue
        elif wire_type in (FIXED32, FIXED64):
            size = 4 if wire_type == FIXED32 else 8
        else:
            raise Damaged(f"Field {number} has the unknown wire type {wire_type}")
        if position + size > end:
            raise Damaged(f"Field {number} is cut short")
        value = data[position : position + size]
        position += size
        yield number, wire_type, value if wire_type == BYTES else int.from_bytes(value, "little")
