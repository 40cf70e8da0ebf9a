"""Finds, chooses and replaces parts of a loaded state. No function here changes a state."""

import copy
import difflib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from tffs.checkpoints.formats.torch.tensor_names import MAX_DEPTH, flatten
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.user_classes import fields_of, place, plain_key

Keys = tuple[Any, ...]


class Mark(Enum):
    OWN = auto()
    """As a key, this rank's value in a PerRank."""
    ABSENT = auto()
    """As a value, that nothing is there, or should be."""

    def __repr__(self) -> str:
        return "PerRank"


def children(value: Any) -> Mapping[Any, Any] | None:
    """None if it is none of the containers that a loaded state has."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Namespace):
        return vars(value)
    return value if isinstance(value, Mapping) else None


def leaves(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The place and value of all that a user's state holds."""
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"{place(keys[:5])}... holds itself, or is over {MAX_DEPTH} deep")
    if isinstance(state, PerRank):
        if len(state.values) == state._world_size:
            yield from leaves(state.value, (*keys, Mark.OWN))
    elif (found := children(state) or fields_of(state)) is None:
        yield keys, state
    else:
        for key, child in found.items():
            yield from leaves(child, (*keys, plain_key(key)))


def instances(state: Any, kind: type, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each PerRank, and each `kind` outside them, by name. A pickle's state may hold itself."""
    for found in flatten(state, (kind, PerRank, Namespace)):
        for inner, value in found.items():
            whole = ".".join(filter(None, (name, inner)))
            if isinstance(value, Namespace):
                yield from instances(vars(value), kind, whole)
            else:
                yield whole, value


def is_chosen(keys: Keys, names: Sequence[str] | None) -> bool:
    dotted = ".".join(map(str, keys)) + "."
    return names is None or any(dotted.startswith(f"{name}.") for name in names)


def choose(state: Any, names: Sequence[str] | None, path: str) -> Any:
    """The parts whose dotted name is one of `names` or lies below one, nested as they were."""
    if names is None:
        return state
    names = list(map(str, names))
    used: set[str] = set()
    seen: list[str] = []

    def visit(value: Any, start: str, wanted: list[str]) -> Any:
        kept = {}
        for key, child in (children(value) or {}).items():
            seen.append(name := f"{start}{key}")
            if matching := [each for each in wanted if f"{name}.".startswith(f"{each}.")]:
                kept[key] = child
                used.update(matching)
            deeper = [each for each in wanted if each.startswith(f"{name}.")]
            if deeper and (part := visit(child, f"{name}.", deeper)) is not Mark.ABSENT:
                kept.setdefault(key, part)
        return _with_children(value, kept) if kept else Mark.ABSENT

    chosen = visit(state, "", list(names))
    for name in names:
        if name not in used:
            similar = difflib.get_close_matches(name, seen[:2000])
            hint = f". Similar names: {', '.join(map(repr, similar))}" if similar else ""
            raise KeyError(f"No {name!r} in {path!r}{hint}")
    return {} if chosen is Mark.ABSENT else chosen


def replaced(state: Any, changes: Mapping[Keys, Any], template: Any, rank: int) -> Any:
    """With the values at those places changed, or left out if they become `ABSENT`.

    A container that this empties is left out too, unless `template` has it.
    """
    if () in changes:
        return changes[()]
    below: dict[Any, dict[Keys, Any]] = {}
    for keys, value in changes.items():
        below.setdefault(keys[0], {})[keys[1:]] = value
    if isinstance(state, PerRank) and Mark.OWN in below:
        values = list(state.values)
        values[rank] = replaced(values[rank], below[Mark.OWN], None, rank)
        return PerRank._restored(values)
    if not below or not (found := children(state)):
        return state
    likes, kept = children(template) or fields_of(template) or {}, {}
    for key, child in found.items():
        if key in below:
            child = replaced(child, below[key], likes.get(key, Mark.ABSENT), rank)
        if child is not Mark.ABSENT:
            kept[key] = child
    return _with_children(state, kept) if kept or template is not Mark.ABSENT else Mark.ABSENT


def _with_children(container: Any, kept: dict[Any, Any]) -> Any:
    """A sequence keeps its length, with None for what is left out."""
    if isinstance(container, list | tuple):
        items = [kept.get(index) for index in range(len(container))]
        return items if isinstance(container, list) else tuple(items)
    if isinstance(container, Namespace):
        return Namespace(**kept)
    result = copy.copy(container)  # Keeps an OrderedDict's `_metadata`.
    result.clear()
    for key, value in kept.items():
        result[key] = value
    return result
