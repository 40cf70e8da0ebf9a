"""Nested state as JSON beside its tensors. docs/stored-formats.md defines the format."""

import base64
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from tffs.formats.arrays import dtype_named
from tffs.formats.errors import Damaged, Refused
from tffs.formats.flattening import MAX_DEPTH
from tffs.formats.safetensors import CODES
from tffs.formats.strict_json import parse_object

METADATA_KEY = "tffs.state"
VERSION = 1

_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_MAPPING_TYPES = {tag: kind for kind, tag in _MAPPINGS.items()}
_LARGEST_INLINE_BYTES = 4096

AddTensor = Callable[[Any, str], dict[str, Any] | None]
"""Stores a value under a name like the given one, and returns its node. None if it is no tensor."""


def encode(state: Any, add_tensor: AddTensor, aliases: Mapping[str, str]) -> str:
    """Raises TypeError or ValueError for a state that cannot be stored, and names the place."""

    def visit(value: Any, keys: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 1 << 63 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is bytes and len(value) <= _LARGEST_INLINE_BYTES:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, numpy.generic) and value.dtype.name in CODES:
            return {"scalar": value.tobytes().hex(), "dtype": value.dtype.name}
        if kind in (list, tuple) or kind in _MAPPINGS:
            return visit_container(value, keys)
        try:
            node = add_tensor(value, ".".join(map(str, keys)))
        except TypeError as error:
            raise TypeError(f"Cannot save {_place(keys)}: {error}") from None
        if node is None:
            raise TypeError(
                f"Cannot save {_place(keys)}: it is a {kind.__module__}.{kind.__qualname__}. "
                "A state holds tensors, numbers, str, bytes, None, lists, tuples and dicts"
            )
        return node

    def visit_container(value: Any, keys: tuple[Any, ...]) -> Any:
        if len(keys) >= MAX_DEPTH:
            raise ValueError(
                f"Cannot save {_place(keys[:5])}...: it holds itself, or is over {MAX_DEPTH} deep"
            )
        if isinstance(value, list | tuple):
            items = [visit(item, (*keys, index)) for index, item in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        flat = []
        for key, item in value.items():
            if not _is_plain_key(key):
                raise TypeError(f"Cannot save {_place(keys)}: a key is a {type(key).__name__}")
            flat += [visit(key, (*keys, key)), visit(item, (*keys, key))]
        node = {_MAPPINGS[type(value)]: flat}
        if type(value) is OrderedDict and hasattr(value, "_metadata"):
            node["metadata"] = visit(value._metadata, (*keys, "_metadata"))
        return node

    document = {"version": VERSION, "state": visit(state, ()), "aliases": aliases}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def parse(text: str) -> tuple[Any, dict[str, str]]:
    """The tree, and the stored tensor that each further name of a tied tensor stands for."""
    document = parse_object(text, "The saved state")
    version, aliases = document.get("version"), document.get("aliases")
    if type(version) is int and version > VERSION:
        raise Refused(f"The state is in format version {version}, which needs a newer tffs")
    if version != VERSION or "state" not in document or not isinstance(aliases, dict):
        raise Damaged("The saved state has no version, tree or aliases")
    if not all(isinstance(name, str) for name in aliases.values()):
        raise Damaged("An alias in the saved state is not a name")
    return document["state"], aliases


def decode(tree: Any, get_tensor: Callable[[dict[str, Any]], Any]) -> Any:
    """Rebuild the state. `get_tensor` gives the value of each tensor node."""

    def visit(node: Any, depth: int) -> Any:
        if not isinstance(node, list | dict):
            return node
        if depth > MAX_DEPTH:
            raise Damaged(f"The saved state is nested over {MAX_DEPTH} levels deep")

        def children(items: Any) -> Iterator[Any]:
            return (visit(item, depth + 1) for item in items)

        match node:
            case list():
                return list(children(node))
            case {"tensor": str()}:
                return get_tensor(node)
            case {"tuple": list(items)}:
                return tuple(children(items))
            case {"int": str(text)}:
                return int(text, 16)
            case {"float": str(text)}:
                return float(text)
            case {"bytes": str(text)}:
                return base64.b64decode(text, validate=True)
            case {"scalar": str(text), "dtype": str(name)} if name in CODES:
                return numpy.frombuffer(bytes.fromhex(text), dtype_named(name)).reshape(())[()]
        for tag, kind in _MAPPING_TYPES.items():
            if isinstance(flat := node.get(tag), list):
                mapping = kind(dict(zip(children(flat[::2]), children(flat[1::2]), strict=True)))
                if kind is OrderedDict and "metadata" in node:
                    mapping._metadata = visit(node["metadata"], depth + 1)
                return mapping
        raise Damaged(f"The saved state has a node of an unknown kind: {list(node)!s:.100}")

    try:
        return visit(tree, 0)
    except Damaged:
        raise
    except (ValueError, TypeError) as error:
        raise Damaged(f"The saved state is damaged: {error!s:.200}") from None


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    if type(key) is bytes:
        return len(key) <= _LARGEST_INLINE_BYTES
    return key is None or type(key) in (str, int, bool, float) or isinstance(key, numpy.generic)


def _place(keys: tuple[Any, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)
