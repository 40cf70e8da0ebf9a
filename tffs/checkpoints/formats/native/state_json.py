"""Nested state as JSON beside its tensors. docs/stored-formats.md defines the format."""

import base64
import json
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import Differing, StoredNamedTuple, TensorRef
from tffs.checkpoints.state.walk import (
    ABSENT,
    MAX_DEPTH,
    Keys,
    Node,
    children,
    fields_of,
    place,
    plain_key,
)
from tffs.errors import SecretUrl
from tffs.formats.arrays import dtype_named
from tffs.formats.errors import Damaged, Refused

METADATA_KEY = "tffs.state"
VERSION = 2

_CONTAINERS = {list, tuple, set, frozenset, dict, OrderedDict, Counter, defaultdict, PerRank}
_MAPPING_TAGS = {OrderedDict: "ordered_dict", Counter: "counter", Namespace: "namespace"}
_MAPPING_TYPES = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, bool, str, list, dict, set)}
_PATHS = {PosixPath: "path", PurePosixPath: "posix_path", PureWindowsPath: "windows_path"}
_LARGEST_INLINE_BYTES = 4096


def encode(node: Node) -> Any:
    """A visitor that gives a value's JSON, or ABSENT if the format has no node for its type.

    Children are visited with the node's own context.
    """
    value, kind = node.value, type(node.value)
    if value is None or kind in (bool, str, SecretUrl):
        return value
    if kind is TensorRef:
        return encode_reference(value)
    if kind is int:
        return value if abs(value) < 1 << 63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes and len(value) <= _LARGEST_INLINE_BYTES:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, numpy.generic) and value.dtype.name in CODES:
        return {"scalar": value.tobytes().hex(), "dtype": value.dtype.name}
    if isinstance(value, Enum):
        return node.visit_as(value.value, node.context)
    if isinstance(value, str) and kind.__module__ == "torch.torch_version":  # torch.__version__
        return str(value)
    if kind in _PATHS:
        return {_PATHS[kind]: str(value)}
    if kind in _CONTAINERS or fields_of(value) is not None:
        return _encode_container(node)
    if kind is Differing:
        values = [node.visit_as(each, node.context) for each in value.values]
        return {"differing": values, "positions": value.positions}
    return _encode_torch_value(value) or ABSENT


def encode_reference(value: TensorRef) -> dict[str, Any]:
    if value.requires_grad is None:
        return {"tensor": value.key, "as": value.kind}
    return {"tensor": value.key, "as": "parameter", "requires_grad": value.requires_grad}


def _encode_container(node: Node) -> Any:
    value, kind = node.value, type(node.value)

    def visit(key: Any, child: Any) -> Any:
        return node.visit_child(key, child, node.context)

    if kind is PerRank:
        return {"per_rank": [visit(rank, own) for rank, own in enumerate(value.values)]}
    if kind in (set, frozenset):  # Sorted, so that every process writes the same.
        members = (visit(member, member) for member in _plain_keys(value, node.keys))
        return {kind.__name__: sorted(members, key=json.dumps)}
    parts = children(value)
    if isinstance(value, list | tuple):
        items = [visit(key, part) for key, part in parts.items()]
        if kind is list:
            return items
        return {"tuple": items} if kind is tuple else {"tuple": items, "fields": list(parts)}
    flat = []
    for key, part in zip(_plain_keys(parts, node.keys), parts.values(), strict=True):
        flat += [key if type(key) is str else visit(key, key), visit(key, part)]
    result: dict[str, Any] = {_MAPPING_TAGS.get(kind, "dict"): flat}
    if kind is OrderedDict and hasattr(value, "_metadata"):
        result["metadata"] = visit("_metadata", value._metadata)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        result["default"] = value.default_factory.__name__
    return result


def split_dict(node: dict[str, Any]) -> list[Any]:
    """The JSON of a dict with one item, for each item in the JSON of a dict."""
    return [{"dict": node["dict"][at : at + 2]} for at in range(0, len(node["dict"]), 2)]


def to_text(tree: Any, aliases: Mapping[str, str]) -> str:
    document = {"version": VERSION, "state": tree, "aliases": aliases}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def parse(text: str) -> tuple[Any, dict[str, str]]:
    """The JSON of the tree, and for each further name of a tied tensor, its stored name."""
    document = parse_object(text, "The saved state")
    version, aliases = document.get("version"), document.get("aliases")
    if type(version) is int and version > VERSION:
        raise Refused(f"The state is in format version {version}, which needs a newer tffs")
    if version not in (1, VERSION) or "state" not in document or not isinstance(aliases, dict):
        raise Damaged("The saved state has no version, tree or aliases")
    if not all(isinstance(name, str) for name in aliases.values()):
        raise Damaged("An alias in the saved state is not a name")
    return document["state"], aliases


def decode(document: Any) -> tuple[Any, list[str]]:
    """The stored tree that `encode` made this JSON from, and the tensors that it refers to."""
    referenced = []

    def each(items: list[Any], depth: int) -> list[Any]:
        return [visit(item, depth + 1) for item in items]

    def pairs(flat: list[Any], depth: int) -> dict[Any, Any]:
        return dict(zip(each(flat[::2], depth), each(flat[1::2], depth), strict=True))

    def visit(node: Any, depth: int) -> Any:
        if not isinstance(node, list | dict):
            return node
        if depth > MAX_DEPTH:
            raise Damaged(f"The saved state is nested over {MAX_DEPTH} levels deep")

        match node:
            case list():
                return each(node, depth)
            case {"tensor": str(name), "as": "numpy" | "torch" | "jax" | "bytes" as saved_as}:
                referenced.append(name)
                return TensorRef(name, saved_as)
            case {"tensor": str(name), "as": "parameter"}:
                referenced.append(name)
                return TensorRef(name, "torch", node.get("requires_grad") is True)
            case {"tuple": list(items), "fields": list(fields)} if _are_fields(fields, len(items)):
                return StoredNamedTuple(each(items, depth), fields)
            case {"tuple": list(items)}:
                return tuple(each(items, depth))
            case {"per_rank": list(items)}:
                return PerRank._restored(each(items, depth))
            case {"differing": [_, *_] as items, "positions": list(positions)} if all(
                at is None or (type(at) is int and 0 <= at < len(items)) for at in positions
            ):
                return Differing(each(items, depth), positions)
            case {"set": list(items)}:
                return set(each(items, depth))
            case {"frozenset": list(items)}:
                return frozenset(each(items, depth))
            case {"dict": list(flat), "default": str(name)} if name in _FACTORIES:
                return defaultdict(_FACTORIES[name], pairs(flat, depth))
            case {"namespace": list(flat)}:
                return Namespace(**pairs(flat, depth))
            case {"path": str(text)}:
                return Path(text)
            case {"posix_path": str(text)}:
                return PurePosixPath(text)
            case {"windows_path": str(text)}:
                return PureWindowsPath(text)
            case {"torch": str(name), "value": value}:
                return decode_torch_value(name, value)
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
                mapping = kind(pairs(node[tag], depth))
                if kind is OrderedDict and "metadata" in node:
                    mapping._metadata = visit(node["metadata"], depth + 1)
                return mapping
        raise Damaged(f"The saved state has a node of an unknown kind: {list(node)!s:.100}")

    try:
        return visit(document, 0), referenced
    except Damaged:
        raise
    except (ValueError, TypeError) as error:
        raise Damaged(f"The saved state is damaged: {error!s:.200}") from None


def _are_fields(names: list[Any], count: int) -> bool:
    return len(names) == len({name for name in names if type(name) is str}) == count


def _encode_torch_value(value: Any) -> dict[str, Any] | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.dtype | torch.device | torch.Size):
        return None
    plain = list(value) if isinstance(value, torch.Size) else str(value).removeprefix("torch.")
    return {"torch": type(value).__name__, "value": plain}


def decode_torch_value(name: str, plain: Any) -> Any:
    """The value stays plain if torch has not been imported, or has no such dtype or device."""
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


def _plain_keys(found: Iterable[Any], keys: Keys) -> list[Any]:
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
    return _encode_torch_value(key) is not None
