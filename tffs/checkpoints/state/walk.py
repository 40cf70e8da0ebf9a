"""The one walk over a nested state. Saving, merging, selecting and restoring are its visitors."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cached_property
from typing import Any

MAX_DEPTH = 100

Keys = tuple[Any, ...]
"""A place in a state: the keys, indices and field names that lead to it."""

ABSENT: Any = object()
"""Stands where a state has no value, since None is one."""


@dataclasses.dataclass(slots=True)
class Node:
    """A value that a walk has reached. `context` is what the visitor of its parent passed down."""

    value: Any
    keys: Keys
    context: Any
    _visit: "Callable[[Node], Any]"

    def visit_child(self, key: Any, child: Any, context: Any = None) -> Any:
        if len(self.keys) >= MAX_DEPTH:
            raise ValueError(f"{place(self.keys[:5])}... holds itself, or is over {MAX_DEPTH} deep")
        return self._visit(Node(child, (*self.keys, key), context, self._visit))

    def visit_as(self, value: Any, context: Any) -> Any:
        """Visit another value in this one's place."""
        return self._visit(Node(value, self.keys, context, self._visit))


def walk(state: Any, visit: Callable[[Node], Any], context: Any = None) -> Any:
    """Return what `visit` makes of the state. It goes deeper by calling `Node.visit_child`."""
    return visit(Node(state, (), context, visit))


def children(value: Any) -> Mapping[Any, Any]:
    """The parts of a container by key, index or field name. Any other value has none."""
    if type(value) is dict:
        return value
    if (fields := fields_of(value)) is not None:
        return fields
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def with_children(container: Any, parts: Mapping[Any, Any]) -> Any:
    """A copy of a container with other children. A sequence has None for those left out."""
    if isinstance(container, dict):
        result = copy.copy(container)  # Keeps an OrderedDict's `_metadata`.
        result.clear()
        for key, part in parts.items():  # A Counter's `update` would add.
            result[key] = part
        return result
    if isinstance(container, list | tuple):
        make = getattr(container, "_make", type(container))
        return make(map(parts.get, children(container)))
    if type(container) is Namespace:
        return Namespace(**parts)
    result = copy.copy(container)  # As with a pickle, a dataclass's `__init__` does not run.
    for name, part in parts.items():
        object.__setattr__(result, name, part)  # It may be frozen.
    return result


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a namedtuple, dataclass or Namespace, by name. None for any other value.

    A dataclass's other attributes count as fields, since they are state too.
    """
    if type(value) is Namespace:
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return fields | {k: v for k, v in other_attributes(value).items() if k not in fields}
    return None


def other_attributes(value: Any) -> dict[str, Any]:
    """What has been set on an instance, but for Python's own names and cached properties."""
    return {
        name: part
        for name, part in getattr(value, "__dict__", {}).items()
        if not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


def plain_key(key: Any) -> Any:
    """What a dict's key or a set's member equals once it has been saved and loaded."""
    if isinstance(key, Enum):
        return plain_key(key.value)
    if isinstance(key, tuple | frozenset):
        return (tuple if isinstance(key, tuple) else frozenset)(map(plain_key, key))
    return key


def place(keys: Keys) -> str:
    """A place as messages show it, such as `state['model'][0]`."""
    return "state" + "".join(f"[{key!r}]" for key in keys)
