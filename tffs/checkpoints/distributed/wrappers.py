"""Tensor subclasses that keep their data in other tensors, as torchao's do. Those are saved."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from tffs.checkpoints.distributed.process_groups import Shard
from tffs.checkpoints.formats.sharding import shard_box, shard_count
from tffs.checkpoints.formats.torch.torch_save import WRAPPER_KEY
from tffs.checkpoints.frameworks.torch_internals import flatten_wrapper
from tffs.checkpoints.state.walk import Node, children, walk

DESCRIPTION = "__wrapper__"
"""The key of a text that says what the inner tensors mean. It is compared, and never run."""


def wrapper_parts(value: Any, shard: Shard | None) -> dict[str, Any] | None:
    """The inner tensors by name, and the DESCRIPTION. None if the value is no such wrapper.

    `shard` is this rank's, if the value is a DTensor, whose local tensor may be a wrapper.
    """
    local = shard.local if shard else value
    if flatten_wrapper(local) is None:
        return None
    parts, text = _flatten(local)
    text += f", {local.dtype} of shape {list(shard.shape if shard else local.shape)}"
    if shard:
        if shard.splits and any(part.shape != local.shape for part in parts.values()):
            text += f", cut as {shard.splits}"
        parts = dict(_as_shard(name, part, shard) for name, part in parts.items())
    return {**parts, DESCRIPTION: text}


def misfit(wrapper: Any, description: str, stored: Mapping[Any, Any]) -> str | None:
    """What was saved, if it is another kind of wrapper. A pickle has its class and attributes."""
    if DESCRIPTION in stored:
        return None if stored[DESCRIPTION] == description else f"a {stored[DESCRIPTION]}"
    if WRAPPER_KEY not in stored:
        return None
    if (kind := str(stored[WRAPPER_KEY]).rpartition(".")[2]) != type(wrapper).__name__:
        return f"a {kind}"
    for name, value in stored.items():
        is_setting = isinstance(value, int | float) and not str(name).startswith("_")
        if is_setting and vars(wrapper).get(name, value) != value:
            return f"one with {name}={value}"
    return None


def _flatten(wrapper: Any) -> tuple[dict[str, Any], str]:
    inner, context = flatten_wrapper(wrapper) or ({}, None)
    parts, texts = {}, []
    for name, tensor in inner.items():
        if flatten_wrapper(tensor) is None:
            parts[name] = tensor
            texts.append(name)
        else:
            nested, text = _flatten(tensor)
            parts |= {f"{name}.{key}": part for key, part in nested.items()}
            texts.append(f"{name}={text}")
    return parts, f"{type(wrapper).__name__}({', '.join([*texts, walk(context, _describe)])})"


def _describe(node: Node) -> str:
    """Only what is the same in every process. A device or an object's address is not."""
    value = node.value
    if parts := children(value):
        texts = (f"{key}: {node.visit_child(key, part)}" for key, part in parts.items())
        return "{" + ", ".join(sorted(texts)) + "}"
    if value is None or isinstance(value, int | float | str | Enum):
        return str(value)
    return str(value) if type(value).__name__ == "dtype" else type(value).__name__


def _as_shard(name: str, part: Any, shard: Shard) -> tuple[str, Any]:
    """A part of another shape, such as the scales of blocks, belongs to its shard as it is."""
    splits, number, count = shard.splits, shard.number, shard_count(shard.splits)
    if count == 1 or part.shape == shard.local.shape:
        shape = tuple(part.shape) if count == 1 else shard.shape
        return name, Shard(part, shape, splits, number, shard.mesh)
    first, last = (list(map(len, shard_box(shard.shape, splits, n))) for n in (0, count - 1))
    if first != last:
        return f"{name}.{number}", part
    # Stacked, so that the index does not grow with the number of ranks.
    return name, Shard(part[None], (count, *part.shape), ((0, count),), number, shard.mesh)
