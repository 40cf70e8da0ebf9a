"""Nested state as JSON beside its tensors. docs/stored-formats.md defines the format."""

import base64
import json
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.checkpoints.formats.torch.tensor_names import MAX_DEPTH
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.user_classes import fields_of, other_attributes, place, plain_key
from tffs.formats.arrays import dtype_named
from tffs.formats.errors import Damaged, Refused

METADATA_KEY = "tffs.state"
VERSION = 2

_MAPPINGS: dict[type, str] = {
    dict: "dict",
    OrderedDict: "ordered_dict",
    Counter: "counter",
    defaultdict: "dict",
}
_MAPPING_TYPES = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set)}
_PATHS = {PosixPath: "path", PurePosixPath: "posix_path", PureWindowsPath: "windows_path"}
_LARGEST_INLINE_BYTES = 4096

MAPPING_TAGS = (*_MAPPING_TYPES, "namespace")

AddTensor = Callable[[Any, str, bool], dict[str, Any] | None]
"""Stores a value under a name like the given one, and returns its node. None if it is no tensor.

The last argument says whether it is in a PerRank.
"""


def encode(
    state: Any,
    add_tensor: AddTensor,
    rank: int,
    own_nodes: list[dict[str, Any]],
    left_out: list[str],
) -> Any:
    """The tree. The node of each PerRank, which has only this rank's value, joins `own_nodes`.

    The places of attributes that are not fields of their dataclass join `left_out`.
    Raises TypeError or ValueError for a state that cannot be stored, and names the place.
    """
    is_own = False

    def visit(value: Any, keys: tuple[Any, ...]) -> Any:
        nonlocal is_own
        kind = type(value)
        if kind is PerRank:
            if is_own:
                raise TypeError(f"Cannot save {place(keys)}: it is a PerRank inside another")
            is_own = True
            own_nodes.append({"per_rank": [visit(value.value, (*keys, rank))]})
            is_own = False
            return own_nodes[-1]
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
        if isinstance(value, Enum):
            return visit(value.value, keys)
        if kind in _PATHS:
            return {_PATHS[kind]: str(value)}
        if node := _torch_node(value):
            return node
        if kind in (list, tuple, set, frozenset, *_MAPPINGS) or fields_of(value) is not None:
            return visit_container(value, keys)
        try:
            node = add_tensor(value, ".".join(map(str, keys)), is_own)
        except TypeError as error:
            raise TypeError(f"Cannot save {place(keys)}: {error}") from None
        if node is None:
            raise TypeError(
                f"Cannot save {place(keys)}: it is a {kind.__module__}.{kind.__qualname__}. "
                "A state holds tensors, numbers, str, bytes, None, paths, enums, dataclasses and "
                "Python's own containers"
            )
        return node

    def visit_container(value: Any, keys: tuple[Any, ...]) -> Any:
        if len(keys) >= MAX_DEPTH:
            raise ValueError(
                f"Cannot save {place(keys[:5])}...: it holds itself, or is over {MAX_DEPTH} deep"
            )
        kind, fields = type(value), fields_of(value)
        if fields is not None:
            left_out.extend(place((*keys, name)) for name in other_attributes(value, fields))
        if fields is not None and isinstance(value, tuple):
            items = [visit(item, (*keys, name)) for name, item in fields.items()]
            return {"tuple": items, "fields": list(fields)}
        if fields is not None:
            return {"namespace" if kind is Namespace else "dict": visit_items(fields, keys)}
        if kind in (list, tuple):
            items = [visit(item, (*keys, index)) for index, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind in (set, frozenset):  # Sorted, so that every process writes the same.
            members = (visit(member, keys) for member in _plain_keys(value, keys))
            return {kind.__name__: sorted(members, key=json.dumps)}
        node: dict[str, Any] = {_MAPPINGS[kind]: visit_items(value, keys)}
        if kind is OrderedDict and hasattr(value, "_metadata"):
            node["metadata"] = visit(value._metadata, (*keys, "_metadata"))
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            node["default"] = value.default_factory.__name__
        return node

    def visit_items(mapping: Mapping[Any, Any], keys: tuple[Any, ...]) -> list[Any]:
        flat = []
        for key, item in zip(_plain_keys(mapping, keys), mapping.values(), strict=True):
            flat += [visit(key, (*keys, key)), visit(item, (*keys, key))]
        return flat

    return visit(state, ())


def to_text(tree: Any, aliases: Mapping[str, str]) -> str:
    document = {"version": VERSION, "state": tree, "aliases": aliases}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def parse(text: str) -> tuple[Any, dict[str, str]]:
    """The tree, and the stored tensor that each further name of a tied tensor stands for."""
    document = parse_object(text, "The saved state")
    version, aliases = document.get("version"), document.get("aliases")
    if type(version) is int and version > VERSION:
        raise Refused(f"The state is in format version {version}, which needs a newer tffs")
    if version not in (1, VERSION) or "state" not in document or not isinstance(aliases, dict):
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

        def pairs(flat: list[Any]) -> dict[Any, Any]:
            return dict(zip(children(flat[::2]), children(flat[1::2]), strict=True))

        match node:
            case list():
                return list(children(node))
            case {"tensor": str()}:
                return get_tensor(node)
            case {"tuple": list(items)}:
                return tuple(children(items))
            case {"per_rank": list(items)}:
                return PerRank._restored(list(children(items)))
            case {"set": list(items)}:
                return set(children(items))
            case {"frozenset": list(items)}:
                return frozenset(children(items))
            case {"dict": list(flat), "default": str(name)} if name in _FACTORIES:
                return defaultdict(_FACTORIES[name], pairs(flat))
            case {"namespace": list(flat)}:
                return Namespace(**pairs(flat))
            case {"path": str(text)}:
                return Path(text)
            case {"posix_path": str(text)}:
                return PurePosixPath(text)
            case {"windows_path": str(text)}:
                return PureWindowsPath(text)
            case {"torch": str(name), "value": value}:
                return _torch_value(name, value)
            case {"int": str(text)}:
                return int(text, 16)
            case {"float": str(text)}:
                return float(text)
            case {"bytes": str(text)}:
                return base64.b64decode(text, validate=True)
            case {"scalar": str(text), "dtype": str(name)} if name in CODES:
                return numpy.frombuffer(bytes.fromhex(text), dtype_named(name)).reshape(())[()]
        for tag, kind in _MAPPING_TYPES.items():
            if isinstance(node.get(tag), list):
                mapping = kind(pairs(node[tag]))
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


def _torch_node(value: Any) -> dict[str, Any] | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.dtype | torch.device | torch.Size):
        return None
    plain = list(value) if isinstance(value, torch.Size) else str(value).removeprefix("torch.")
    return {"torch": type(value).__name__, "value": plain}


def _torch_value(name: str, plain: Any) -> Any:
    """Stays plain where torch has not been imported, or has no such dtype or device."""
    torch = sys.modules.get("torch")
    match name, plain:
        case "Size", list():
            return tuple(plain) if torch is None else torch.Size(plain)
        case "dtype", str():  # `getattr` would import the submodule of that name.
            dtype = torch and vars(torch).get(plain)
            return dtype if torch and isinstance(dtype, torch.dtype) else plain
        case "device", str():
            try:
                return plain if torch is None else torch.device(plain)
            except RuntimeError:
                return plain
    raise Damaged(f"The saved state has a torch value of an unknown kind: {name!r:.100}")


def _plain_keys(found: Iterable[Any], keys: tuple[Any, ...]) -> list[Any]:
    plain = list(map(plain_key, found))
    for key in plain:
        if not _is_plain_key(key):
            raise TypeError(f"Cannot save {place(keys)}: a key or member is a {type(key).__name__}")
    if len(set(plain)) < len(plain):
        raise ValueError(f"Cannot save {place(keys)}: an enum's value is the same as another key")
    return plain


def _is_plain_key(key: Any) -> bool:
    kind = type(key)
    if kind in (tuple, frozenset):
        return all(map(_is_plain_key, key))
    if kind is bytes:
        return len(key) <= _LARGEST_INLINE_BYTES
    if key is None or kind in (str, int, bool, float, *_PATHS) or isinstance(key, numpy.generic):
        return True
    return _torch_node(key) is not None
