"""One walk that turns a state into its JSON and its named tensors."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy

from tffs.checkpoints.distributed.process_groups import Shard, shard_of
from tffs.checkpoints.distributed.wrappers import wrapper_parts
from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.frameworks.destination import is_jax_array
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.frameworks.objects import is_stateful, state_of
from tffs.checkpoints.state.names import UniqueNames
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.state.walk import ABSENT, Keys, Node, other_attributes, place, walk

# Hugging Face's loaders ask which framework wrote a file.
TORCH_METADATA = {"format": "pt"}


class CollectedState:
    """Raises TypeError or ValueError, which names the place, for a state that cannot be stored.

    `rank` is None if there is no group. In a group, rank 0 later merges the states of all ranks,
    so ties are left for it to resolve, and each PerRank holds a position in `own_trees`.
    """

    def __init__(self, state: Any, rank: int | None) -> None:
        self.tensors: dict[str, LiveTensor] = {}
        """Each tensor under the name of each of its places."""
        self.tied_to: dict[str, str] = {}
        """For each of those names, the first name of the same tensor."""
        self.top_keys: dict[str, Keys] = {}
        """For each of those names, the first key of its place, if it has one."""
        self.shards: dict[str, Shard] = {}
        self.own: set[str] = set()
        """The names of the tensors inside a PerRank."""
        self.own_trees: list[Any] = []
        self._rank = rank
        self._names = UniqueNames(safetensors.METADATA)
        self._first_names: dict[Hashable, str] = {}
        self._states: list[Any] = []  # Kept alive, as ties are told by address and id.
        self.tree = walk(state, self._visit, False)

    @property
    def metadata(self) -> dict[str, str]:
        return TORCH_METADATA if any(tensor.is_torch for tensor in self.tensors.values()) else {}

    def _visit(self, node: Node) -> Any:
        """The context is whether the node is inside a PerRank."""
        value = node.value
        if is_stateful(value):
            self._states.append(state := state_of(value))
            return node.visit_as(state, node.context)
        if type(value) is PerRank:
            if node.context:
                raise TypeError(f"Cannot save {place(node.keys)}: it is a PerRank inside another")
            self.own_trees.append(tree := node.visit_child(self._rank or 0, value.value, True))
            return {"per_rank": [tree if self._rank is None else len(self.own_trees) - 1]}
        if (encoded := state_json.encode(node)) is not ABSENT:
            if isinstance(value, tuple) and (others := other_attributes(value)):
                where = place((*node.keys, next(iter(others))))
                raise TypeError(f"Cannot save {where}: it is no field. Use a dataclass or a dict")
            return encoded
        try:
            shard = None if self._rank is None else shard_of(value)
            if shard and node.context:
                raise TypeError("a DTensor is one tensor of all ranks, and cannot be in a PerRank")
            if (parts := wrapper_parts(value, shard)) is None:
                return state_json.encode_reference(self._add_tensor(node, shard))
        except TypeError as error:
            raise TypeError(f"Cannot save {place(node.keys)}: {error}") from None
        return node.visit_as(parts, node.context)

    def _add_tensor(self, node: Node, shard: Shard | None) -> TensorRef:
        value, is_own = node.value, node.context
        is_bytes = type(value) is bytes
        local = numpy.frombuffer(value, numpy.uint8) if is_bytes else value
        if (tensor := LiveTensor.of(shard.local if shard else local)) is None:
            raise TypeError(
                f"it is a {type(value).__module__}.{type(value).__qualname__}. A state holds "
                "tensors, numbers, str, bytes, None, paths, enums, dataclasses, lists, tuples, "
                "sets, dicts, and objects with state_dict() and load_state_dict(). Convert it, or "
                "leave it out, as dataclasses.asdict leaves out all but the fields"
            )
        name = self._names.claim(".".join(map(str, node.keys)).encode(errors="replace").decode())
        self.tensors[name], self.top_keys[name] = tensor, node.keys[:1]
        identity = is_bytes, is_own, tensor.identity, shard and (shard.shape, shard.splits)
        first = self.tied_to[name] = self._first_names.setdefault(identity, name)
        if shard:
            self.shards[name] = shard
        if is_own:
            self.own.add(name)
        return _reference(first if self._rank is None else name, value, tensor)


def _reference(name: str, value: Any, tensor: LiveTensor) -> TensorRef:
    if tensor.is_torch:
        is_parameter = isinstance(value, sys.modules["torch"].nn.Parameter)
        return TensorRef(name, "torch", value.requires_grad if is_parameter else None)
    if is_jax_array(value):
        return TensorRef(name, "jax")
    return TensorRef(name, "bytes" if type(value) is bytes else "numpy")
