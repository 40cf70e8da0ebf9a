"""The union of the stored trees of many ranks."""

import json
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.state.names import UniqueNames
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.references import search
from tffs.checkpoints.state.stored import Differing, TensorRef
from tffs.checkpoints.state.walk import Keys, Node, children, walk, with_children

_CONTAINERS = list, tuple, dict, Namespace


class RankTensorInfo(NamedTuple):
    """A tensor as a rank describes it. The shape is that of the whole."""

    dtype: str
    shape: Sequence[int]
    splits: Sequence[Sequence[int]]
    layout: int | None
    """The same for tensors of which the rank holds the same shard. None if it holds the whole."""
    tied_to: str


@dataclass(frozen=True, slots=True, eq=False)
class RankSet:
    """Ranks that describe their tensors alike."""

    ranks: tuple[int, ...]
    tensors: dict[str, RankTensorInfo]


class TensorCopy(NamedTuple):
    """A tensor as some ranks hold it, under their own name for it."""

    holders: RankSet
    name: str
    info: RankTensorInfo


Copies = list[tuple[Any, RankSet]]
"""The values that the ranks have at one place, the lowest rank's first."""


class MergedState:
    """Values that differ become a Differing. The elements of tensors are not compared here.

    In `trees`, a PerRank holds a position in each rank's list of trees in `own`.
    """

    def __init__(self, trees: Copies, own: Sequence[tuple[list[Any], RankSet]]) -> None:
        self.tensors: dict[str, tuple[Keys, list[TensorCopy]]] = {}
        """For each stored name, its place and its copies, the lowest rank's first."""
        self.aliases: dict[str, str] = {}
        self.differences = 0
        self._own = own
        self._names = UniqueNames(safetensors.METADATA)
        self._stored_names: dict[Hashable, str] = {}
        self.tree = walk(trees, self._visit, "")

    def _visit(self, node: Node) -> Any:
        """The context is what the names of tensors end in."""
        copies: Copies = node.value
        if len(copies) > 1 and len(groups := _grouped(copies, _outline)) > 1:
            return self._keep_each(node, groups)
        first = copies[0][0]
        if type(first) is TensorRef:
            return TensorRef(self._store(node), first.kind, first.requires_grad)
        if type(first) is PerRank:
            return self._merge_own_values(node, copies)
        if not isinstance(first, _CONTAINERS) or _is_flat_sequence(first):
            return first
        below: defaultdict[Any, Copies] = defaultdict(list)
        for value, rank_set in copies:
            keys = children(first if isinstance(value, list | tuple) else value)
            for key, child in zip(keys, children(value).values(), strict=True):
                below[key].append((child, rank_set))
        before = self.differences
        parts = {key: node.visit_child(key, each, node.context) for key, each in below.items()}
        # Such as each rank's Counter. Their union would be a value that no rank had.
        if self.differences > before and any(len(each) < len(copies) for each in below.values()):
            found, _ = search([value for value, _ in copies], (TensorRef, PerRank))
            if not found:
                return self._keep_each(node, _grouped(copies, _as_text))
        result = with_children(first, parts)
        metadata = [(v._metadata, ranks) for v, ranks in copies if _has_metadata(v)]
        if metadata and isinstance(result, OrderedDict):
            vars(result)["_metadata"] = node.visit_child("_metadata", metadata, node.context)
        return result

    def _keep_each(self, node: Node, groups: list[Copies]) -> Differing:
        self.differences += 1
        positions: list[int | None] = [None] * len(self._own)
        for position, copies in enumerate(groups):
            for _, rank_set in copies:
                for rank in rank_set.ranks:
                    positions[rank] = position
        values = [node.visit_as(copies, f".{copies[0][1].ranks[0]}") for copies in groups]
        return Differing(values, positions)

    def _merge_own_values(self, node: Node, copies: Copies) -> PerRank:
        values = [None] * len(self._own)
        for per_rank, rank_set in copies:
            for rank in rank_set.ranks:
                trees, only_it = self._own[rank]
                tree, _ = state_json.decode(trees[per_rank.values[0]])
                values[rank] = node.visit_child(rank, [(tree, only_it)], "")
        return PerRank._restored(values)

    def _store(self, node: Node) -> str:
        """Returns the name under which the tensor is stored."""
        held = [TensorCopy(ranks, ref.key, ranks.tensors[ref.key]) for ref, ranks in node.value]
        name = self._names.claim(held[0].name + node.context)
        ties = tuple((copy.holders, copy.info.tied_to) for copy in held)  # Tied on every rank.
        first = self._stored_names.setdefault(ties, name)
        if first == name:
            self.tensors[name] = node.keys, held
        else:
            self.aliases[name] = first
        return first


def _grouped(copies: Copies, key: Callable[[Any, RankSet], str]) -> list[Copies]:
    groups: defaultdict[str, Copies] = defaultdict(list)
    for copy in copies:
        groups[key(*copy)].append(copy)
    return list(groups.values())


def _outline(value: Any, rank_set: RankSet) -> str:
    """Values with the same outline are merged."""
    match value:
        case TensorRef():
            info = rank_set.tensors[value.key]
            return f"a {info.dtype} tensor of {list(info.shape)}, cut as {list(info.splits)}"
        case PerRank():
            return "a PerRank"
        case list() | tuple() if not _is_flat_sequence(value):
            return f"a sequence of {len(value)}"
        case {"param_groups": _, "state": dict(state)} if any(type(key) is int for key in state):
            # Each rank numbers its own parameters, so none may get a number that only others have.
            return f"an optimizer with state for {sorted(map(repr, state))}"
        case dict() | Namespace():
            return "a mapping"
    return _as_text(list(value) if isinstance(value, tuple) else value, rank_set)


def _as_text(value: Any, _: RankSet) -> str:
    return json.dumps(walk(value, state_json.encode))


def _is_flat_sequence(value: Any) -> bool:
    """Such as the 625 numbers of a random generator, which count as one value."""
    nested = *_CONTAINERS, TensorRef, PerRank
    return isinstance(value, list | tuple) and not any(isinstance(v, nested) for v in value)


def _has_metadata(value: Any) -> bool:
    return isinstance(value, OrderedDict) and hasattr(value, "_metadata")
