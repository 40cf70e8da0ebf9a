"""From a state to the tree and tensors of a file: what a save does before it writes."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy

from tffs.checkpoints.distributed.process_groups import Shard, shard_of
from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.formats.torch.tensor_names import unused_name
from tffs.checkpoints.frameworks.destination import is_jax_array
from tffs.checkpoints.frameworks.live_tensor import Outgoing
from tffs.checkpoints.readers.checkpoint import listed
from tffs.checkpoints.save.weight_files import Contents, contents_of
from tffs.checkpoints.tensors.batch import allocate
from tffs.core.runtime import Progress, Task, TaskGroup, log
from tffs.formats.arrays import Array

# Hugging Face's loaders ask which framework wrote a file.
TORCH_METADATA = {"format": "pt"}

# A few cores use up the memory's bandwidth. More threads wait together for a busy interpreter.
_CHECKSUMS_AT_ONCE = 12

_CACHE_LINE = 64


@dataclass(slots=True)
class Collected:
    """A state's tree, whose nodes give each tensor the name of its own place."""

    tree: Any = None
    tensors: dict[str, Outgoing] = field(default_factory=dict)
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)
    tied_to: dict[str, str] = field(default_factory=dict)
    """The first name of each tensor."""
    shards: dict[str, Shard] = field(default_factory=dict)
    own: set[str] = field(default_factory=set)
    """The tensors inside a `PerRank`."""
    own_nodes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def metadata(self) -> dict[str, str]:
        return TORCH_METADATA if any(tensor.is_torch for tensor in self.tensors.values()) else {}


class HostMemory:
    """Where background saves copy to. It is kept, as new pages cost more than filling them."""

    def __init__(self) -> None:
        self._spare: list[Array] = []

    def take(self, size: int) -> Array:
        if self._spare and len(self._spare[-1]) >= size:
            return self._spare.pop()
        self.clear()
        return allocate(size)

    def give_back(self, memory: Array) -> None:
        self._spare = [memory]

    def clear(self) -> None:
        self._spare = []


@dataclass(frozen=True, slots=True)
class Packed:
    """The tensors and metadata of one file of saved state."""

    tensors: Mapping[str, Outgoing]
    metadata: Mapping[str, str]
    is_copy: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in self.tensors.values())

    def copied(self, host: HostMemory) -> tuple[Self, Array]:
        """A copy that later training steps cannot change, and its memory, to be given back."""
        memory, copies, done = host.take(self.nbytes + _CACHE_LINE * len(self.tensors)), {}, 0
        for name, tensor in self.tensors.items():
            copies[name] = tensor.snapshot(memory[done : done + tensor.info.nbytes])
            done += -(-tensor.info.nbytes // _CACHE_LINE) * _CACHE_LINE
        return replace(self, tensors=copies, is_copy=True), memory

    def write(
        self,
        tasks: TaskGroup,
        write: Callable[[Contents, Progress | None], None],
        progress: Progress | None,
    ) -> None:
        """If a tensor changes meanwhile, the file fails its checksums, so a copy replaces it."""
        sums = self._sums_in_place(tasks) | self._other_sums()
        if self.is_copy:
            write(self._contents(sums), progress)
            return
        with tasks.child() as group:
            again = Task(partial(self._sums_in_place, group))  # Runs while the store publishes.
            contents = replace(self._contents(sums), on_sent=partial(tasks.pool.start, again))
            try:
                write(contents, progress)
            except OSError:  # S3 refuses bytes that change while they are being sent.
                if self._other_sums() | again.result() == sums:
                    raise
            else:
                if self._other_sums() | again.result() == sums:
                    return
        self.copied(HostMemory())[0].write(tasks, write, None)

    def _sums_in_place(self, tasks: TaskGroup) -> dict[str, checksums.Sums]:
        sums: dict[str, checksums.Sums] = {}

        def add_sums(tasks: TaskGroup, name: str) -> None:
            sums[name] = _sums_of(self.tensors[name])

        names = [name for name, tensor in self.tensors.items() if tensor.has_lasting_chunks]
        tasks.run_all(add_sums, names, at_once=_CHECKSUMS_AT_ONCE)
        return sums

    def _other_sums(self) -> dict[str, checksums.Sums]:
        """For the caller's thread, so that tensors are copied on its own CUDA stream."""
        tensors = self.tensors.items()
        return {name: _sums_of(tensor) for name, tensor in tensors if not tensor.has_lasting_chunks}

    def _contents(self, sums: Mapping[str, checksums.Sums]) -> Contents:
        tensors = self.tensors
        metadata = {
            checksums.HEADER_KEY: checksums.UNSEALED,
            **self.metadata,
            checksums.CHUNKS_KEY: checksums.encode({name: sums[name] for name in tensors}),
        }
        infos = {name: tensor.info for name, tensor in tensors.items()}
        contents = contents_of(infos, metadata, lambda names: map(tensors.__getitem__, names))
        return replace(contents, header=checksums.seal(contents.header))


def pack_state(state: Any) -> Packed:
    """For one process, which saves the whole state."""
    found = collect(state, None)
    for name, node in found.nodes.items():
        node["tensor"] = found.tied_to[name]
    aliases = {name: first for name, first in found.tied_to.items() if name != first}
    stored = {name: tensor for name, tensor in found.tensors.items() if name not in aliases}
    text = state_tree.to_text(found.tree, aliases)
    return Packed(stored, {state_tree.METADATA_KEY: text, **found.metadata})


def collect(state: Any, rank: int | None) -> Collected:
    """`rank` is None if there is no group."""
    found = Collected()
    firsts: dict[Hashable, str] = {}
    taken: dict[str, None] = {safetensors.METADATA: None}
    repeats: dict[str, int] = {}

    def add_tensor(value: Any, name: str, is_own: bool) -> dict[str, Any] | None:
        shard = None if rank is None else shard_of(value)
        if shard and is_own:
            raise TypeError("a DTensor is one tensor of all ranks, and cannot be in a PerRank")
        is_bytes = type(value) is bytes
        local = numpy.frombuffer(value, numpy.uint8) if is_bytes else value
        if (tensor := Outgoing.of(shard.local if shard else local)) is None:
            return None
        name = unused_name(name.encode(errors="replace").decode(), taken, repeats)
        taken[name] = None
        found.tensors[name] = tensor
        identity = is_bytes, is_own, tensor.identity, shard and (shard.shape, shard.splits)
        found.tied_to[name] = firsts.setdefault(identity, name)
        if shard:
            found.shards[name] = shard
        if is_own:
            found.own.add(name)
        found.nodes[name] = {"tensor": name, **_saved_as(value, tensor)}
        return found.nodes[name]

    left_out: list[str] = []
    found.tree = state_tree.encode(state, add_tensor, rank or 0, found.own_nodes, left_out)
    if left_out:
        log.warning("Did not save %s: only the fields of a dataclass are saved", listed(left_out))
    return found


def _sums_of(tensor: Outgoing) -> checksums.Sums:
    return checksums.sums_of(tensor.chunks(), tensor.info.nbytes)


def _saved_as(value: Any, tensor: Outgoing) -> dict[str, Any]:
    if is_jax_array(value):
        return {"as": "jax"}
    if not tensor.is_torch:
        return {"as": "bytes" if type(value) is bytes else "numpy"}
    if isinstance(value, sys.modules["torch"].nn.Parameter):
        return {"as": "parameter", "requires_grad": value.requires_grad}
    return {"as": "torch"}
