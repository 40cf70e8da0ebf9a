""".npy: a Python literal that describes one array, then the array."""

import ast
import math
import re
from dataclasses import replace
from typing import Any

import numpy

from tffs.formats.arrays import Layout, Undecodable, checked_shape
from tffs.formats.errors import Damaged

MAGIC = b"\x93NUMPY"

_MAX_HEADER = 65_535  # NumPy itself stops at 10,000.
_TYPE_CODE = re.compile(r"[<>|=]?(?:[biufcSUVO?]\d{0,9}|[Mm]8(?:\[[1-9]?\d{0,8}[a-zA-Z]{1,2}\])?)")


def data_offset(head: bytes) -> int:
    """Where the header ends, from the first 12 bytes."""
    if not head.startswith(MAGIC) or len(head) < 12:
        raise Damaged("The .npy header is missing or truncated")
    if head[6] not in (1, 2, 3):
        raise Damaged(f"The .npy version {head[6]}.{head[7]} is unknown")
    length = int.from_bytes(head[8 : _text_offset(head)], "little")
    if length > _MAX_HEADER:
        raise Damaged(f"The .npy header claims {length} bytes, over the limit of {_MAX_HEADER}")
    return _text_offset(head) + length


def parse(head: bytes, size: int) -> Layout | Undecodable:
    """Describe a file of `size` bytes from its first `data_offset` or more."""
    start = data_offset(head)
    if start > len(head):
        raise Damaged("The .npy header is truncated")
    try:
        text = head[_text_offset(head) : start].decode("utf-8" if head[6] == 3 else "latin-1")
        header = _literal(text)
        fortran_order, sizes = header["fortran_order"], header["shape"]
        if len(header) != 3 or not isinstance(fortran_order, bool):
            raise ValueError("its keys are wrong")
        dtype = _dtype(header["descr"])
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RuntimeError,
        MemoryError,
        OverflowError,
    ) as error:
        raise Damaged(f"The .npy header is not valid: {error!s:.200}") from None
    shape = checked_shape(sizes, "the array")
    if dtype.hasobject:
        return Undecodable("object", shape, size - start, "an array of objects is a pickle")
    if not dtype.itemsize:
        return Undecodable(str(dtype), shape, 0, "its elements have no size")
    native = dtype.newbyteorder("=")
    swapped = native != dtype
    if swapped and dtype != native.newbyteorder():
        return Undecodable(str(dtype), shape, size - start, "its fields mix byte orders")
    if math.prod(filter(None, shape)) * dtype.itemsize >> 62:  # NumPy minds even if it is empty.
        raise Damaged(f"The array claims the impossibly large shape {list(shape)}")
    layout = Layout.packed(native, shape[::-1] if fortran_order else shape, start, swapped=swapped)
    if start + layout.nbytes > size:
        raise Damaged(f"The array is truncated: it needs {start + layout.nbytes} bytes, not {size}")
    return replace(layout, shape=shape, strides=layout.strides[::-1]) if fortran_order else layout


def _text_offset(head: bytes) -> int:
    return 10 if head[6] == 1 else 12


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except SyntaxError:  # Python 2 wrote some integers as `3L`.
        return ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text.strip()))


def _dtype(description: Any) -> numpy.dtype[Any]:
    _check_codes(description)
    dtype: numpy.dtype[Any] = numpy.lib.format.descr_to_dtype(description)
    return dtype


def _check_codes(description: Any) -> None:
    """NumPy reads a small language in dtype strings, of which it writes only these."""
    if isinstance(description, list):
        for field in description:
            _check_codes(field[1])
    elif not isinstance(description, str) or not _TYPE_CODE.fullmatch(description):
        raise ValueError(f"the dtype {description!r:.50} is unknown")
