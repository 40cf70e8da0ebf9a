"""Rebuilds the NumPy scalars and arrays in a pickle."""

import io
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy

from tffs.checkpoints.formats.torch.unpickler import (
    Builders,
    GlobalName,
    Unfinished,
    as_bytes,
    unpickle,
)
from tffs.checkpoints.state.stored import Placeholder
from tffs.formats.arrays import Array, Shape, Undecodable, checked_shape, dtype_named
from tffs.formats.errors import Damaged, Refused

_PLAIN_CODE = re.compile(r"[biufcSU][1-9]\d{0,7}")

# NumPy pickles the dtypes of ml_dtypes, as JAX uses them, by their class.
_EXTENDED = re.compile(r"(?:ml_dtypes|jax\.numpy)\.(bfloat16|float8_\w+)")


def object_array(pickle: bytes, shape: Shape) -> Array:
    """What follows the header of an .npy file of objects."""

    def found(value: Any) -> Any:
        if isinstance(value, Undecodable):
            raise Refused(f"An array of objects holds another, and {value.reason}. Use numpy.load")
        return value

    array = unpickle(io.BytesIO(pickle), builders(found))
    if not isinstance(array, numpy.ndarray) or array.shape != shape:
        raise Damaged(f"The pickle is no array of objects of shape {list(shape)}")
    return array


def builders(found: Callable[[Any], Any]) -> Builders:
    """`found` is given each array, or an Undecodable, and returns what takes its place."""

    def found_array(*args: Any) -> Any:
        array = _array(*args)
        return array if isinstance(array, Placeholder) else found(array)

    def finish_array(state: Any) -> Any:
        shape, dtype, is_fortran, data = state[-4:]
        return found_array(data, dtype, shape, "F" if is_fortran is True else "C")

    def finish_masked(state: Any) -> Any:
        shape = checked_shape(state[1], "a NumPy array")
        return found(Undecodable("masked", shape, 0, "masked arrays are not supported"))

    table: dict[str, Callable[..., Any]] = {
        "numpy.dtype": _new_dtype,
        "numpy.ma.core._mareconstruct": lambda *_: Unfinished(
            "numpy.ma.MaskedArray", finish_masked
        ),
    }
    for core in "numpy.core", "numpy._core":
        table[f"{core}.multiarray._reconstruct"] = lambda *_: Unfinished(
            "numpy.ndarray", finish_array
        )
        table[f"{core}.multiarray.scalar"] = _scalar
        table[f"{core}.numeric._frombuffer"] = found_array
    return table


def _new_dtype(code: Any, *flags: Any) -> Placeholder:
    if type(code) is str and _PLAIN_CODE.fullmatch(code):
        return Unfinished("numpy.dtype", partial(_finish_dtype, code))
    if type(code) is GlobalName and (name := _EXTENDED.fullmatch(code.name)):
        return Unfinished("numpy.dtype", lambda state: dtype_named(name[1]))
    return Placeholder("numpy.dtype", (code, *flags))


def _finish_dtype(code: str, state: Any) -> numpy.dtype[Any]:
    return numpy.dtype({"<": "<", ">": ">", "|": "|", "=": "="}[as_bytes(state[1]).decode()] + code)


def _scalar(dtype: Any, data: Any = b"") -> Any:
    if not isinstance(dtype, numpy.dtype):
        return Placeholder("numpy.generic", (dtype, data))
    _check_text(array := _array(data, dtype, (), "C"))
    return array[()]


def _rare_array(data: Any, dtype: Any, shape: Shape) -> Any:
    """An array of objects, or else a placeholder, as for records and dates."""
    holds_objects = isinstance(dtype, Placeholder) and dtype.args[:1] in (("O4",), ("O8",))
    if not holds_objects or type(data) is not list:
        return Placeholder("numpy.ndarray", (shape, dtype, data))
    return numpy.fromiter(data, object, len(data)).reshape(shape)


def _check_text(array: Any) -> None:
    if array.dtype.kind == "U" and array.reshape(1).view("u4").max() > 0x10FFFF:
        raise ValueError("a NumPy string is not Unicode")


def _array(data: Any, dtype: Any, sizes: Any, order: Any, axes: Any = None) -> Any:
    shape = checked_shape(sizes, "a NumPy array")
    if not isinstance(dtype, numpy.dtype):
        return _rare_array(data, dtype, shape)
    data = as_bytes(data)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(data)} bytes do not fit a NumPy array of shape {shape}")
    array = numpy.frombuffer(data, dtype).astype(dtype if dtype.isnative else dtype.newbyteorder())
    if axes is not None:
        return array.reshape(shape).transpose(checked_shape(axes, "a NumPy array"))
    return array.reshape(shape, order="F" if type(order) is str and order == "F" else "C")
