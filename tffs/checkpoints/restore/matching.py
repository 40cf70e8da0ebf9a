"""Pairs each tensor of `into=` with the saved tensor at its place, and checks that they fit."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy

from tffs.checkpoints.distributed.process_groups import Shard, shard_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.sharding import shard_box, shard_count
from tffs.checkpoints.frameworks.destination import is_jax_array
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.readers.checkpoint import Tree
from tffs.checkpoints.restore.fill import FillTarget
from tffs.checkpoints.restore.selection import prefixes
from tffs.checkpoints.restore.user_classes import pair_keys
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.state.walk import ABSENT, Keys, Node, children, place, plain_key, walk
from tffs.checkpoints.tensors.entries import Entry
from tffs.core.runtime import log


class _OwnValue:
    """The key that leads from a PerRank of `into=` to this rank's value."""

    def __repr__(self) -> str:
        return "PerRank"


_OWN = _OwnValue()

# Stands for the saved value below a PerRank that another number of ranks saved.
_OTHER_WORLD_SIZE = object()


class Matching:
    """The result of walking `into` beside a stored tree. All places are those of the tree."""

    def __init__(
        self, into: Any, tree: Tree, names: Sequence[str] | None, ranks: Ranks, path: str
    ) -> None:
        self.tensors: dict[Keys, Any] = {}
        """The user's own object for each place that it fills."""
        self.shared_places: list[Keys] = []
        """Those of the places that are not inside a PerRank."""
        self.containers: set[Keys] = set()
        """The places where `into` has anything else."""
        self.targets: dict[Hashable, FillTarget] = {}
        """What to read. A key means the same bytes on every rank."""
        self._tree, self._ranks, self._path = tree, ranks, path
        self._names = None if names is None else set(map(str, names))
        self._by_memory: dict[Hashable, tuple[Keys, Entry]] = {}
        self._unfilled: list[str] = []
        walk(into, self._visit, ((), tree.root))
        if self._unfilled:
            log.warning(
                "Did not fill %s: %s was saved at another world size. The returned PerRank has "
                "the saved ones in .values",
                first_few(self._unfilled),
                path,
            )

    def _visit(self, node: Node) -> None:
        """The context is the place and the value in the stored tree."""
        like, (keys, saved) = node.value, node.context
        if isinstance(like, PerRank):
            if len(like.values) == like._world_size:
                rank = self._ranks.rank
                node.visit_child(_OWN, like.value, ((*keys, rank), self._own_value(saved)))
            return
        if parts := children(like):
            stored = children(saved)
            pairs = pair_keys(like, saved, node.keys, has_str_keys=self._tree.has_str_keys)
            missing = saved if saved is _OTHER_WORLD_SIZE else ABSENT
            for key, part in parts.items():
                saved_key = pairs.get(key, ABSENT)
                node.visit_child(key, part, ((*keys, saved_key), stored.get(saved_key, missing)))
        elif type(saved) is TensorRef or self._is_chosen(node.keys):
            self._match_leaf(node)
        if keys not in self.tensors:
            self.containers.add(keys)

    def _own_value(self, saved: Any) -> Any:
        if not isinstance(saved, PerRank):
            return ABSENT
        is_same_size = len(saved.values) == self._ranks.size
        return saved.values[self._ranks.rank] if is_same_size else _OTHER_WORLD_SIZE

    def _is_chosen(self, keys: Keys) -> bool:
        if self._names is None:
            return True
        return not self._names.isdisjoint(prefixes(".".join(str(plain_key(k)) for k in keys)))

    def _match_leaf(self, node: Node) -> None:
        keys, saved = node.context
        if (found := self._fillable(node)) is None:
            return
        if saved is _OTHER_WORLD_SIZE:
            self._unfilled.append(place(node.keys))
            return
        (shard, tensor), entry = found, self._saved_entry(node.keys, saved)
        info, is_own = entry.info, _OWN in node.keys
        if (info.dtype, info.shape) != (tensor.info.dtype, shard.shape):
            raise ValueError(
                f"Cannot restore {place(node.keys)}: it is {tensor.info.dtype} of shape "
                f"{list(shard.shape)}, and {info.dtype} of shape {list(info.shape)} "
                f"in {self._path!r}"
            )
        self.tensors[keys] = node.value
        if not is_own:
            self.shared_places.append(keys)
        if shard.number is None:  # This rank is outside the tensor's mesh.
            return
        first_keys, first_entry = self._by_memory.setdefault(tensor.identity, (node.keys, entry))
        if first_keys is node.keys:
            box = shard_box(shard.shape, shard.splits, shard.number)
            is_sole = is_own or shard_count(shard.splits) == self._ranks.size
            self.targets[keys, box] = FillTarget(entry, box, tensor, is_sole)
        elif first_entry != entry and tensor.info.nbytes:
            log.warning(
                "%s and %s share memory, but not in %s. Both get the values of the first",
                place(first_keys),
                place(node.keys),
                self._path,
            )

    def _fillable(self, node: Node) -> tuple[Shard, LiveTensor] | None:
        """None unless the value can be changed. NumPy's scalars and JAX's arrays cannot."""
        value = node.value
        if isinstance(value, numpy.generic) or is_jax_array(value):
            return None
        try:
            if hasattr(value, "state_dict"):
                raise TypeError(f"it is a {type(value).__name__}. Pass its state_dict()")
            shard = shard_of(value) if self._ranks.is_group else None
            if (tensor := LiveTensor.of(shard.local if shard else value)) is None:
                return None
            if not tensor.is_writable:
                raise TypeError("it is read-only, or its elements share memory")
        except TypeError as error:
            raise TypeError(f"Cannot restore {place(node.keys)}: {error}") from None
        return shard or Shard(value, tensor.info.shape, (), 0), tensor

    def _saved_entry(self, keys: Keys, saved: Any) -> Entry:
        if type(saved) is not TensorRef:
            has = "nothing" if saved is ABSENT else f"a {type(saved).__name__}"
        elif saved.kind == "bytes":
            has = "bytes"
        elif problem := self._tree.entries[saved.key].problem:
            has = f"a tensor that cannot be loaded ({problem})"
        else:
            return self._tree.entries[saved.key]
        raise KeyError(f"Cannot restore the tensor {place(keys)}: {self._path!r} has {has} there")
