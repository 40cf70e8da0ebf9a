"""Names the tensors in an unpickled state, which may share its parts or hold itself."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tffs.checkpoints.formats.torch.unpickler import Placeholder
from tffs.formats.errors import Damaged

MAX_DEPTH = 100

# For parts with no tensors in them. Python's default recursion limit stops a pickler before this.
_MAX_PICKLE_DEPTH = 1000

_CONTAINERS = (dict, list, tuple, set, frozenset, Placeholder)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_LONGEST_KEY = 4096

_Link = tuple[Any, Any, bool]
"""A key, its child, and whether the leaves that it leads to are listed."""

_NO_KEY = object()


def flatten(state: Any, leaf_types: tuple[type, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each leaf under its keys joined with ".". A name that is taken gets "#2", "#3" and so on.

    The second dict has the unlisted names: those that a module's `state_dict()` lacks, and those
    of leaves in a set or in a key.
    """
    links = _links_to_leaves(state, leaf_types)
    listed_links = {key: [link for link in found if link[2]] for key, found in links.items()}
    listed = _name_leaves(state, leaf_types, listed_links)
    if all(link[2] for found in links.values() for link in found):
        return listed, {}
    every = _name_leaves(state, leaf_types, links)
    return listed, {name: leaf for name, leaf in every.items() if name not in listed}


def _name_leaves(
    state: Any, leaf_types: tuple[type, ...], links: dict[int, list[_Link]]
) -> dict[str, Any]:
    # Sharing multiplies names. Real files share a little, and a bomb shares at every level.
    budget = 512 * sum(map(len, links.values())) + (4 << 20)
    leaves: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    enclosing: set[int] = set()
    in_cycles: set[int] = set()  # Entered once only, as the paths through them are countless.

    def visit(value: Any, name: str | None) -> bool:
        """Returns whether the value leads back to something that encloses it."""
        nonlocal budget
        budget -= 32 + len(name or "")
        if budget < 0:
            raise Damaged("A nesting bomb: shared parts give the tensors too many names")
        if isinstance(value, leaf_types):
            leaves[unused_name(name or "", leaves, repeats)] = value
            return False
        if id(value) in enclosing or id(value) in in_cycles:
            return True
        _check_depth(len(enclosing), MAX_DEPTH)
        enclosing.add(id(value))
        for key, child, _ in links.get(id(value), ()):
            text = None if key is _NO_KEY else _text(key)
            if visit(child, name if text is None else text if name is None else f"{name}.{text}"):
                in_cycles.add(id(value))
        enclosing.remove(id(value))
        return id(value) in in_cycles

    visit(state, None)
    return leaves


def unused_name(name: str, taken: dict[str, Any], repeats: dict[str, int]) -> str:
    candidate = name
    while candidate in taken:
        repeats[name] = repeats.get(name, 1) + 1
        candidate = f"{name}#{repeats[name]}"
    return candidate


def _links_to_leaves(state: Any, leaf_types: tuple[type, ...]) -> dict[int, list[_Link]]:
    """The links of each container, by its id, that lead to a leaf."""
    links: dict[int, list[_Link]] = {}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    fruitful: set[int] = set()
    level, depth = [state], 0
    while level:
        below = []
        for value in level:
            if isinstance(value, leaf_types):
                fruitful.add(id(value))
            elif isinstance(value, _CONTAINERS) and id(value) not in links:
                _check_depth(depth, _MAX_PICKLE_DEPTH)
                kinds = (*_CONTAINERS, *leaf_types)
                links[id(value)] = [link for link in _children(value) if isinstance(link[1], kinds)]
                for _, child, _ in links[id(value)]:
                    parents[id(child)].append(id(value))
                    below.append(child)
        level, depth = below, depth + 1
    pending = list(fruitful)
    while pending:
        new = set(parents[pending.pop()]) - fruitful
        fruitful |= new
        pending += new
    return {
        identity: [link for link in found if id(link[1]) in fruitful]
        for identity, found in links.items()
    }


def _children(value: Any) -> Iterator[_Link]:
    if isinstance(value, Placeholder):
        for part in value.args, value.items, value.elements, value.state:
            yield _NO_KEY, part, True
    elif isinstance(value, set | frozenset):
        yield from (("?", child, False) for child in value)
    elif not isinstance(value, dict):
        yield from ((index, child, True) for index, child in enumerate(value))
    elif all(isinstance(value.get(part), dict) for part in _MODULE_PARTS):
        yield from _module_children(value)
    else:
        yield from ((key, child, True) for key, child in value.items())
        yield from (("?", key, False) for key in value if type(key) is not str)


def _module_children(attributes: dict[Any, Any]) -> Iterator[_Link]:
    """Named and listed as the module's `state_dict()` would have them."""
    unsaved = attributes.get("_non_persistent_buffers_set")
    for name, value in attributes.items():
        if type(name) is not str or name not in _MODULE_PARTS:
            yield name, value, False
        elif name == "_buffers" and type(unsaved) is set and unsaved:
            yield from ((key, child, key not in unsaved) for key, child in value.items())
        else:
            yield _NO_KEY, value, True


def _text(key: Any) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(_text, key))})"[:_LONGEST_KEY]
    if isinstance(key, str):
        return str(key)
    is_plain = key is None or isinstance(key, int | float | bytes) or hasattr(key, "dtype")
    return str(key) if is_plain else "?"


def _check_depth(depth: int, limit: int) -> None:
    if depth >= limit:
        raise Damaged(f"The state is nested over {limit} levels deep")
