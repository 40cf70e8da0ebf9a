"""Joins what the ranks of a torch.distributed.checkpoint saved with `use_collectives=False`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tffs.checkpoints.formats.torch.dcp import Content, DcpItem, DcpTensor, items_of
from tffs.checkpoints.readers.dcp_items import ItemReader, fetch_ends
from tffs.checkpoints.tensors.batch import ReadBatch
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.checkpoints.tensors.strided import Finish
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array, Box


class RankCopies(NamedTuple):
    """The distinct values under one name, and the position of each rank's among them."""

    values: list[Content]
    positions: list[int | None]


@dataclass(frozen=True, slots=True, eq=False)
class NumberedCopy(Entry):
    """One of the copies of a tensor. Ranks that have the same number may share its read."""

    entry: Entry
    copy_number: int = field()

    @property
    def info(self) -> TensorInfo:
        return self.entry.info

    @property
    def problem(self) -> str | None:
        return self.entry.problem

    def plan(self, batch: ReadBatch) -> Finish:
        return self.entry.plan(batch)

    def plan_copy(self, batch: ReadBatch, box: Box, target: Array) -> None:
        self.entry.plan_copy(batch, box, target)


def merge_ranks(
    tasks: TaskGroup,
    saved: Mapping[str, Sequence[Content | None]],
    reader: Callable[[str, DcpItem], ItemReader],
) -> dict[str, RankCopies]:
    """`saved` has what each rank saved under each name. Copies are compared by their checksums."""
    repeated = {name: copies for name, copies in saved.items() if sum(map(bool, copies)) > 1}
    held = ((name, each) for name, copies in repeated.items() for each in copies if each)
    readers = [reader(name, item) for name, each in held for item in items_of(each)]
    fetch_ends(tasks, readers)
    digests = dict(zip(readers, tasks.map(ItemReader.digest, readers), strict=True))

    def merge(name: str, copies: Sequence[Content | None]) -> RankCopies:
        if name not in repeated:
            return RankCopies([each for each in copies if each], [])
        numbers: dict[Hashable, int] = {}
        result = RankCopies([], [])
        for whole in _with_all_chunks(copies):
            if whole is None:
                result.positions.append(None)
                continue
            key = tuple(digests[reader(name, item)] for item in items_of(whole))
            if key not in numbers:
                numbers[key] = len(result.values)
                result.values.append(whole)
            result.positions.append(numbers[key])
        return result

    return {name: merge(name, copies) for name, copies in saved.items()}


def _with_all_chunks(copies: Sequence[Content | None]) -> list[Content | None]:
    """Each rank's tensor, with the lowest rank's copy of every chunk that it did not save."""
    chunks: dict[Hashable, dict[Box, DcpItem]] = {}
    for each in copies:
        if isinstance(each, DcpTensor):
            known = chunks.setdefault((each.dtype, each.shape), {})
            known |= {box: item for box, item in each.chunks.items() if box not in known}
    return [
        replace(each, chunks=chunks[each.dtype, each.shape] | each.chunks)
        if isinstance(each, DcpTensor)
        else each
        for each in copies
    ]
