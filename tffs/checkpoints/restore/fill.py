"""Reads the tensors of a load. Bytes that several ranks want are read by one, and passed on."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.read_plan import ReadRequest, plan_reads
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.frameworks.objects import changing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.tensors.batch import ReadBatch, allocate, in_groups, view_of
from tffs.checkpoints.tensors.casts import check_cast
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, new_values
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.arrays import Array, Box, dtype_named, whole_box

# Tensors that have gaps, are cast, or are on a device are read this much at a time, two at once.
_GROUP_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class FillTarget:
    """A tensor that is to hold one box of an entry."""

    entry: Entry
    box: Box
    tensor: LiveTensor
    is_sole: bool = False
    """Whether it is known that no other rank wants these bytes."""
    cast_name: str | None = None
    """If the entry has another dtype, what an error calls it."""

    @property
    def as_saved(self) -> TensorInfo:
        return TensorInfo.of(self.entry.info.dtype, self.tensor.info.shape)

    def own_bytes(self) -> Array | None:
        """Its memory, if the bytes of the file can go straight there."""
        if not self.tensor.has_lasting_chunks:
            return None
        return numpy.frombuffer(next(self.tensor.chunks()), numpy.uint8)

    def shaped(self, memory: Array) -> Array:
        return memory.view(dtype_named(self.tensor.info.dtype)).reshape(self.tensor.info.shape)

    def plan_staged(self, batch: ReadBatch) -> Array:
        """New memory that `batch` fills with the saved values, in their saved dtype."""
        self.entry.plan_copy(batch, self.box, values := new_values(self.as_saved))
        return values

    def check_cast(self, values: Array) -> None:
        if self.cast_name:
            check_cast(values, dtype_named(self.tensor.info.dtype), self.cast_name)

    def store(self, values: Array) -> None:
        self.check_cast(values)
        framework = "torch" if self.tensor.is_torch else "numpy"
        [value] = Destination(framework, None).deliver([(values, framework)])
        with changing([self.tensor.value]):
            self.tensor.value[...] = value


def read_tensors(
    tasks: TaskGroup,
    path: str,
    ranks: Ranks,
    targets: Mapping[Hashable, FillTarget],
    new: Mapping[Any, tuple[Entry, str]],
    destination: Destination,
    progress: ProgressOption,
) -> dict[Entry, Any]:
    """Fill `targets`, and return a new tensor for each (entry, what it was saved as) in `new`.

    A key of either must mean the same bytes on every rank.
    """
    targets = {key: target for key, target in targets.items() if target.tensor.info.nbytes}
    saved_as = dict(new.values())
    total = sum(entry.info.nbytes for entry in saved_as) if progress else 0
    total += sum(target.as_saved.nbytes for target in targets.values()) if progress else 0
    made: dict[Entry, LiveTensor] = {}  # In a group, new tensors become targets, to be passed on.
    for key, (entry, _) in new.items() if ranks.size > 1 else ():
        info = entry.info
        if entry not in made and info.nbytes and info.dtype in CODES:
            made[entry] = _new_tensor(info, saved_as[entry], destination)
            targets[key] = FillTarget(entry, whole_box(info.shape), made[entry])
    alone = {e: kind for e, kind in saved_as.items() if e not in made} if made else saved_as
    needs = [
        ReadRequest(
            key,
            each.tensor.info.nbytes,
            each.entry.writer(each.box, ranks.size),
            each.entry.copy_number,
        )
        for key, each in targets.items()
        if ranks.size > 1 and not each.is_sole
    ]
    transfers = ranks.scatter(needs, plan_reads)
    if transfers:
        peers = {rank for _, source, others in transfers for rank in (source, *others)}
        with ranks.linked() as link:
            link.reach(rank for rank in peers if rank is not None)
    received = {each.key for each in transfers if each.source is not None}
    with reporting(progress, path, total) as report:
        _read(tasks, [target for key, target in targets.items() if key not in received], report)
        loaded = destination.load(tasks, alone, report)
        ranks.wait_for_all()
        for key, source, others in transfers:
            _pass_on(ranks, targets[key], source, others)
    arrays = {entry: tensor.value for entry, tensor in made.items() if not tensor.is_torch}
    shared = destination.deliver((array, saved_as[entry]) for entry, array in arrays.items())
    loaded.update(zip(arrays, shared, strict=True))
    loaded.update((entry, tensor.value) for entry, tensor in made.items() if tensor.is_torch)
    return loaded


def _new_tensor(info: TensorInfo, saved_as: str, destination: Destination) -> LiveTensor:
    """One that is bound for a device is made there, so that the host never holds the model."""
    if (tensor := destination.empty_on_device(info, saved_as)) is not None:
        return LiveTensor(tensor, info, is_torch=True)
    return LiveTensor(new_values(info), info, is_torch=False)


def _read(tasks: TaskGroup, targets: list[FillTarget], progress: Progress | None) -> None:
    def read_staged(some: list[FillTarget]) -> list[tuple[FillTarget, Array]]:
        batch = ReadBatch(tasks, progress)
        planned = [(target, target.plan_staged(batch)) for target in some]
        batch.run()
        return planned

    direct, staged = ReadBatch(tasks, progress), []
    for target in targets:
        if target.cast_name or (memory := target.own_bytes()) is None:
            staged.append(target)
        else:
            target.entry.plan_copy(direct, target.box, target.shaped(memory))
    direct.run()
    groups = in_groups(staged, lambda target: target.as_saved.nbytes, _GROUP_BYTES)
    for group in tasks.map(read_staged, groups, ahead=2):
        while group:
            FillTarget.store(*group.pop())


def _pass_on(ranks: Ranks, target: FillTarget, source: int | None, others: Sequence[int]) -> None:
    with ranks.linked() as link:
        own = target.own_bytes()
        memory = allocate(target.tensor.info.nbytes) if own is None else own
        if source is not None:
            link.receive(source, view_of(memory))
        elif own is None:
            target.tensor.snapshot(memory)
        for rank in others:
            link.send(rank, view_of(memory))
        if source is not None and own is None:
            target.store(target.shaped(memory))
