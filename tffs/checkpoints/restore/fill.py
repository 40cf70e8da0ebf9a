"""Reads into tensors that exist. Of bytes that several ranks want, one reads and passes them on."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.save_plan import Need, plan_reads
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.frameworks.destination import Destination, in_groups
from tffs.checkpoints.frameworks.live_tensor import Outgoing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.readers.checkpoint import Archive
from tffs.checkpoints.tensors.batch import Batch, allocate, view_of
from tffs.checkpoints.tensors.entries import Entry
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.arrays import Array, Box, dtype_named, whole_box

# Tensors that have gaps, or are on an accelerator, are read this much at a time, two at once.
_GROUP_BYTES = 64 << 20

Fresh = Mapping[Any, tuple[Entry, str]]
"""Entries to load as new tensors, each with what it was saved as."""


@dataclass(frozen=True, slots=True)
class Target:
    """A tensor that is to hold one box of an entry."""

    entry: Entry
    box: Box
    tensor: Outgoing
    is_sole: bool = False
    """Whether it is known that no other rank wants the same."""

    def own_bytes(self) -> Array | None:
        """Its memory, if the bytes of the file can go straight there."""
        if not self.tensor.has_lasting_chunks:
            return None
        return numpy.frombuffer(next(self.tensor.chunks()), numpy.uint8)

    def new_bytes(self) -> Array:
        return allocate(self.tensor.info.nbytes)

    def shaped(self, memory: Array) -> Array:
        return memory.view(dtype_named(self.tensor.info.dtype)).reshape(self.tensor.info.shape)

    def store(self, memory: Array) -> None:
        framework = "torch" if self.tensor.is_torch else "numpy"
        [value] = Destination(framework, None).deliver([(self.shaped(memory), framework)])
        self.tensor.value[...] = value


def fill_and_load(
    tasks: TaskGroup,
    archive: Archive,
    ranks: Ranks,
    targets: Mapping[Hashable, Target],
    fresh: Fresh,
    destination: Destination,
    progress: ProgressOption,
) -> dict[Entry, Any]:
    """Fill `targets`, and return the new tensors. A key must mean the same bytes on every rank."""
    targets = {key: target for key, target in targets.items() if target.tensor.info.nbytes}
    saved_as = dict(fresh.values())
    total = sum(entry.info.nbytes for entry in saved_as)
    total += sum(target.tensor.info.nbytes for target in targets.values())
    arrays: dict[Entry, Array] = {}
    for key, (entry, _) in fresh.items() if ranks.size > 1 else ():
        info = entry.info
        if entry not in arrays and info.nbytes and info.dtype in CODES:
            arrays[entry] = allocate(info.nbytes).view(dtype_named(info.dtype)).reshape(info.shape)
            tensor = Outgoing(arrays[entry], info, is_torch=False, source_id=0)
            targets[key] = Target(entry, whole_box(info.shape), tensor)
    alone = [(entry, kind) for entry, kind in saved_as.items() if entry not in arrays]
    needs = [
        Need(key, each.tensor.info.nbytes, archive.writer_of(each.entry, each.box, ranks.size))
        for key, each in targets.items()
        if ranks.size > 1 and not each.is_sole
    ]
    transfers = ranks.scatter(needs, plan_reads)
    received = {each.key for each in transfers if each.source is not None}
    with reporting(progress, archive.path, total) as report:
        _read(tasks, [target for key, target in targets.items() if key not in received], report)
        loaded = destination.load(tasks, alone, report)
        ranks.wait_for_all()
        for key, source, others in transfers:
            _pass_on(ranks, targets[key], source, others)
    loaded += destination.deliver((array, saved_as[entry]) for entry, array in arrays.items())
    return dict(zip([*dict(alone), *arrays], loaded, strict=True))


def _read(tasks: TaskGroup, targets: list[Target], progress: Progress | None) -> None:
    def read(wanted: list[tuple[Target, Array]]) -> list[tuple[Target, Array]]:
        batch = Batch(tasks, progress)
        for target, memory in wanted:
            target.entry.plan_copy(batch, target.box, target.shaped(memory))
        batch.run()
        return wanted

    found = [(target, target.own_bytes()) for target in targets]
    read([(target, memory) for target, memory in found if memory is not None])
    staged = (target for target, memory in found if memory is None)
    groups = in_groups(staged, lambda target: target.tensor.info.nbytes, _GROUP_BYTES)
    for group in tasks.map(lambda some: read([(t, t.new_bytes()) for t in some]), groups, ahead=2):
        while group:
            Target.store(*group.pop())


def _pass_on(ranks: Ranks, target: Target, source: int | None, others: Sequence[int]) -> None:
    with ranks.linked() as link:
        own = target.own_bytes()
        memory = target.new_bytes() if own is None else own
        if source is not None:
            link.receive(source, view_of(memory))
        elif own is None:
            target.tensor.snapshot(memory)
        for rank in others:
            link.send(rank, view_of(memory))
        if source is not None and own is None:
            target.store(memory)
