"""How a tensor is cut into the shards that ranks hold, and whether given pieces cover it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tffs.formats.arrays import Box, Shape, whole_box

Splits = tuple[tuple[int, int], ...]
"""Cuts as (axis, count). Each cuts every piece of the one before, as `torch.chunk` does.

Shards are numbered in that order, the last cut fastest. With no cuts there is one, the whole.
"""


# A device mesh cuts a tensor along two or three axes, and `tile` doubles its work with each.
_MOST_CUT_AXES = 8


def shard_count(splits: Splits) -> int:
    return math.prod(count for _, count in splits)


def shard_box(shape: Shape, splits: Splits, shard: int) -> Box:
    box, left = list(whole_box(shape)), shard_count(splits)
    for axis, count in splits:
        left //= count
        index, size = shard // left % count, -(-len(box[axis]) // count)
        box[axis] = box[axis][index * size : (index + 1) * size]
    return tuple(box)


def shards_near(shape: Shape, splits: Splits, box: Box) -> Iterator[tuple[int, Box]]:
    """The number and place of each shard that has elements within the bounds of `box`."""

    def cut(place: Box, depth: int, shard: int) -> Iterator[tuple[int, Box]]:
        if depth == len(splits):
            yield shard, place
            return
        axis, count = splits[depth]
        held, size = place[axis], -(-len(place[axis]) // count)
        first, last = max(box[axis][0], held[0]), min(box[axis][-1], held[-1])
        for index in range((first - held.start) // size, (last - held.start) // size + 1):
            part = (*place[:axis], held[index * size : (index + 1) * size], *place[axis + 1 :])
            yield from cut(part, depth + 1, shard * count + index)

    if all(box):
        yield from cut(whole_box(shape), 0, 0)


def tile(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether each element is in exactly one box. If so, all their inner corners cancel out."""
    boxes, whole = list(boxes), whole_box(shape)
    cut = [axis for axis in range(len(shape)) if any(box[axis] != whole[axis] for box in boxes)]
    if len(cut) > _MOST_CUT_AXES:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for sign, box in (-1, whole), *((1, box) for box in boxes):
        for ends in itertools.product((False, True), repeat=len(cut)):
            sides = zip(cut, ends, strict=True)
            corner = tuple(box[axis].stop if end else box[axis].start for axis, end in sides)
            corners[corner] += sign * (-1) ** sum(ends)
    return 0 in shape or not any(corners.values())


def from_placements(placements: Sequence[tuple[int, int, int, int]]) -> tuple[Splits, int]:
    """The cuts of a DTensor, and this rank's shard.

    Each mesh dimension that shards it is given as (axis, size, this rank's index, split factor).
    A strided shard cuts after the later dimensions whose sizes multiply to its factor.
    """
    order: list[tuple[int, int, int]] = []
    for axis, count, index, factor in reversed(placements):
        position, product = 0, 1
        while product < factor and position < len(order):
            product *= order[position][1] if order[position][0] == axis else 1
            position += 1
        if product != factor:
            raise TypeError("its strided shards are not rectangles. Redistribute it first")
        order.insert(position, (axis, count, index))
    shard = 0
    for _, count, index in order:
        shard = shard * count + index
    return tuple((axis, count) for axis, count, _ in order if count > 1), shard
