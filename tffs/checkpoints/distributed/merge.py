"""The union of the states of many ranks, taken on their stored trees."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.formats.torch.tensor_names import unused_name
from tffs.checkpoints.state.user_classes import place

Keys = tuple[Any, ...]


class Held(NamedTuple):
    """A tensor as a rank describes it. The shape is that of the whole."""

    dtype: str
    shape: Sequence[int]
    splits: Sequence[Sequence[int]]
    layout: int | None
    """The same for tensors of which the rank holds the same shard. None if it holds the whole."""
    tied_to: str
    fingerprint: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Holder:
    """Ranks that describe their tensors alike."""

    ranks: list[int]
    held: dict[str, Held]


Found = list[tuple[Any, Holder]]
"""The nodes that the ranks have at one place, the lowest rank's first."""


@dataclass(slots=True)
class Merged:
    tree: Any = None
    tensors: dict[str, tuple[Keys, list[tuple[Holder, str]]]] = field(default_factory=dict)
    """For each stored name, its place, and who has it under which name of their own."""
    aliases: dict[str, str] = field(default_factory=dict)
    differing: list[str] = field(default_factory=list)


def merge_states(trees: Found, own: Sequence[tuple[list[Any], Holder]]) -> Merged:
    """In `trees`, a "per_rank" node holds an index into each rank's list of trees in `own`."""
    merged = Merged()
    taken: dict[str, None] = {safetensors.METADATA: None}
    repeats: dict[str, int] = {}
    stored: dict[tuple[Holder, str], str] = {}

    def merge(found: Found, keys: Keys) -> Any:
        first = found[0][0]
        kind = _kind(first)
        if len(found) > 1 and not _fit_together(found, keys):
            merged.differing.append(place(keys))
            return merge(found[:1], keys)
        if kind == "tensor":
            return first | {"tensor": store(found, keys)}
        if kind == "per_rank":
            values = [None] * len(own)
            for node, holder in found:
                for rank in holder.ranks:
                    tree = own[rank][0][node["per_rank"]]
                    values[rank] = merge([(tree, own[rank][1])], (*keys, rank))
            return {"per_rank": values}
        if kind == "sequence":
            columns = enumerate(zip(*(_items(node) for node, _ in found), strict=True))
            holders = [holder for _, holder in found]
            items = [merge(list(zip(c, holders, strict=True)), (*keys, i)) for i, c in columns]
            return items if isinstance(first, list) else first | {"tuple": items}
        return merge_mappings(found, keys) if kind == "mapping" else first

    def merge_mappings(found: Found, keys: Keys) -> Any:
        key_nodes, children = {}, defaultdict(list)
        for node, holder in found:
            flat = node[_mapping_tag(node)]
            for key_node, child in zip(flat[::2], flat[1::2], strict=True):
                key = state_tree.decode(key_node, lambda _: None)
                key_nodes[key] = key_node
                children[key].append((child, holder))
        flat = []
        for key, key_node in key_nodes.items():
            flat += [key_node, merge(children[key], (*keys, key))]
        result = found[0][0] | {_mapping_tag(found[0][0]): flat}
        if metadata := [(node["metadata"], holder) for node, holder in found if "metadata" in node]:
            result["metadata"] = merge(metadata, (*keys, "_metadata"))
        return result

    def store(found: Found, keys: Keys) -> str:
        copies = [(holder, node["tensor"]) for node, holder in found]
        lowest, its_name = copies[0]
        name = unused_name(its_name, taken, repeats)
        taken[name] = None
        first = stored.setdefault((lowest, lowest.held[its_name].tied_to), name)
        if first == name:
            merged.tensors[name] = keys, copies
        else:
            merged.aliases[name] = first
        return first

    merged.tree = merge(trees, ())
    return merged


def _fit_together(found: Found, keys: Keys) -> bool:
    """False if the ranks have different plain values, and a ValueError if tensors do not fit."""
    outlines = [_outline(*each) for each in found]
    for each, outline in zip(found, outlines, strict=True):
        if outline != outlines[0]:
            if any(_has_tensors(node) for node, _ in found):
                _refuse(keys, (found[0][1], outlines[0]), (each[1], outline))
            return False
    if _kind(found[0][0]) == "tensor":
        return len({holder.held[node["tensor"]].fingerprint for node, holder in found}) == 1
    return True


def _outline(node: Any, holder: Holder) -> str:
    """What must be the same on every rank that has the node."""
    match _kind(node):
        case "tensor":
            held = holder.held[node["tensor"]]
            cuts = "".join(f", cut into {count} along axis {axis}" for axis, count in held.splits)
            return f"a {held.dtype} tensor of shape {list(held.shape)}{cuts}"
        case "per_rank":
            return "a PerRank"
        case "sequence":
            return f"a sequence of {len(_items(node))}"
        case "mapping":
            return "a mapping"
    return json.dumps(node)


def _refuse(keys: Keys, *sides: tuple[Holder, str]) -> NoReturn:
    both = ", and ".join(f"rank {holder.ranks[0]} has {what:.200}" for holder, what in sides)
    raise ValueError(
        f"The ranks disagree about {place(keys)}: {both}. "
        "To keep each rank's own, wrap it in tffs.PerRank"
    )


def _kind(node: Any) -> str:
    if not isinstance(node, dict):
        return "sequence" if isinstance(node, list) else "value"
    if "tuple" in node:
        return "sequence"
    if _mapping_tag(node):
        return "mapping"
    return next((tag for tag in ("tensor", "per_rank") if tag in node), "value")


def _mapping_tag(node: dict[str, Any]) -> str:
    return next((tag for tag in state_tree.MAPPING_TAGS if tag in node), "")


def _items(sequence: Any) -> list[Any]:
    items: list[Any] = sequence if isinstance(sequence, list) else sequence["tuple"]
    return items


def _has_tensors(node: Any) -> bool:
    """Long `bytes` are stored as a tensor, but count as a plain value."""
    if _kind(node) in ("tensor", "per_rank"):
        return bool(node.get("as") != "bytes")
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return any(map(_has_tensors, children))
