"""safetensors: a length, a JSON header, then the tensors back to back."""

import json
import math
from collections.abc import Iterable, Mapping

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.arrays import (
    FLOAT4_PAIRS,
    Layout,
    Read,
    Shape,
    Undecodable,
    are_counts,
    checked_shape,
    dtype_named,
)
from tffs.formats.errors import Damaged

MAX_HEADER = 100_000_000  # The reference reader's limit.
METADATA = "__metadata__"

_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I16": "int16",
    "U16": "uint16",
    "F16": "float16",
    "BF16": "bfloat16",
    "I32": "int32",
    "U32": "uint32",
    "F32": "float32",
    "C64": "complex64",
    "F64": "float64",
    "I64": "int64",
    "U64": "uint64",
}
_PACKED = {
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}

CODES = {name: code for code, name in _NAMES.items()}
"""The dtypes that can be written, by the name that NumPy and torch share."""


def parse(
    read: Read, size: int, *, float4: bool = False
) -> tuple[dict[str, Layout | Undecodable], dict[str, str]]:
    """The tensors, in the header's order, and the metadata. `float4` gives F4 as FLOAT4_PAIRS."""
    length = int.from_bytes(read(0, 8), "little")
    if length > MAX_HEADER:
        raise Damaged(f"The header claims {length} bytes, over the limit of {MAX_HEADER}")
    start = 8 + length
    if start > size:
        raise Damaged(f"The file is truncated: its header needs {start} bytes, and it has {size}")
    header = parse_object(read(8, length), "The safetensors header")
    metadata = header.pop(METADATA, None)
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise Damaged("The metadata does not map strings to strings")
    tensors = {name: _describe(name, fields, start, float4) for name, fields in header.items()}
    end = 0
    for (first, last), name in sorted(
        (item["data_offsets"], name) for name, item in header.items()
    ):
        if first != end:
            fault = "overlaps the one before it" if first < end else "follows a gap"
            raise Damaged(f"Tensor {name!r:.200} {fault}")
        end = last
    if start + end != size:
        fault = "is truncated" if start + end > size else "has bytes after its last tensor"
        raise Damaged(f"The file {fault}: its header describes {start + end} bytes, not {size}")
    return tensors, metadata


def in_file_order(dtypes: Mapping[str, str]) -> list[str]:
    """The tensors' names, wide elements first, so that each is aligned when the file is mapped."""
    return sorted(dtypes, key=lambda name: -dtype_named(dtypes[name]).itemsize)


def build_header(tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str]) -> bytes:
    """All that precedes the data of these (name, dtype, shape), which follows in the same order."""
    header: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for name, dtype, shape in tensors:
        code = CODES[dtype]
        end = offset + math.prod(shape) * dtype_named(dtype).itemsize
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(f"The header would take {len(text)} bytes, over the limit of {MAX_HEADER}")
    return len(text).to_bytes(8, "little") + text


def _describe(name: str, fields: object, start: int, float4: bool) -> Layout | Undecodable:
    what = f"tensor {name!r:.200}"
    if not isinstance(fields, dict):
        raise Damaged(f"The entry of {what} is not a JSON object")
    code, offsets = fields.get("dtype"), fields.get("data_offsets")
    if not isinstance(code, str) or not (code in _NAMES or code in _PACKED):
        raise Damaged(f"The dtype {code!r:.50} of {what} is unknown")
    if not isinstance(offsets, list) or len(offsets) != 2 or not are_counts(offsets):
        raise Damaged(f"The data_offsets of {what} are not two non-negative integers")
    shape = checked_shape(fields.get("shape"), what)
    length = offsets[1] - offsets[0]
    bits = _PACKED[code][1] if code in _PACKED else dtype_named(_NAMES[code]).itemsize * 8
    if math.prod(shape) * bits != length * 8:
        raise Damaged(f"The {length} bytes of {what} do not fit {code} of shape {list(shape)}")
    if code == "F4" and float4 and shape[-1] % 2 == 0:
        return Layout.packed(FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2), start + offsets[0])
    if code in _PACKED:
        reason = f"{code} packs values into {bits} bits"
        reason += ', so pass framework="torch"' * (code == "F4" and not float4)
        return Undecodable(_PACKED[code][0], shape, length, reason)
    return Layout.packed(dtype_named(_NAMES[code]), shape, start + offsets[0])
