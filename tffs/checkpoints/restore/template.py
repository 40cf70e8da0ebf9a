"""Lines a saved state up with `into=` and `keys=`, where it names its parts in another way."""

from collections.abc import Sequence
from typing import Any

from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.restore.selection import Keys, children
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.user_classes import fields_of, misfit, plain_key


def match_fields(tree: Any, template: Any, names: Sequence[str] | None) -> list[str] | None:
    """Put the items of each namedtuple in a stored tree in the order of the template's fields.

    They load as plain tuples, so this returns `names` with an index in place of each field.
    """
    dotted = [f"{name}." for name in names or ()]

    def visit(node: Any, like: Any, keys: Keys) -> None:
        match node:
            case {"per_rank": list(values)} if isinstance(like, PerRank):
                for value in values:
                    visit(value, like.values[0], keys)
            case {"tuple": list(items), "fields": list(fields)} if len(items) == len(fields):
                order = getattr(like, "_fields", fields)
                if sorted(order, key=str) != sorted(fields, key=str):
                    raise misfit(like, keys, f"the fields {fields}, not {list(order)}")
                items[:] = [items[fields.index(field)] for field in order]
                fields[:] = order
                for index, field in enumerate(order):
                    old, new = _prefix((*keys, field)), _prefix((*keys, index))
                    dotted[:] = [new + n[len(old) :] if n.startswith(old) else n for n in dotted]
        likes = _parts(like)
        for key, child in _child_nodes(node).items():
            visit(child, likes.get(key), (*keys, key))

    visit(tree, template, ())
    return None if names is None else [name[:-1] for name in dotted]


def match_keys(state: Any, template: Any) -> Any:
    """For a format that stores each key as a string: `state` with the template's own keys."""
    if not (likes := _parts(template)):
        return state
    if type(state) is list:
        return [match_keys(item, likes.get(index)) for index, item in enumerate(state)]
    if type(state) is dict:
        own = {str(key): key for key in likes}
        keys = (key if key in likes else own.get(key, key) for key in state)
        pairs = zip(keys, state.values(), strict=True)
        return {key: match_keys(item, likes.get(key)) for key, item in pairs}
    return state


def _prefix(keys: Keys) -> str:
    return "".join(f"{key}." for key in keys)


def _parts(value: Any) -> dict[Any, Any]:
    found = children(value) or fields_of(value) or {}
    return {plain_key(key): part for key, part in found.items()}


def _child_nodes(node: Any) -> dict[Any, Any]:
    match node:
        case list(items) | {"tuple": list(items)}:
            return dict(enumerate(items))
    for tag in state_tree.MAPPING_TAGS:
        if isinstance(node, dict) and isinstance(flat := node.get(tag), list):
            keys = state_tree.decode(flat[::2], lambda _: None)
            return dict(zip(keys, flat[1::2], strict=True))
    return {}
