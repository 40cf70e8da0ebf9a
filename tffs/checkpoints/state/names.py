"""Flat names for the tensors of a stored tree: the keys that lead to each, joined with "."."""

from collections.abc import Iterator
from typing import Any

from tffs.checkpoints.state.references import PLACEHOLDER_PARTS, search
from tffs.checkpoints.state.stored import Placeholder, TensorRef
from tffs.checkpoints.state.walk import ABSENT, MAX_DEPTH, Node, children, walk
from tffs.formats.errors import Damaged

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_LONGEST_KEY = 4096

# Sharing multiplies names. Real files share a little, and a bomb shares at every level.
_NAME_BYTES, _NAME_BYTES_PER_LINK = 4 << 20, 512

_Link = tuple[Any, Any, bool]
"""A key (ABSENT if it adds nothing to a name), its child, and whether its tensors are listed."""


class UniqueNames:
    """Hands out names. One that is taken gets "#2", "#3" and so on."""

    def __init__(self, *taken: str) -> None:
        self._repeats = dict.fromkeys(taken, 1)

    def claim(self, name: str) -> str:
        candidate = name
        while candidate in self._repeats:
            self._repeats[name] += 1
            candidate = f"{name}#{self._repeats[name]}"
        self._repeats[candidate] = 1
        return candidate


def name_tensors(tree: Any) -> tuple[dict[str, TensorRef], dict[str, TensorRef]]:
    """The listed tensors by name, and the unlisted ones.

    Unlisted are those that a module's `state_dict()` lacks, and those in a set or in a key.
    """
    _, on_path = search(tree, (TensorRef,))
    links: dict[int, list[_Link]] = {}

    def names(*, with_unlisted: bool) -> dict[str, TensorRef]:
        found: dict[str, TensorRef] = {}
        unique, budget = (
            UniqueNames(),
            _NAME_BYTES + _NAME_BYTES_PER_LINK * sum(map(len, links.values())),
        )
        enclosing: set[int] = set()
        in_cycles: set[int] = set()  # Entered only once, as the paths through them are countless.

        def visit(node: Node) -> bool:
            """Returns whether the value leads back to something that encloses it."""
            nonlocal budget
            value, name = node.value, node.context
            if (budget := budget - 32 - len(name or "")) < 0:
                raise Damaged("A nesting bomb: shared parts give the tensors too many names")
            if type(value) is TensorRef:
                found[unique.claim(name or "")] = value
                return False
            if id(value) in enclosing or id(value) in in_cycles:
                return True
            if len(node.keys) >= MAX_DEPTH:
                raise Damaged(f"The state is nested over {MAX_DEPTH} levels deep")
            if id(value) not in links:
                links[id(value)] = [link for link in _links(value) if id(link[1]) in on_path]
                budget += _NAME_BYTES_PER_LINK * len(links[id(value)])
            enclosing.add(id(value))
            for key, child, is_listed in links[id(value)]:
                if (is_listed or with_unlisted) and node.visit_child(key, child, _join(name, key)):
                    in_cycles.add(id(value))
            enclosing.remove(id(value))
            return id(value) in in_cycles

        walk(tree, visit)
        return found

    listed = names(with_unlisted=False)
    if all(is_listed for own in links.values() for _, _, is_listed in own):
        return listed, {}
    return listed, {k: ref for k, ref in names(with_unlisted=True).items() if k not in listed}


def _links(value: Any) -> Iterator[_Link]:
    if isinstance(value, Placeholder):
        yield from ((ABSENT, getattr(value, part), True) for part in PLACEHOLDER_PARTS)
    elif isinstance(value, set | frozenset):
        yield from (("?", member, False) for member in value)
    elif isinstance(value, dict) and all(isinstance(value.get(p), dict) for p in _MODULE_PARTS):
        yield from _module_links(value)
    else:
        parts = children(value)
        yield from ((key, child, True) for key, child in parts.items())
        yield from (("?", key, False) for key in parts if type(key) is not str)


def _module_links(attributes: dict[Any, Any]) -> Iterator[_Link]:
    """A pickled module's tensors, named and listed as its `state_dict()` would have them."""
    unsaved = attributes.get("_non_persistent_buffers_set")
    for name, value in attributes.items():
        if type(name) is not str or name not in _MODULE_PARTS:
            yield name, value, False
        elif name == "_buffers" and type(unsaved) is set and unsaved:
            yield from ((key, child, key not in unsaved) for key, child in value.items())
        else:
            yield ABSENT, value, True


def _join(name: str | None, key: Any) -> str | None:
    if key is ABSENT:
        return name
    return _text(key) if name is None else f"{name}.{_text(key)}"


def _text(key: Any) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(_text, key))})"[:_LONGEST_KEY]
    is_plain = key is None or isinstance(key, str | int | float | bytes) or hasattr(key, "dtype")
    return str(key) if is_plain else "?"
