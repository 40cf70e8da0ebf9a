"""A user's enums, namedtuples and dataclasses: saved as plain data, and rebuilt from a template."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Collection
from enum import Enum
from functools import cached_property
from typing import Any

from tffs.checkpoints.state.per_rank import PerRank


def fields_of(value: Any) -> dict[str, Any] | None:
    """What is saved of a namedtuple, dataclass or Namespace, by name. None for any other value."""
    if type(value) is Namespace:
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
            return None  # Its weights are not among its fields.
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def other_attributes(value: Any, fields: Collection[str]) -> list[str]:
    """What is lost if only its fields are saved."""
    return [
        name
        for name in getattr(value, "__dict__", ())
        if name not in fields
        and not name.startswith("__")
        and not isinstance(getattr(type(value), name, None), cached_property)
    ]


def plain_key(key: Any) -> Any:
    """What a dict's key or a set's member equals once it is loaded."""
    if isinstance(key, Enum):
        return plain_key(key.value)
    if isinstance(key, tuple | frozenset):
        return (tuple if isinstance(key, tuple) else frozenset)(map(plain_key, key))
    return key


def rebuild(template: Any, loaded: Any, keys: tuple[Any, ...] = ()) -> Any:
    """`loaded`, with the classes that `template` has in the same places. Neither is changed.

    Tensors, and whatever the template has no place for, are passed on as they are. Data that does
    not fit a class is a ValueError, which names its place from `keys` on.
    """
    if loaded is None:  # As an optional value may be.
        return None
    kind: Any = type(template)
    if isinstance(template, PerRank) and isinstance(loaded, PerRank):
        values = [rebuild(template.values[0], value, keys) for value in loaded.values]
        return PerRank._restored(values, loaded._rank, loaded._world_size)
    if isinstance(template, Enum):
        try:
            return kind(rebuild(template.value, loaded, keys))
        except ValueError:
            raise misfit(template, keys, f"{loaded!r:.100}") from None
    if (fields := fields_of(template)) is not None:
        return _with_fields(template, fields, loaded, keys)
    if isinstance(template, dict) and isinstance(loaded, dict):
        result = copy.copy(loaded)  # Keeps an OrderedDict's `_metadata`.
        result.clear()
        if isinstance(template, defaultdict):
            result = defaultdict(template.default_factory)
        rebuild_key = _key_rebuilder(template, keys)
        for key, value in zip(map(rebuild_key, loaded), loaded.values(), strict=True):
            result[key] = rebuild(template.get(key), value, (*keys, key))
        return result
    if isinstance(template, set | frozenset) and isinstance(loaded, set | frozenset):
        return type(loaded)(map(_key_rebuilder(template, keys), loaded))
    if isinstance(template, list | tuple) and type(loaded) in (list, tuple):
        pairs = enumerate(zip(template, loaded, strict=False))
        items = [rebuild(like, item, (*keys, index)) for index, (like, item) in pairs]
        return type(loaded)([*items, *loaded[len(items) :]])
    return loaded


def place(keys: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def _with_fields(template: Any, fields: dict[str, Any], loaded: Any, keys: tuple[Any, ...]) -> Any:
    saved = loaded if isinstance(loaded, dict) else fields_of(loaded)
    if isinstance(template, tuple) and type(loaded) is tuple and len(loaded) == len(fields):
        saved = dict(zip(fields, loaded, strict=True))
    if saved is None:
        raise misfit(template, keys, f"{loaded!r:.100}")
    values = {name: rebuild(fields.get(name), item, (*keys, name)) for name, item in saved.items()}
    if type(template) is Namespace:
        return Namespace(**values)
    is_tuple = isinstance(template, tuple)
    known = fields.keys() if is_tuple else {field.name for field in dataclasses.fields(template)}
    if not fields.keys() <= values.keys() <= known:
        raise misfit(template, keys, f"the fields {list(values)}, not {list(fields)}")
    if is_tuple:
        return template._make(values[name] for name in fields)
    result = copy.copy(template)  # As with a pickle, `__init__` does not run.
    for name, value in values.items():
        object.__setattr__(result, name, value)  # It may be frozen.
    return result


def _key_rebuilder(templates: Collection[Any], keys: tuple[Any, ...]) -> Callable[[Any], Any]:
    """A key that the templates lack takes their class, if they all have the same."""
    known = {plain_key(key): key for key in templates}
    usual = next(iter(templates)) if len(set(map(type, templates))) == 1 else None
    return lambda key: rebuild(known.get(key, usual), key, keys)


def misfit(template: Any, keys: tuple[Any, ...], found: str) -> ValueError:
    kind = type(template).__qualname__
    return ValueError(f"Cannot restore {place(keys)} as a {kind}: the checkpoint has {found}")
