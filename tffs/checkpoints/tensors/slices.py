"""NumPy's basic indexing, split into what to read and how to arrange it afterwards."""

import operator
from typing import Any

from tffs.formats.arrays import Box, Shape


def split_index(index: Any, shape: Shape) -> tuple[Box, tuple[Any, ...]]:
    """The box to read, and an index that turns that box into `array[index]`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("An index can hold only one '...'")
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape):
        raise IndexError(f"Too many indices for a tensor of shape {shape}")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * (len(shape) - used)
    box: list[range] = []
    arrangement: list[Any] = []
    for item in items:
        if item is None:
            arrangement.append(None)
        elif isinstance(item, slice):
            chosen = range(shape[len(box)])[item]
            backwards = chosen.step < 0 and len(chosen) > 1
            box.append((chosen[::-1] if chosen.step < 0 else chosen) or range(0))
            arrangement.append(slice(None, None, -1 if backwards else 1))
        else:
            start = _position(item, len(box), shape[len(box)])
            box.append(range(start, start + 1))
            arrangement.append(0)
    return tuple(box), (*arrangement, ...)  # The `...` keeps a single element an array.


def _position(item: Any, axis: int, size: int) -> int:
    try:
        if isinstance(item, bool):
            raise TypeError
        position = operator.index(item)
    except TypeError:
        kind = type(item).__name__
        raise TypeError(f"Index with integers, slices, '...' and None, not {kind}") from None
    if not -size <= position < size:
        raise IndexError(f"Index {position} is out of range for axis {axis} of size {size}")
    return position % size
