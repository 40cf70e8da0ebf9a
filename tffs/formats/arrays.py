"""How an array lies in a run of bytes. Every tensor format is parsed into these."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy

from tffs._interpreter.forks import hold_forks
from tffs.formats.errors import Damaged

Array = numpy.ndarray[Any, Any]
Shape = tuple[int, ...]
Box = tuple[range, ...]
"""Part of an array: an ascending range of indices for each axis."""

Read = Callable[[int, int], bytes]
"""Reads (offset, length) of one file, or fewer bytes at its end."""

MAX_RANK = 32  # NumPy 1's own limit.

FLOAT4_PAIRS = numpy.dtype([("float4_e2m1fn_x2", "u1")])
"""Carries torch's dtype of two 4-bit floats in a byte, which NumPy lacks."""

_NUMPY_DTYPES = frozenset(numpy.dtype(code).name for code in numpy.typecodes["All"])


@dataclass(frozen=True, slots=True)
class Layout:
    """`offset` and `strides` count bytes. `dtype` is native; `swapped` means the file is not."""

    dtype: numpy.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0
    swapped: bool = False

    @classmethod
    def packed(
        cls, dtype: numpy.dtype[Any], shape: Shape, offset: int = 0, *, swapped: bool = False
    ) -> Self:
        """Row-major, with no gaps."""
        strides, step = [], dtype.itemsize
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return cls(dtype, shape, tuple(reversed(strides)), offset, swapped)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        return self.dtype.itemsize + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def axes(self) -> list[int]:
        """The axes of more than one element, from the shortest stride to the longest."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return sorted(axes, key=self.strides.__getitem__)

    @property
    def is_dense(self) -> bool:
        """Whether each byte of the span belongs to exactly one element."""
        step = self.dtype.itemsize
        for axis in self.axes:
            if self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    def part(self, box: Box) -> Self:
        axes = list(zip(box, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, box)),
            strides=tuple(stride * (axis.step if len(axis) > 1 else 1) for axis, stride in axes),
            offset=self.offset + sum(axis.start * stride for axis, stride in axes),
        )


@dataclass(frozen=True, slots=True, eq=False)
class Undecodable:
    """A value that can be listed but not loaded."""

    dtype: str
    shape: Shape
    nbytes: int
    reason: str


def whole_box(shape: Shape) -> Box:
    return tuple(map(range, shape))


@functools.lru_cache
def dtype_named(name: str) -> numpy.dtype[Any]:
    """NumPy's dtype of this name, or that of ml_dtypes."""
    if name in _NUMPY_DTYPES:
        return numpy.dtype(name)
    with hold_forks():
        import ml_dtypes  # Only when needed, since it can take most of a second.
    return numpy.dtype(getattr(ml_dtypes, name, name))


def checked_shape(sizes: object, what: str) -> Shape:
    """A header's dimensions, once it is sure that NumPy could hold such an array."""
    if not isinstance(sizes, list | tuple) or not are_counts(sizes):
        raise Damaged(f"The shape of {what} is not a list of non-negative integers")
    if len(sizes) > MAX_RANK:
        raise Damaged(f"{what} has {len(sizes)} dimensions, over the limit of {MAX_RANK}")
    if math.prod(filter(None, sizes)) >> 56:
        raise Damaged(f"{what} claims the impossibly large shape {list(sizes)}")
    return tuple(sizes)


def are_counts(values: Sequence[object]) -> bool:
    return all(type(value) is int and 0 <= value < 1 << 63 for value in values)
