"""Takes parts out of a stored tree, or puts others in. The tree itself never changes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tffs.checkpoints.messages import similar_names
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.walk import ABSENT, Keys, Node, children, walk, with_children


def select(tree: Any, names: Sequence[str], path: str) -> Any:
    """`keys=`: the parts whose dotted name is in `names` or below one, nested as they were."""
    wanted = dict.fromkeys(map(str, names))
    above_wanted = {prefix for name in wanted for prefix in prefixes(name) if prefix != name}
    seen: list[str] = []
    used: set[str] = set()

    def visit(node: Node) -> Any:
        """The context is how the names of the node's children start."""
        kept = {}
        for index, (key, child) in enumerate(children(node.value).items()):
            spellings = {key, index} if isinstance(node.value, tuple) else [key]  # A field has two.
            own_names = [f"{start}{each}" for start in node.context for each in spellings]
            seen.extend(own_names)
            if matching := {p for name in own_names for p in prefixes(name) if p in wanted}:
                kept[key] = child
                used.update(matching)
            starts = [f"{name}." for name in own_names if name in above_wanted]
            if starts and (part := node.visit_child(key, child, starts)) is not ABSENT:
                kept.setdefault(key, part)
        return with_children(node.value, kept) if kept else ABSENT

    selected = walk(tree, visit, [""])
    for name in wanted:
        if name not in used:
            raise KeyError(f"No {name!r} in {path!r}{similar_names(name, seen)}")
    return {} if selected is ABSENT else selected


def prefixes(name: str) -> Iterator[str]:
    """For "a.b.c": itself, "a.b" and "a"."""
    dot = "."
    while dot:
        yield name
        name, dot, _ = name.rpartition(".")


def replace_places(tree: Any, changes: Mapping[Keys, Any], needed: Collection[Keys]) -> Any:
    """The tree with other values at those places. ABSENT leaves a place out.

    A container that this empties is left out too, unless its place is in `needed`.
    """
    parents = {keys[:length] for keys in changes for length in range(len(keys))}

    def visit(node: Node) -> Any:
        value = node.value
        if node.keys not in parents:
            return changes.get(node.keys, value)
        if type(value) is PerRank:
            return PerRank._restored([node.visit_child(*own) for own in enumerate(value.values)])
        if not (parts := children(value)):
            return value
        visited = ((key, node.visit_child(key, part)) for key, part in parts.items())
        kept = {key: part for key, part in visited if part is not ABSENT}
        return with_children(value, kept) if kept or node.keys in needed else ABSENT

    result = walk(tree, visit)
    return None if result is ABSENT else result
