"""Reads an array of any strides with few pieces, and little more than its own bytes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy

from tffs.checkpoints.tensors.batch import ReadBatch, Region, allocate, view_of
from tffs.formats.arrays import Array, Layout

Finish = Callable[[], Array]
"""Gives an array, once the batch that was asked for its bytes has run."""

# Reading through a gap this short costs less than handling one more piece.
_SHORT_GAP = 2 << 10

# The most that one array holds of other bytes than its own, at any moment.
_SCRATCH_BYTES = 32 << 20


def new_array(layout: Layout) -> Array:
    return allocate(layout.nbytes).view(layout.dtype).reshape(layout.shape)


def view_in(memory: Array, layout: Layout, offset: int) -> Array:
    if not layout.nbytes:
        return numpy.empty(layout.shape, layout.dtype)
    return numpy.ndarray(layout.shape, layout.dtype, memory, offset, layout.strides)


def to_native(memory: Array, layout: Layout) -> None:
    """Put bytes that hold only such elements in this machine's order, in place."""
    if layout.swapped and len(memory):
        dtype = layout.dtype
        is_plain = dtype.kind == "V" and dtype.names is None  # As bfloat16 is.
        memory.view(f"u{dtype.itemsize}" if is_plain else dtype).byteswap(inplace=True)


def plan_strided(batch: ReadBatch, region: Region, layout: Layout) -> Finish:
    """Ask for the elements of `layout`, as a row-major array that owns its memory."""
    if not layout.nbytes:
        return lambda: numpy.empty(layout.shape, layout.dtype)
    run, outer = _split_axes(layout)
    count = math.prod(layout.shape[axis] for axis in outer)
    if count * run > layout.nbytes + _SCRATCH_BYTES and region.is_seekable:
        return lambda: _read_in_steps(batch, region, layout)
    starts = numpy.array([layout.offset])
    strides, step = list(layout.strides), run
    for axis in outer:
        along = numpy.arange(layout.shape[axis]) * layout.strides[axis]
        starts = numpy.add.outer(along, starts).ravel()
        strides[axis] = step
        step *= layout.shape[axis]
    memory = allocate(count * run)
    view = view_of(memory)
    batch.want_pieces(
        region, [(start, view[i * run : (i + 1) * run]) for i, start in enumerate(starts.tolist())]
    )

    def finish() -> Array:
        to_native(memory, layout)
        array = view_in(memory, replace(layout, strides=tuple(strides)), 0)
        return array if array.flags.c_contiguous else array.copy()

    return finish


def _split_axes(layout: Layout) -> tuple[int, list[int]]:
    """The length of each piece, and the axes whose every index has a piece of its own."""
    run, outer = layout.dtype.itemsize, layout.axes
    while outer and layout.strides[outer[0]] <= run + _SHORT_GAP:
        axis = outer.pop(0)
        run += (layout.shape[axis] - 1) * layout.strides[axis]
    reach = run
    for axis in outer:
        if layout.strides[axis] < reach:  # Pieces would overlap or interleave.
            return layout.span, []
        reach += (layout.shape[axis] - 1) * layout.strides[axis]
    return run, outer


def _read_in_steps(batch: ReadBatch, region: Region, layout: Layout) -> Array:
    result = new_array(layout)
    axis = layout.axes[-1]
    size = layout.shape[axis]
    step = max(min(_SCRATCH_BYTES // layout.strides[axis], size // 2), 1)
    box = list(map(range, layout.shape))
    for start in range(0, size, step):
        box[axis] = range(start, min(start + step, size))
        finish = plan_strided(batch, region, layout.part(tuple(box)))
        batch.run()
        result[(slice(None),) * axis + (slice(start, start + step),)] = finish()
    return result
