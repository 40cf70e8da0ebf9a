"""Finds and replaces the references in a stored tree.

A pickle's tree may share its parts, hold itself, and keep tensors in keys, sets and placeholders.
"""

import copy
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import Placeholder, TensorRef
from tffs.checkpoints.state.walk import Node, children, walk, with_children
from tffs.formats.errors import Damaged

# For parts with no tensors in them. Python's default recursion limit stops a pickler before this.
MAX_PICKLE_DEPTH = 1000

PLACEHOLDER_PARTS = ("args", "items", "elements", "state")

_ATOMS = {type(None), bool, int, float, str, bytes}


def search(tree: Any, kinds: tuple[type, ...]) -> tuple[list[Any], set[int]]:
    """Each instance of `kinds`, and the ids of those and of all that leads to one."""
    found = []
    parents: defaultdict[int, list[int]] = defaultdict(list)
    seen: set[int] = set()
    level = [tree]
    for _ in range(MAX_PICKLE_DEPTH + 1):  # Level by level, since this is too deep to recurse.
        below = []
        for value in level:
            if id(value) not in seen:
                seen.add(id(value))
                if type(value) in kinds:
                    found.append(value)
                for part in _contents(value):
                    if type(part) not in _ATOMS:
                        parents[id(part)].append(id(value))
                        below.append(part)
        if not (level := below):
            break
    else:
        raise Damaged(f"The state is nested over {MAX_PICKLE_DEPTH} levels deep")
    on_path: set[int] = set()
    new = set(map(id, found))
    while new:
        on_path |= new
        new = {parent for child in new for parent in parents.get(child, ())} - on_path
    return found, on_path


def substitute(tree: Any, on_path: set[int], replacers: dict[type, Callable[[Any], Any]]) -> Any:
    """The tree with each instance of those types replaced, innermost first.

    `on_path` is what `search` gave for them. Only those containers are copied, and what was
    shared stays shared.
    """
    copies: dict[int, Any] = {}

    def visit(node: Node) -> Any:
        value = node.value
        if id(value) not in on_path:
            return value
        if id(value) not in copies:
            result = value if type(value) is TensorRef else _copy(node, copies)
            replace = replacers.get(type(value))
            copies[id(value)] = replace(result) if replace else copies.setdefault(id(value), result)
        return copies[id(value)]

    return walk(tree, visit)


def hashable(key: Any) -> Any:
    """An optimizer keys its state by tensors. As NumPy arrays, they cannot be keys."""
    try:
        hash(key)
    except TypeError:
        return Placeholder("key", (key,))
    return key


def _contents(value: Any) -> Iterable[Any]:
    if type(value) is TensorRef:
        return ()
    if isinstance(value, dict):
        return *value.values(), *value, getattr(value, "_metadata", None)
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Placeholder):
        return (getattr(value, part) for part in PLACEHOLDER_PARTS)
    return value.values if type(value) is PerRank else children(value).values()


def _copy(node: Node, copies: dict[int, Any]) -> Any:
    """What can hold itself joins `copies` before its parts are visited, which ends the cycle."""
    value, visit = node.value, node.visit_child
    result: Any
    if isinstance(value, dict):
        result = copies[id(value)] = with_children(value, {})
        for key, part in value.items():
            result[key if type(key) is str else hashable(visit(key, key))] = visit(key, part)
        if hasattr(value, "_metadata"):
            result._metadata = visit("_metadata", value._metadata)
    elif isinstance(value, list):
        result = copies[id(value)] = []
        result += (visit(index, part) for index, part in enumerate(value))
    elif isinstance(value, Placeholder):
        result = copies[id(value)] = copy.copy(value)
        for name in PLACEHOLDER_PARTS:
            setattr(result, name, visit(name, getattr(value, name)))
    elif type(value) is Namespace:
        result = copies[id(value)] = Namespace()
        vars(result).update((name, visit(name, part)) for name, part in vars(value).items())
    elif isinstance(value, set | frozenset):
        result = type(value)(hashable(visit(member, member)) for member in value)
    elif type(value) is PerRank:
        result = PerRank._restored([visit(rank, own) for rank, own in enumerate(value.values)])
    else:
        result = with_children(value, {k: visit(k, part) for k, part in children(value).items()})
    return result
