"""The union of the stored trees of many ranks."""

import json
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.state.names import UniqueNames
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.references import search
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.state.walk import Keys, Node, children, place, walk, with_children


class RankTensorInfo(NamedTuple):
    """A tensor as a rank describes it. The shape is that of the whole."""

    dtype: str
    shape: Sequence[int]
    splits: Sequence[Sequence[int]]
    layout: int | None
    """The same for tensors of which the rank holds the same shard. None if it holds the whole."""
    tied_to: str
    fingerprint: int | None


@dataclass(frozen=True, slots=True, eq=False)
class RankSet:
    """Ranks that describe their tensors alike."""

    ranks: list[int]
    tensors: dict[str, RankTensorInfo]


class TensorCopy(NamedTuple):
    """A tensor as some ranks hold it, under their own name for it."""

    holders: RankSet
    name: str
    info: RankTensorInfo


Copies = list[tuple[Any, RankSet]]
"""The values that the ranks have at one place, the lowest rank's first."""


class MergedState:
    """Raises ValueError if the ranks' tensors do not fit together.

    In `trees`, a PerRank holds a position in each rank's list of trees in `own`.
    """

    def __init__(self, trees: Copies, own: Sequence[tuple[list[Any], RankSet]]) -> None:
        self.tensors: dict[str, tuple[Keys, list[TensorCopy]]] = {}
        """For each stored name, its place and its copies, the lowest rank's first."""
        self.aliases: dict[str, str] = {}
        self.differing: list[str] = []
        """The places where ranks hold different values, of which the lowest rank's is kept."""
        self._own = own
        self._names = UniqueNames(safetensors.METADATA)
        self._stored_names: dict[tuple[RankSet, str], str] = {}
        self.tree = walk(trees, self._visit)

    def _visit(self, node: Node) -> Any:
        copies: Copies = node.value
        if len(copies) > 1 and not _are_alike(copies, node.keys):
            self.differing.append(place(node.keys))
            copies = copies[:1]
        first = copies[0][0]
        if type(first) is TensorRef:
            return TensorRef(self._store(copies, node.keys), first.kind, first.requires_grad)
        if type(first) is PerRank:
            return self._merge_own_values(node, copies)
        if not isinstance(first, list | tuple | dict | Namespace):
            return first
        below: defaultdict[Any, Copies] = defaultdict(list)
        for value, rank_set in copies:
            keys = children(first if isinstance(value, list | tuple) else value)
            for key, child in zip(keys, children(value).values(), strict=True):
                below[key].append((child, rank_set))
        result = with_children(first, {k: node.visit_child(k, each) for k, each in below.items()})
        metadata = [(v._metadata, ranks) for v, ranks in copies if _has_metadata(v)]
        if metadata and isinstance(result, OrderedDict):
            vars(result)["_metadata"] = node.visit_child("_metadata", metadata)
        return result

    def _merge_own_values(self, node: Node, copies: Copies) -> PerRank:
        values = [None] * len(self._own)
        for per_rank, rank_set in copies:
            for rank in rank_set.ranks:
                trees, only_it = self._own[rank]
                tree, _ = state_json.decode(trees[per_rank.values[0]])
                values[rank] = node.visit_child(rank, [(tree, only_it)])
        return PerRank._restored(values)

    def _store(self, copies: Copies, keys: Keys) -> str:
        """Returns the name under which the tensor is stored."""
        held = [TensorCopy(ranks, ref.key, ranks.tensors[ref.key]) for ref, ranks in copies]
        name = self._names.claim(held[0].name)
        first = self._stored_names.setdefault((held[0].holders, held[0].info.tied_to), name)
        if first == name:
            self.tensors[name] = keys, held
        else:
            self.aliases[name] = first
        return first


def _are_alike(copies: Copies, keys: Keys) -> bool:
    """False if the ranks' values differ. Raises ValueError if that would lose tensors."""
    outlines = [_outline(*each) for each in copies]
    for (_, rank_set), outline in zip(copies, outlines, strict=True):
        if outline != outlines[0]:
            found, _ = search([value for value, _ in copies], (TensorRef, PerRank))
            # Long `bytes` are stored as a tensor, but count as a plain value.
            if any(type(each) is PerRank or each.kind != "bytes" for each in found):
                raise ValueError(
                    f"The ranks disagree about {place(keys)}: rank {copies[0][1].ranks[0]} has "
                    f"{outlines[0]:.200}, and rank {rank_set.ranks[0]} has {outline:.200}. "
                    "To keep each rank's own, wrap it in tffs.PerRank"
                )
            return False
    if type(copies[0][0]) is TensorRef:
        return len({ranks.tensors[ref.key].fingerprint for ref, ranks in copies}) == 1
    return True


def _outline(value: Any, rank_set: RankSet) -> str:
    """What must be the same on every rank that has the value."""
    match value:
        case TensorRef():
            info = rank_set.tensors[value.key]
            cuts = "".join(f", cut into {count} along axis {axis}" for axis, count in info.splits)
            return f"a {info.dtype} tensor of shape {list(info.shape)}{cuts}"
        case PerRank():
            return "a PerRank"
        case list() | tuple():
            return f"a sequence of {len(value)}"
        case dict() | Namespace():
            return "a mapping"
    return json.dumps(walk(value, state_json.encode))


def _has_metadata(value: Any) -> bool:
    return isinstance(value, OrderedDict) and hasattr(value, "_metadata")
