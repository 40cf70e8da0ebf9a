"""`save_tensors` and `save_checkpoint`. Names and types are checked before anything is written."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tffs.checkpoints.api.lazy_tensors import Tensors
from tffs.checkpoints.distributed.process_groups import ranks_of, shard_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import checksums, state_json
from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.frameworks.objects import is_stateful, state_of
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.readers.checkpoint import check_readable
from tffs.checkpoints.save.casting import cast_info, casting, checked_dtype
from tffs.checkpoints.save.collect import TORCH_METADATA
from tffs.checkpoints.save.gather import Gather
from tffs.checkpoints.save.prepare import prepare_save
from tffs.checkpoints.save.upload import Fetch, contents_of, write_file
from tffs.checkpoints.save.weight_files import Writing, write_shards, write_whole
from tffs.checkpoints.state.walk import children
from tffs.checkpoints.tensors.batch import in_groups
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.core import FileSystem, components_of, parse_size
from tffs.core.store import PathLike
from tffs.errors import UnsupportedError, path_error

# Tensors of an open checkpoint are fetched this much at a time.
_GROUP_BYTES = 64 << 20

_GROUP_SHARD_BYTES = 5 * 10**9  # As huggingface_hub cuts a model.

# Text is no weight, and every TensorFlow checkpoint has some.
_TEXT_DTYPES = ("string", "<U", ">U", "|S")
_EXCLUDE = "`tffs convert --exclude`"


def save_tensors(
    path: PathLike,
    tensors: Any,
    *,
    dtype: Any = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> None:
    """Save a module, or a dict of NumPy arrays or torch tensors, as safetensors, all or nothing.

    Without `group`, tied tensors are written once for each name. Strings and complex128 are a
    TypeError. Given the result of `open_tensors`, it skips text and iterators, and holds a few
    tensors at a time.

    Args:
        dtype: Convert floating-point tensors of 16 bits or more to this one of them. Values may be
            rounded, but one that overflows is a ValueError.
        metadata: Text to keep beside the tensors. For torch's, "format" defaults to "pt".
        max_shard_size: Write numbered shards of at most this size (such as "5GB") and an index.
            `path` is then their folder, or a name in it such as "model.safetensors". No shard is
            overwritten: a name that is taken gets a random infix. A killed save may leave shards.
        group: A torch.distributed group, all of whose ranks make this call. The model is the union
            of their tensors, which may be DTensors, with a tied one under its first name alone. It
            is always sharded, by default at 5GB. Each shard has one writer, which gathers a tensor
            at a time. Ranks that hold different values under one name are a ValueError.
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"saving {location.path!r} with {dtype=} and {max_shard_size=}"):
        limit = _shard_limit(max_shard_size, ranks)
        metadata, dtype = _checked_metadata(metadata), checked_dtype(dtype)
        tensors = state_of(tensors) if is_stateful(tensors) else tensors
        fetch: Fetch
        writing: Writing = contextlib.nullcontext
        if ranks.is_group:
            gather = Gather(core.tasks, ranks, _checked_shards(tensors))
            infos, fetch, is_torch = gather.infos, gather.fetch, gather.is_torch
            writing = gather.writing
        elif isinstance(tensors, Tensors):
            infos, fetch, is_torch = _lazy_source(tensors)
        else:
            infos, fetch, is_torch = _source(tensors)
        if is_torch:
            metadata = {**TORCH_METADATA, **metadata}
        infos = {name: cast_info(info, dtype) for name, info in infos.items()}
        groups = [list(infos)]
        if limit is not None and infos:
            groups = list(in_groups(infos, lambda name: infos[name].nbytes, limit))
        files = [
            contents_of({name: infos[name] for name in names}, metadata, casting(fetch, dtype))
            for names in groups
        ]
        own_bytes = sum(file.nbytes for file in files[ranks.rank :: ranks.size])
        with reporting(progress, location.path, own_bytes) as report:
            if limit is None:
                write = partial(write_file, core.uploads, location, files[0])
                write_whole(core, location, write, report)
            else:
                write_shards(core, ranks, location, files, writing, report)


def save_checkpoint(
    path: PathLike,
    state: Any,
    *,
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> None:
    """Save nested state as one safetensors file, all or nothing, with checksums and no pickle.

    It may hold tensors, plain values, paths, enums, dataclasses, lists, tuples, sets and dicts.
    It may be or hold objects with `state_dict()` and `load_state_dict()`, whose states are saved.
    Anything else is a TypeError that names its place. A defaultdict keeps only a built-in factory,
    and a JAX array no sharding. A tensor subclass with `__tensor_flatten__` is saved as a dict of
    its inner tensors, which `into=` puts back. torch's dtypes, devices and sizes load
    as text or tuples until torch is imported. If a tensor changes during the save, the state is
    copied and written again.

    Args:
        group: A torch.distributed group, all of whose ranks make this call. Each writes its part
            to a folder beside `path`, which becomes their index. The state may hold DTensors,
            but no Partial one, nor a strided shard that is no rectangle. Where ranks hold
            different values under one key, all are kept. A local path must be one that all ranks
            share.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"saving {location.path!r}"):
        save, file = prepare_save(core.tasks, ranks, state)
        with reporting(progress, location.path, file.nbytes) as report:
            if save is None:
                write_whole(core, location, partial(file.write, core, location), report)
            else:
                save.replace_file(core, file, location, report)


def _shard_limit(max_shard_size: int | str | None, ranks: Ranks) -> int | None:
    if max_shard_size is None:
        return _GROUP_SHARD_BYTES if ranks.is_group else None
    if (limit := parse_size(max_shard_size, "max_shard_size")) == 0:
        raise ValueError("max_shard_size must be more than 0")
    return limit


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must map str to str, not be a {type(metadata).__name__}")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must map str to str, not {key!r} to {value!r:.100}")
    ours = state_json.METADATA_KEY, checksums.HEADER_KEY, checksums.CHUNKS_KEY
    return {key: value for key, value in metadata.items() if key not in ours}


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
        found[name] = _live_tensor(name, value)
    infos = {name: tensor.info for name, tensor in found.items()}
    is_torch = any(tensor.is_torch for tensor in found.values())
    return infos, lambda names: map(found.__getitem__, names), is_torch


def _checked_shards(tensors: Any) -> Any:
    if isinstance(tensors, Tensors):
        raise TypeError("Save the result of open_tensors on one rank, without group=")
    local = {k: shard.local if (shard := shard_of(v)) else v for k, v in children(tensors).items()}
    _source(local if isinstance(tensors, Mapping) else tensors)
    return tensors


def _live_tensor(name: str, value: Any) -> LiveTensor:
    try:
        tensor = LiveTensor.of(value)
    except TypeError as error:
        raise TypeError(f"Cannot save tensors[{name!r}]: {error}") from None
    if tensor is None:
        raise TypeError(
            f"Cannot save tensors[{name!r}]: it is a {type(value).__name__}, not a NumPy array or "
            "torch tensor. save_checkpoint takes nested state"
        )
    return tensor


def _lazy_source(tensors: Tensors) -> tuple[dict[str, TensorInfo], Fetch, bool]:
    """Like `_source`, but each group of tensors is read only when it is about to be written."""
    checkpoint, infos = tensors._checkpoint, {}
    found = tensors._files.read_twice(checkpoint.default_entries)
    check_readable(checkpoint.path, found, _EXCLUDE)
    for name, entry in found.items():
        _check_name(name)
        if (info := entry.info).dtype in safetensors.CODES:
            infos[name] = info
        elif not info.dtype.startswith(_TEXT_DTYPES):
            cause = f"Cannot save {name!r:.200}: safetensors has no dtype for {info.dtype}"
            cause += f". Choose the others with {_EXCLUDE}"
            raise path_error(UnsupportedError, checkpoint.path, cause)
    # An empty model must not take the place of a good one, unless the source is empty too.
    if not infos and (checkpoint.names or checkpoint.build_tree):
        raise path_error(UnsupportedError, checkpoint.path, "It has no tensor that can be saved")

    def read(names: list[str]) -> list[LiveTensor]:
        tensors._check_open()
        arrays = tensors._load(Destination("numpy", None), map(found.__getitem__, names))
        return [replace(_live_tensor(n, arrays[found[n]]), is_kept=False) for n in names]

    def fetch(names: Sequence[str]) -> Iterator[LiveTensor]:
        for group in in_groups(names, lambda name: infos[name].nbytes, _GROUP_BYTES):
            yield from read(group)

    return infos, fetch, checkpoint.is_from_torch or tensors._destination.framework == "torch"
