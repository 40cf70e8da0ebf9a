"""Checks that tensors of `into=` which share memory can all have their saved values."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy
import xxhash

from tffs.checkpoints.frameworks.live_tensor import Extent
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.restore.fill import FillTarget
from tffs.checkpoints.state.walk import Keys, place
from tffs.checkpoints.tensors.batch import ReadBatch, allocate, view_of
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import dtype_named

Key = TypeVar("Key")


def check_shared_memory(tasks: TaskGroup, targets: Mapping[Keys, FillTarget], path: str) -> None:
    """Tries the fill on scratch memory. Tied weights that a format stores twice pass."""
    for group in overlapping_targets(targets):
        start = min(extent.start for extent in group.values())
        scratch = allocate(max(extent.stop for extent in group.values()) - start)
        written: list[tuple[Any, int]] = []
        for keys, extent in group.items():
            target, batch = targets[keys], ReadBatch(tasks)
            values = target.plan_staged(batch)
            batch.run()
            with numpy.errstate(all="ignore"):  # The fill itself refuses an overflow.
                values = values.astype(dtype_named(target.tensor.info.dtype), copy=False)
            offset = extent.first - start
            view = numpy.ndarray(
                values.shape, f"V{values.itemsize}", scratch, offset, extent.strides
            )
            view[...] = values.view(view.dtype)
            written.append((view, xxhash.xxh3_64_intdigest(view_of(values.reshape(-1).view("u1")))))
        if any(xxhash.xxh3_64_intdigest(view.tobytes()) != digest for view, digest in written):
            raise ValueError(
                f"Cannot restore {first_few([place(keys) for keys in group])}: they share memory, "
                f"but have different values in {path!r}. Give each its own memory, or name only "
                "one of them in keys="
            )


def overlapping_targets(targets: Mapping[Key, FillTarget]) -> Iterator[dict[Key, Extent]]:
    by_space: defaultdict[Hashable, list[tuple[Key, Extent]]] = defaultdict(list)
    for keys, target in targets.items():
        if target.tensor.info.nbytes:
            extent = target.tensor.extent
            by_space[extent.space].append((keys, extent))
    for neighbours in by_space.values():
        groups: list[dict[Key, Extent]] = []
        end = 0
        for keys, extent in sorted(neighbours, key=lambda each: each[1].start):
            if not groups or extent.start >= end:
                groups.append({})
            groups[-1][keys] = extent
            end = max(end, extent.stop)
        yield from (group for group in groups if len(group) > 1)
