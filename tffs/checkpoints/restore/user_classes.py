"""Gives plain data back the enums, namedtuples and dataclasses that `into=` has in its place."""

import copy
import dataclasses
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any

from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.walk import (
    Keys,
    Node,
    children,
    fields_of,
    place,
    plain_key,
    walk,
    with_children,
)


def restore_classes(template: Any, state: Any, *, has_str_keys: bool = False) -> Any:
    """`state`, with the classes that `template` has in the same places. Neither is changed.

    Raises ValueError, which names the place, for data that does not fit its class.
    """

    def visit(node: Node) -> Any:
        """The context is the template's value at the node's place."""
        saved, like = node.value, node.context
        if has_str_keys and saved is None and _holds_nothing(like):
            return copy.deepcopy(like)
        if saved is None or like is None or saved is like:  # An optional value may be None.
            return saved
        if isinstance(like, Enum):
            try:
                return type(like)(node.visit_as(saved, like.value))
            except ValueError:
                raise _misfit(like, node.keys, f"{saved!r:.100}") from None
        if isinstance(like, PerRank) and isinstance(saved, PerRank):
            own = enumerate(saved.values)
            return PerRank._restored([node.visit_child(*each, like.values[0]) for each in own])
        if isinstance(like, set | frozenset) and isinstance(saved, set | frozenset):
            return type(saved)(map(_key_restorer(node, like), saved))
        likes, parts = children(like), dict(children(saved))
        pairs = pair_keys(like, saved, node.keys, has_str_keys=has_str_keys)
        for own_key, saved_key in pairs.items():
            parts[saved_key] = node.visit_child(saved_key, parts[saved_key], likes[own_key])
        own_keys = {saved_key: own_key for own_key, saved_key in pairs.items()}
        if fields_of(like) is not None:
            return _as_class(node, {own_keys.get(key, key): part for key, part in parts.items()})
        if isinstance(like, dict) and isinstance(saved, dict):
            new_key = _key_restorer(node, like)
            parts = {own_keys[k] if k in own_keys else new_key(k): v for k, v in parts.items()}
            if has_str_keys:
                empty = (key for key in like if key not in pairs and _holds_nothing(like[key]))
                parts |= {key: copy.deepcopy(like[key]) for key in empty}
            if isinstance(like, defaultdict):
                return defaultdict(like.default_factory, parts)
            return with_children(like if type(like) is Counter else saved, parts)
        return with_children(saved, parts) if pairs else saved

    return walk(state, visit, template)


def pair_keys(like: Any, saved: Any, keys: Keys, *, has_str_keys: bool) -> dict[Any, Any]:
    """For each key of a container in `into=`, the key of the same child in the saved container."""
    own, stored = children(like), children(saved)
    if isinstance(like, list | tuple) and isinstance(saved, list | tuple):
        if not (hasattr(like, "_fields") and hasattr(saved, "_fields")):
            return dict(zip(own, stored, strict=False))
        if own.keys() != stored.keys():
            raise _misfit(like, keys, f"the fields {list(stored)}, not {list(own)}")
    pairs = {}
    for key in own:
        plain = key if type(key) is str else plain_key(key)
        if plain in stored:
            pairs[key] = plain
        elif has_str_keys and str(plain) in stored:
            pairs[key] = str(plain)
    return pairs


def _holds_nothing(value: Any) -> bool:
    """torch.distributed.checkpoint saves no trace of an empty dict, or of what holds only those."""
    is_nest = isinstance(value, dict) or (isinstance(value, list) and bool(value))
    return is_nest and all(map(_holds_nothing, children(value).values()))


def _as_class(node: Node, fields: dict[Any, Any]) -> Any:
    """An instance of the template's namedtuple, dataclass or Namespace."""
    saved, like = node.value, node.context
    own = children(like).keys()
    is_tuple = isinstance(like, tuple) and isinstance(saved, tuple) and len(saved) == len(own)
    if not (is_tuple or isinstance(saved, dict | Namespace)):
        raise _misfit(like, node.keys, f"{saved!r:.100}")
    if type(like) is not Namespace:
        declared = own if isinstance(like, tuple) else {f.name for f in dataclasses.fields(like)}
        # A dataclass may have been given attributes that a new instance lacks.
        takes_more = hasattr(like, "__dict__") and not isinstance(like, tuple)
        known = {name for name in fields if type(name) is str} if takes_more else declared
        if not own & declared <= fields.keys() <= known:
            raise _misfit(like, node.keys, f"the fields {list(fields)}, not {list(own)}")
    return with_children(like, fields)


def _key_restorer(node: Node, likes: Collection[Any]) -> Callable[[Any], Any]:
    """A key that the template lacks takes the class of its keys, if they all have the same."""
    known = {plain_key(key): key for key in likes}
    usual = next(iter(likes)) if len(set(map(type, likes))) == 1 else None
    return lambda key: node.visit_child(key, key, known.get(key, usual))


def _misfit(template: Any, keys: Keys, found: str) -> ValueError:
    kind = type(template).__qualname__
    return ValueError(f"Cannot restore {place(keys)} as a {kind}: the checkpoint has {found}")
