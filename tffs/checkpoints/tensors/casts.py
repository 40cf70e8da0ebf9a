"""Refuses a change of dtype that would do more to a value than round it."""

from typing import Any

import numpy

from tffs.formats.arrays import Array


def check_cast(array: Array, dtype: numpy.dtype[Any], what: str) -> None:
    """Raise ValueError if a value of the tensor `what` has no counterpart in `dtype`."""
    if not array.size or (numpy.can_cast(array.dtype, dtype, "safe") and dtype.itemsize > 1):
        return
    with numpy.errstate(all="ignore"):
        if array.dtype.kind == "c":
            lost = array[(array.imag != 0) & (dtype.kind != "c")]
            for part in () if lost.size else (array.real, array.imag):
                check_cast(part, numpy.zeros((), dtype).real.dtype, what)
        elif dtype.kind in "biu":
            cast = array.astype(dtype)
            lost = array[(cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))]
        else:
            ends = numpy.array([array.min(), array.max()])
            values = ends if numpy.isfinite(ends).all() else array[numpy.isfinite(array)]
            lost = values[~numpy.isfinite(values.astype(dtype))]
    if lost.size:
        raise ValueError(
            f"Cannot cast {what} to {dtype}, which cannot hold its value {lost[0]}. "
            f"Use a wider dtype, such as its own {array.dtype}"
        )
