"""The kinds of tensor that a checkpoint can hold, and how each is read."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy

from tffs.checkpoints.tensors.batch import Checksum, ReadBatch, Region, allocate
from tffs.checkpoints.tensors.strided import Finish, plan_strided, to_native, view_in
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.arrays import (
    FLOAT4_PAIRS,
    Array,
    Box,
    Layout,
    Shape,
    Undecodable,
    dtype_named,
    whole_box,
)

# A tensor that cannot be read straight into its target is copied about this much at a time.
_COPY_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What a checkpoint says of one value. `problem` is why it cannot be loaded, if it cannot."""

    dtype: str
    shape: Shape
    nbytes: int
    problem: str | None = None

    @classmethod
    def of(cls, dtype: str, shape: Shape) -> "TensorInfo":
        return cls(dtype, shape, math.prod(shape) * dtype_named(dtype).itemsize)


class Entry(ABC):
    """One tensor of a checkpoint. The `plan` methods read nothing, but add reads to a batch."""

    __slots__ = ()

    @property
    @abstractmethod
    def info(self) -> TensorInfo: ...

    @abstractmethod
    def plan(self, batch: ReadBatch) -> Finish:
        """Ask `batch` for the bytes of the whole value."""

    def plan_part(self, batch: ReadBatch, box: Box) -> Finish:
        finish = self.plan(batch)
        return lambda: numpy.array(finish()[as_index(box)])

    def plan_copy(self, batch: ReadBatch, box: Box, target: Array) -> None:
        """Have `batch` put a part in `target`, which has that part's shape and dtype."""

        def copy() -> None:
            own = ReadBatch(batch.tasks, batch.progress)
            is_whole = target.shape == self.info.shape
            finish = self.plan(own) if is_whole else self.plan_part(own, box)
            own.run()
            target[...] = finish()

        batch.follow_ups.append(copy)

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        """Ask for all of its bytes. The function returned says if a checksum covered them."""
        finish = self.plan(batch)

        def result() -> bool:
            finish()
            return self.has_checksum

        return result

    @property
    def problem(self) -> str | None:
        """Why it cannot be read. The same as `info.problem`, but cheaper."""
        return None

    @property
    def has_checksum(self) -> bool:
        """Whether `plan` checks a checksum."""
        return False

    def writer(self, box: Box, world_size: int) -> int | None:
        """The rank that saved the start of a box, if a group of that size saved the tensor."""
        return None

    @property
    def copy_number(self) -> int:
        """Tells apart the ranks' copies of a tensor, where those differ."""
        return 0


@dataclass(frozen=True, slots=True)
class StoredTensor(Entry):
    """An array in a region. Equal entries are one tensor under several names."""

    region: Region
    layout: Layout
    checksum: Checksum | None = field(default=None, compare=False)
    """Covers the whole tensor's bytes as they are stored, so a part cannot be checked."""

    @property
    def info(self) -> TensorInfo:
        return describe(self.layout)

    def plan(self, batch: ReadBatch) -> Finish:
        if not self.layout.is_dense:
            return plan_strided(batch, self.region, self.layout)
        return self.plan_into(batch, allocate(self.layout.nbytes))

    def plan_into(self, batch: ReadBatch, memory: Array) -> Finish:
        """Like `plan`, for a dense layout, into the caller's bytes."""
        layout = self.layout
        settle = partial(to_native, memory, layout)
        batch.want(self.region, layout.offset, memory, checksum=self.checksum, then=settle)
        return partial(view_in, memory, layout, 0)

    def plan_part(self, batch: ReadBatch, box: Box) -> Finish:
        return plan_strided(batch, self.region, self.layout.part(box))

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        if (whole := self.region.checked_whole) is None:
            return Entry.plan_check(self, batch)
        batch.want(self.region, 0, allocate(whole[0]), checksum=whole[1])
        return lambda: True

    @property
    def has_checksum(self) -> bool:
        return self.checksum is not None

    def plan_copy(self, batch: ReadBatch, box: Box, target: Array) -> None:
        layout = self.layout.part(box)
        is_whole = layout.shape == self.layout.shape
        part = StoredTensor(self.region, layout, self.checksum if is_whole else None)
        is_row_major = layout.is_dense and layout.axes == sorted(layout.axes, reverse=True)
        if is_row_major and target.flags.c_contiguous:
            part.plan_into(batch, target.reshape(-1).view(numpy.uint8))
        elif layout.span <= _COPY_BYTES or part.checksum or not self.region.is_seekable:
            Entry.plan_copy(part, batch, whole_box(layout.shape), target)
        else:
            axis = layout.axes[-1]
            step = max(min(_COPY_BYTES // layout.strides[axis], layout.shape[axis] // 2), 1)
            for start in range(0, layout.shape[axis], step):
                rows = slice(start, start + step)
                slab = (*box[:axis], box[axis][rows], *box[axis + 1 :])
                self.plan_copy(batch, slab, target[(slice(None),) * axis + (rows,)])


@dataclass(frozen=True, slots=True, eq=False)
class InlineArray(Entry):
    """An array that came with the header."""

    array: Array

    @property
    def info(self) -> TensorInfo:
        return describe(Layout.packed(self.array.dtype, self.array.shape))

    def plan(self, batch: ReadBatch) -> Finish:
        return lambda: self.array.copy("K")


@dataclass(frozen=True, slots=True)
class UnreadableTensor(Entry):
    value: Undecodable

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.value.dtype, self.value.shape, self.value.nbytes, self.value.reason)

    @property
    def problem(self) -> str:
        return self.value.reason

    def plan(self, batch: ReadBatch) -> Finish:
        raise AssertionError("Callers look at `problem` first")


def new_values(info: TensorInfo) -> Array:
    """An array for the caller to fill."""
    return allocate(info.nbytes).view(dtype_named(info.dtype)).reshape(info.shape)


def describe(layout: Layout) -> TensorInfo:
    return TensorInfo(dtype_name(layout.dtype), layout.shape, layout.nbytes)


_dtype_names: dict[object, str] = {}


def dtype_name(dtype: numpy.dtype[Any]) -> str:
    if dtype.kind in "SUMm" or dtype.type is numpy.void:
        return "float4_e2m1fn_x2" if dtype == FLOAT4_PAIRS else str(dtype)
    return _dtype_names.get(dtype.type) or _dtype_names.setdefault(dtype.type, dtype.name)


def entry_for(region: Region, value: Layout | Undecodable) -> Entry:
    return StoredTensor(region, value) if isinstance(value, Layout) else UnreadableTensor(value)


def as_index(box: Box) -> Any:
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


def read_entries(
    tasks: TaskGroup, entries: Sequence[Entry], progress: Progress | None
) -> list[Array]:
    """Read distinct entries at once. Those that share bytes in the file share them in memory."""
    batch = ReadBatch(tasks, progress)
    finishers: dict[int, Finish] = {}
    for group in overlapping(entries):
        memory = _plan_shared(batch, group)
        start = group[0].layout.offset
        for view in group:
            finishers[id(view)] = partial(view_in, memory, view.layout, view.layout.offset - start)
    for entry in entries:
        if id(entry) not in finishers:
            finishers[id(entry)] = entry.plan(batch)
    batch.run()
    return [finishers.pop(id(entry))() for entry in entries]


def overlapping(entries: Sequence[Entry]) -> Iterator[list[StoredTensor]]:
    """The groups of two or more entries whose spans overlap, each sorted by offset."""
    by_region: defaultdict[Region, list[StoredTensor]] = defaultdict(list)
    for entry in entries:
        if isinstance(entry, StoredTensor) and entry.region.may_share and entry.layout.nbytes:
            by_region[entry.region].append(entry)
    for neighbours in by_region.values():
        groups: list[list[StoredTensor]] = []
        end = 0
        for entry in sorted(neighbours, key=lambda entry: entry.layout.offset):
            if entry.layout.offset >= end:
                groups.append([])
            groups[-1].append(entry)
            end = max(end, entry.layout.offset + entry.layout.span)
        yield from (group for group in groups if len(group) > 1)


def _plan_shared(batch: ReadBatch, group: list[StoredTensor]) -> Array:
    first = group[0].layout
    end = max(entry.layout.offset + entry.layout.span for entry in group)
    # Views of several dtypes stay aligned if the memory starts as the region does.
    padding = first.offset % 16
    memory = allocate(padding + end - first.offset)[padding:]
    whole_items = memory[: len(memory) - len(memory) % first.dtype.itemsize]
    settle = partial(to_native, whole_items, first)
    # Only tensors that each fill their storage have a checksum, so it is the same for all.
    batch.want(group[0].region, first.offset, memory, checksum=group[0].checksum, then=settle)
    return memory
