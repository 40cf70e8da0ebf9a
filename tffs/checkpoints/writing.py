"""The public writers. Everything is checked before the first byte is written."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy

from tffs.checkpoints.entries import TensorInfo
from tffs.checkpoints.frameworks import in_groups, is_jax_array
from tffs.checkpoints.lazy import Tensors
from tffs.checkpoints.outgoing import Outgoing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.storing import Contents, Fetch, write_shards, write_whole
from tffs.core import FileSystem, components_of, parse_size
from tffs.core.runtime import log
from tffs.core.store import PathLike
from tffs.formats import safetensors, state_tree
from tffs.formats.arrays import dtype_named
from tffs.formats.flattening import unused_name

# Tensors of an open checkpoint are fetched this much at a time.
_GROUP_BYTES = 64 << 20

# Hugging Face's loaders ask which framework wrote a file.
_TORCH_METADATA = {"format": "pt"}


def save_tensors(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> None:
    """Save named NumPy arrays or torch tensors as safetensors, all or nothing.

    Given the result of `open_tensors`, it holds only a few tensors at a time, and leaves out with
    a logged warning what safetensors cannot hold.

    Args:
        metadata: Text to keep beside the tensors. For torch's, "format" defaults to "pt".
        max_shard_size: Write numbered shards of at most this size (such as "5GB") and an index.
            `path` is then their folder, or a name in it such as "model.safetensors".
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    core = components_of(fs)
    location = core.locate(path)
    limit = None if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
    if limit == 0:
        raise ValueError("max_shard_size must be more than 0")
    metadata = _checked_metadata(metadata)
    infos, fetch, is_torch = (
        _lazy_source(tensors) if isinstance(tensors, Tensors) else _source(tensors)
    )
    if is_torch:
        metadata = {**_TORCH_METADATA, **metadata}
    groups = [list(infos)]
    if limit is not None and infos:
        groups = list(in_groups(infos, lambda name: infos[name].nbytes, limit))
    files = [_contents({name: infos[name] for name in names}, metadata, fetch) for names in groups]
    with reporting(progress, location.path, sum(file.nbytes for file in files)) as report:
        if limit is None:
            write_whole(core, location, files[0], report)
        else:
            write_shards(core, location, files, report)


def save_checkpoint(
    path: PathLike, state: Any, *, progress: ProgressOption = False, fs: FileSystem | None = None
) -> None:
    """Save nested state as one safetensors file, all or nothing, with no pickle.

    The state may hold tensors, plain values, paths, enums, dataclasses and Python's own containers.
    Anything else is a TypeError that names its place.
    """
    core = components_of(fs)
    location = core.locate(path)
    contents = pack_state(state, snapshot=False)
    with reporting(progress, location.path, contents.nbytes) as report:
        write_whole(core, location, contents, report)


def pack_state(state: Any, *, snapshot: bool) -> Contents:
    """With `snapshot`, the result no longer depends on the state."""
    stored: dict[str, Outgoing] = {}
    names: dict[Hashable, str] = {}
    aliases: dict[str, str] = {}
    taken: dict[str, None] = {safetensors.METADATA: None}
    repeats: dict[str, int] = {}

    def add_tensor(value: Any, name: str) -> dict[str, Any] | None:
        is_bytes = type(value) is bytes
        tensor = Outgoing.of(numpy.frombuffer(value, numpy.uint8) if is_bytes else value)
        if tensor is None:
            return None
        name = unused_name(name.encode(errors="replace").decode(), taken, repeats)
        taken[name] = None
        first = names.setdefault((is_bytes, tensor.identity), name)
        if first == name:
            stored[name] = tensor
        else:
            aliases[name] = first
        if is_jax_array(value):
            return {"tensor": first, "as": "jax"}
        if not tensor.is_torch:
            return {"tensor": first, "as": "bytes" if is_bytes else "numpy"}
        if isinstance(value, sys.modules["torch"].nn.Parameter):
            return {"tensor": first, "as": "parameter", "requires_grad": value.requires_grad}
        return {"tensor": first, "as": "torch"}

    metadata = {state_tree.METADATA_KEY: state_tree.encode(state, add_tensor, aliases)}
    if any(tensor.is_torch for tensor in stored.values()):
        metadata |= _TORCH_METADATA
    if snapshot:
        stored = {name: tensor.snapshot() for name, tensor in stored.items()}
    infos = {name: tensor.info for name, tensor in stored.items()}
    return _contents(infos, metadata, lambda wanted: map(stored.__getitem__, wanted))


def _contents(infos: dict[str, TensorInfo], metadata: Mapping[str, str], fetch: Fetch) -> Contents:
    # Wide elements first, so that every tensor is aligned for readers that map the file.
    infos = dict(sorted(infos.items(), key=lambda item: -dtype_named(item[1].dtype).itemsize))
    described = ((name, info.dtype, info.shape) for name, info in infos.items())
    return Contents(safetensors.build_header(described, metadata), infos, fetch)


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map str to str, not be a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map str to str, not {key!r} to {value!r:.100}")
    return {key: value for key, value in metadata.items() if key != state_tree.METADATA_KEY}


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be a str, not {name!r}")
    if name == safetensors.METADATA:
        raise ValueError(f"safetensors keeps the name {name!r} for itself")


def _source(tensors: Mapping[str, Any]) -> tuple[dict[str, TensorInfo], Fetch, bool]:
    """What the tensors are, how to get them, and whether any is torch's."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
    found = {}
    for name, value in tensors.items():
        _check_name(name)
        found[name] = _outgoing(name, value)
    infos = {name: tensor.info for name, tensor in found.items()}
    is_torch = any(tensor.is_torch for tensor in found.values())
    return infos, lambda names: map(found.__getitem__, names), is_torch


def _outgoing(name: str, value: Any) -> Outgoing:
    try:
        tensor = Outgoing.of(value)
    except TypeError as error:
        raise TypeError(f"Cannot save tensors[{name!r}]: {error}") from None
    if tensor is None:
        raise TypeError(
            f"Cannot save tensors[{name!r}]: it is a {type(value).__name__}, not a NumPy array or "
            "torch tensor. save_checkpoint takes nested state"
        )
    return tensor


def _lazy_source(tensors: Tensors) -> tuple[dict[str, TensorInfo], Fetch, bool]:
    infos = {}
    for name in tensors:
        _check_name(name)
        info = tensors.info(name)
        if info.problem or info.dtype not in safetensors.CODES:
            reason = info.problem or f"safetensors has no dtype for {info.dtype}"
            log.warning("Left out %s: %s", f"{name!r:.200}", reason)
        else:
            infos[name] = info
    if not infos:
        tensors._refuse_to_save_nothing()

    def fetch(names: Sequence[str]) -> Iterator[Outgoing]:
        for group in in_groups(names, lambda name: infos[name].nbytes, _GROUP_BYTES):
            for tensor in map(_outgoing, group, tensors._read_arrays(group)):
                yield replace(tensor, is_kept=False)

    return infos, fetch, tensors._is_torch
