"""Brings the shards of each tensor to the rank that writes its file, one tensor at a time."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.save_plan import SavePlan
from tffs.checkpoints.formats.native.rank_index import ShardedTensor
from tffs.checkpoints.formats.sharding import shard_box
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.save.prepare import prepare_save
from tffs.checkpoints.save.upload import FileContents
from tffs.checkpoints.tensors.batch import allocate, view_of
from tffs.checkpoints.tensors.entries import TensorInfo, as_index, new_values
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array


class Gather:
    """The union of the ranks' tensors, with a tied one under its first name alone.

    The rank that would write a shard of a checkpoint is the one that sends it here.
    """

    def __init__(self, tasks: TaskGroup, ranks: Ranks, tensors: Mapping[str, Any]) -> None:
        group, file = prepare_save(tasks, ranks, dict(tensors))
        assert group is not None
        self._ranks, self._own_shards = ranks, file.tensors
        self._tensors = ranks.from_first(lambda: _whole_tensors(group.plan))
        self._arriving: Iterator[LiveTensor] = iter(())
        self.infos = {name: TensorInfo.of(t.dtype, t.shape) for name, t in self._tensors.items()}
        self.is_torch = ranks.decide(bool(group.metadata), any)

    def fetch(self, names: Sequence[str]) -> Iterable[LiveTensor]:
        """The tensors of this rank's file, inside `writing`."""
        return itertools.islice(self._arriving, len(names))

    @contextlib.contextmanager
    def writing(self, files: Sequence[FileContents]) -> Iterator[None]:
        """In the block, the nth rank writes the nth file. All send their shards meanwhile."""
        self._arriving = self._exchange(files)
        try:
            yield
        except Exception:
            deque(self._arriving, 0)  # The others must get to where they can be told of the error.
            raise
        deque(self._arriving, 0)

    def _exchange(self, files: Sequence[FileContents]) -> Iterator[LiveTensor]:
        """All ranks take the tensors in one order, so none waits for ever. The files take turns."""
        turns, rank = [], self._ranks.rank
        peers: set[int] = set()
        for writer, file in enumerate(files):
            offset = 0
            for position, (name, info) in enumerate(file.infos.items()):
                turns.append((offset, writer, position, name))
                offset += info.nbytes
                if writer == rank:
                    peers.update(self._tensors[name].writers)
                elif rank in self._tensors[name].writers:
                    peers.add(writer)
        if peers := peers - {rank}:
            with self._ranks.linked() as link:
                link.reach(peers)
        for _, writer, _, name in sorted(turns):
            if writer == rank:
                yield LiveTensor(self._receive(name), self.infos[name], False, is_kept=False)
            elif shard := self._own_shards.get(name):
                with self._ranks.linked() as link:
                    shard.snapshot(memory := allocate(shard.info.nbytes))
                    link.send(writer, view_of(memory))

    def _receive(self, name: str) -> Array:
        tensor, whole = self._tensors[name], new_values(self.infos[name])
        for number, holder in enumerate(tensor.writers):
            if not all(box := shard_box(tensor.shape, tensor.splits, number)):
                continue
            part = whole[as_index(box)]
            values = part if part.flags.c_contiguous else numpy.empty(part.shape, part.dtype)
            memory = values.reshape(-1).view(numpy.uint8)
            if holder == self._ranks.rank:
                self._own_shards[name].snapshot(memory)
            else:
                with self._ranks.linked() as link:
                    link.receive(holder, view_of(memory))
            if values is not part:
                part[...] = values
        return whole


def _whole_tensors(plan: SavePlan | None) -> dict[str, ShardedTensor]:
    assert plan is not None
    if plan.ranks_differ:
        names = [repr(name) for name, tensor in plan.tensors.items() if tensor.copies]
        raise ValueError(
            f"Cannot save one model: the ranks differ in {first_few(names) or 'a shape or dtype'}. "
            "Pass such a tensor on one rank only, or keep every rank's with save_checkpoint"
        )
    return plan.tensors
