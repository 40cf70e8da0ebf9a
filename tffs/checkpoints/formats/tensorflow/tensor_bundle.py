"""TensorFlow checkpoints: the index's entries, string tensors and the `checkpoint` file."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from tffs.checkpoints.formats.sharding import tile
from tffs.checkpoints.formats.tensorflow import sorted_table
from tffs.formats import crc
from tffs.formats.arrays import Array, Box, Shape, checked_shape, dtype_named
from tffs.formats.errors import Damaged, Refused
from tffs.formats.messages import Schema

MAX_INDEX = 256 << 20  # It is read whole.
MAX_SLICES = 20_000  # Of one variable, to bound the time that checking them takes.

_SCHEMA = Schema(
    Header={1: "uint64 shard_count", 2: "int32 endianness", 3: "Version version"},
    V1Header={1: "repeated bytes meta"},
    Version={2: "uint64 min_consumer", 3: "repeated int32 bad_consumers"},
    Entry={
        1: "int32 dtype",
        2: "Shape shape",
        3: "uint64 shard",
        4: "uint64 offset",
        5: "uint64 size",
        6: "fixed32 crc",
        7: "repeated Slice slices",
    },
    Shape={2: "repeated Dim dims"},
    Dim={1: "int64 size"},
    Slice={1: "repeated Extent extents"},
    Extent={1: "int64 start", 2: "oneof int64 length"},
)

# By their numbers, from 1. Quantized types are given as the integers that hold them.
_DTYPE_NAMES = """
    float32 float64 int32 uint8 int16 int8 string complex64 int64 bool int8 uint8 int32 bfloat16
    int16 uint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn
    float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn
"""
_NAMES = dict(enumerate(_DTYPE_NAMES.split(), start=1))
DTYPES = set(_NAMES.values()) - {"string", "resource", "variant"}

_LATEST = re.compile(
    rb"""^\s*model_checkpoint_path\s*:\s*(["'])((?:\\.|[^\\\n])*?)\1""", re.MULTILINE
)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))")
_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


@dataclass(slots=True)
class BundleEntry:
    """One entry. A sliced variable has `parts` in place of bytes of its own."""

    dtype: str
    shape: Shape
    shard: int
    offset: int
    size: int
    crc: int
    slices: Sequence[Any]
    parts: list[tuple[Box, "BundleEntry"]] = field(default_factory=list)

    @property
    def lacks_slices(self) -> bool:
        covered = sum(math.prod(part.shape) for _, part in self.parts)
        return bool(self.slices) and covered < math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class BundleIndex:
    shard_count: int
    swapped: bool
    records: dict[str, BundleEntry]


def parse_index(data: bytes) -> BundleIndex:
    pairs = sorted_table.items(data)
    key, header = next(pairs, (None, b""))
    if key != b"":
        raise Damaged("The index has no header")
    shard_count, swapped = _header(header)
    records = {key: _record(key, value, shard_count) for key, value in pairs}
    extents = sorted(
        (record.shard, record.offset, record.size, key)
        for key, record in records.items()
        if record.size and not record.slices
    )
    for before, (shard, offset, _, key) in itertools.pairwise(extents):
        if shard == before[0] and offset < before[1] + before[2]:
            raise Damaged(f"Tensor {_shown(key)} overlaps the one before it")
    named = {}
    for key, record in records.items():
        if not key.startswith(b"\0"):
            if record.slices:
                _find_parts(key, record, records)
            named[key.decode(errors="backslashreplace")] = record
    return BundleIndex(shard_count, swapped, named)


def check_crc(name: str, expected: int, actual: int) -> None:
    if crc.mask(actual) != expected:
        raise Damaged(f"Tensor {name!r:.200} fails its CRC check")


def decode_strings(name: str, record: BundleEntry, data: bytes, *, swapped: bool) -> Array:
    """An array of `bytes` objects."""
    sizes, position = [], 0
    for _ in range(math.prod(record.shape)):
        size, position = sorted_table.read_varint(data, position)
        sizes.append(size)
    if position + 4 + sum(sizes) != len(data):
        raise Damaged(f"The string lengths of tensor {name!r:.200} do not add up")
    order: Any = "big" if swapped else "little"
    running = crc.crc32c(b"".join(size.to_bytes(8 if size >> 32 else 4, order) for size in sizes))
    check_crc(name, record.crc, crc.crc32c(data[position:], running))
    edges = itertools.accumulate(sizes, initial=position + 4)
    strings = numpy.empty(len(sizes), object)
    strings[:] = [data[start:end] for start, end in itertools.pairwise(edges)]
    return strings.reshape(record.shape)


def latest_prefix(text: bytes) -> str:
    """What a `checkpoint` file names as the latest."""
    match = _LATEST.search(text[: 16 << 10])
    if match is None:
        raise Damaged("It has no model_checkpoint_path")

    def unescape(escape: re.Match[bytes]) -> bytes:
        octal, hexadecimal, other = escape.groups()
        if other:
            return _LETTERS.get(other, other)
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])

    return _ESCAPE.sub(unescape, match[2]).decode(errors="replace")


def _header(data: bytes) -> tuple[int, bool]:
    if _SCHEMA.parse("V1Header", data).meta:
        raise Refused(
            "This is a V1 TensorFlow checkpoint, a format from before 2017. "
            "Load it in TensorFlow and save it again"
        )
    header = _SCHEMA.parse("Header", data)
    if header.version.min_consumer > 1 or 1 in header.version.bad_consumers:
        raise Refused("The checkpoint needs a newer reader than version 1 of its format")
    return header.shard_count, header.endianness == 1


def _record(key: bytes, data: bytes, shard_count: int) -> BundleEntry:
    entry = _SCHEMA.parse("Entry", data)
    shard, size, slices = entry.shard, entry.size, list(entry.slices)
    what = f"tensor {_shown(key)}"
    dtype = _NAMES.get(entry.dtype, f"dtype {entry.dtype}")
    shape = checked_shape([dim.size for dim in entry.shape.dims], what)
    if not slices:
        count = math.prod(shape)
        if shard >= shard_count:
            raise Damaged(f"The shard of {what} is number {shard}, of {shard_count}")
        if (
            size != count * dtype_named(dtype).itemsize
            if dtype in DTYPES
            else dtype == "string" and size < count + 4
        ):
            raise Damaged(f"The {size} bytes of {what} do not fit {dtype} of shape {list(shape)}")
    return BundleEntry(dtype, shape, shard, entry.offset, size, entry.crc, slices)


def _find_parts(key: bytes, record: BundleEntry, records: dict[bytes, BundleEntry]) -> None:
    """Fill `record.parts`. Slices may be missing, as in a file that one task of a job wrote."""
    what = f"tensor {_shown(key)}"
    rank = len(record.shape)
    if len(record.slices) > MAX_SLICES:
        raise Damaged(f"There are over {MAX_SLICES} slices of {what}")
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in key)
    prefix = b"\0" + escaped + b"\0\1" + (bytes([1, rank]) if rank else b"\0")
    for message in record.slices:
        extents = [(e.start, e.length if e.HasField("length") else -1) for e in message.extents]
        box = tuple(
            range(start, size if length == -1 else start + length)
            for (start, length), size in zip(extents, record.shape, strict=False)
        )
        if len(extents) != rank or not all(
            0 <= axis.start <= axis.stop <= size
            for axis, size in zip(box, record.shape, strict=True)
        ):
            raise Damaged(f"A slice lies outside {what}")
        part = records.get(prefix + b"".join(map(_ordered_code, itertools.chain(*extents))))
        if part is not None:
            if part.slices or (part.dtype, part.shape) != (record.dtype, tuple(map(len, box))):
                raise Damaged(f"A slice does not match {what}")
            record.parts.append((box, part))
    boxes = [box for box, part in record.parts if 0 not in part.shape]
    if not record.lacks_slices and not tile(boxes, record.shape):
        raise Damaged(f"Slices of {what} overlap")


def _ordered_code(value: int) -> bytes:
    size = (max(value, ~value).bit_length() + 7) // 7
    return ((value % (1 << 8 * size)) ^ ((1 << size) - 1 << 7 * size)).to_bytes(size, "big")


def _shown(key: bytes) -> str:
    return repr(key[:200].decode(errors="backslashreplace"))
