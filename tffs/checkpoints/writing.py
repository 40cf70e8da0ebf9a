"""The public writers. Everything is checked before the first byte is written."""

import contextlib
import logging
import re
import secrets
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.archive import base_name, sibling
from tffs.checkpoints.entries import TensorInfo
from tffs.checkpoints.frameworks import in_groups
from tffs.checkpoints.outgoing import Outgoing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.reading import Tensors
from tffs.core import directories, reads
from tffs.core.default import engine_of
from tffs.core.engine import Engine
from tffs.core.filesystem import FileSystem
from tffs.core.settings import parse_size
from tffs.core.snapshot import Progress
from tffs.core.stores import Location, PathLike
from tffs.core.uploads import start_upload
from tffs.formats import safetensors, shard_index, state_tree
from tffs.formats.arrays import dtype_named
from tffs.formats.errors import Damaged
from tffs.formats.flattening import unused_name
from tffs.plugin import Condition, Stat

# Tensors of an open checkpoint are fetched this much at a time.
_GROUP_BYTES = 64 << 20

# Progress is reported this often within one tensor.
_STEP_BYTES = 64 << 20

_SUFFIX = ".safetensors"

Fetch = Callable[[Sequence[str]], Iterable[Outgoing]]


@dataclass(frozen=True, slots=True)
class Contents:
    """One safetensors file, ready to be written."""

    header: bytes
    infos: dict[str, TensorInfo]
    fetch: Fetch

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.infos.values())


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
        metadata: Text to keep beside the tensors.
        max_shard_size: Write numbered shards of at most this size (such as "5GB") and an index.
            `path` is then their folder, or a name in it such as "model.safetensors".
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    engine = engine_of(fs)
    location = engine.locate(path)
    limit = None if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
    if limit == 0:
        raise ValueError("max_shard_size must be more than 0")
    metadata = _checked_metadata(metadata)
    infos, fetch = _lazy_source(tensors) if isinstance(tensors, Tensors) else _source(tensors)
    groups = [list(infos)]
    if limit is not None and infos:
        groups = list(in_groups(infos, lambda name: infos[name].nbytes, limit))
    files = [_contents({name: infos[name] for name in names}, metadata, fetch) for names in groups]
    with reporting(progress, location.path, sum(file.nbytes for file in files)) as report:
        if limit is None:
            write_file(engine, location, files[0], report)
        else:
            _write_shards(engine, location, files, report)


def save_checkpoint(
    path: PathLike, state: Any, *, progress: ProgressOption = False, fs: FileSystem | None = None
) -> None:
    """Save nested state as one safetensors file, all or nothing, with no pickle.

    The state may hold tensors, NumPy scalars, None, bool, int, float, str, bytes, list, tuple,
    dict, OrderedDict and Counter. Anything else is a TypeError that names its place.
    """
    engine = engine_of(fs)
    location = engine.locate(path)
    contents = pack_state(state, snapshot=False)
    with reporting(progress, location.path, contents.nbytes) as report:
        write_file(engine, location, contents, report)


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
        if not tensor.is_torch:
            return {"tensor": first, "as": "bytes" if is_bytes else "numpy"}
        if isinstance(value, sys.modules["torch"].nn.Parameter):
            return {"tensor": first, "as": "parameter", "requires_grad": value.requires_grad}
        return {"tensor": first, "as": "torch"}

    metadata = {state_tree.METADATA_KEY: state_tree.encode(state, add_tensor, aliases)}
    if snapshot:
        stored = {name: tensor.snapshot() for name, tensor in stored.items()}
    infos = {name: tensor.info for name, tensor in stored.items()}
    return _contents(infos, metadata, lambda wanted: map(stored.__getitem__, wanted))


def write_file(
    engine: Engine, location: Location, contents: Contents, progress: Progress | None = None
) -> Stat:
    session = start_upload(engine, location, Condition(), len(contents.header) + contents.nbytes)
    try:
        session.write(memoryview(contents.header), borrow=True)
        for tensor in contents.fetch(list(contents.infos)):
            for chunk in tensor.chunks():
                for start in range(0, len(chunk), _STEP_BYTES):
                    session.write(step := chunk[start : start + _STEP_BYTES], borrow=True)
                    if progress is not None:
                        progress(len(step))
        return session.commit()
    except BaseException as error:
        session.abort(hurry=not isinstance(error, Exception))
        raise


def write_small_file(engine: Engine, location: Location, data: bytes) -> None:
    start_upload(engine, location, Condition(), len(data)).commit(memoryview(data))


def remove_quietly(engine: Engine, locations: Sequence[Location]) -> None:
    """Delete leftovers. A failure is worth a warning, but must not hide a save's result."""

    def remove(location: Location) -> None:
        try:
            directories.remove_file(engine, location)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            pass
        except OSError as error:
            logging.getLogger("tffs").warning(
                "Could not delete a file that is not needed: %s", error
            )

    engine.pool.run_all(remove, locations)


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


def _source(tensors: Mapping[str, Any]) -> tuple[dict[str, TensorInfo], Fetch]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, not be a {type(tensors).__name__}")
    found = {}
    for name, value in tensors.items():
        _check_name(name)
        found[name] = _outgoing(name, value)
    infos = {name: tensor.info for name, tensor in found.items()}
    return infos, lambda names: map(found.__getitem__, names)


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


def _lazy_source(tensors: Tensors) -> tuple[dict[str, TensorInfo], Fetch]:
    infos = {}
    for name in tensors:
        _check_name(name)
        info = tensors.info(name)
        if info.problem or info.dtype not in safetensors.CODES:
            reason = info.problem or f"safetensors has no dtype for {info.dtype}"
            logging.getLogger("tffs").warning("Left out %r: %s", name, reason)
        else:
            infos[name] = info

    def fetch(names: Sequence[str]) -> Iterator[Outgoing]:
        for group in in_groups(names, lambda name: infos[name].nbytes, _GROUP_BYTES):
            yield from map(_outgoing, group, tensors._read_arrays(group))

    return infos, fetch


def _write_shards(
    engine: Engine, location: Location, files: list[Contents], progress: Progress | None
) -> None:
    """The old model stays whole until the new index replaces its own."""
    name = base_name(location).removesuffix(shard_index.SUFFIX)
    if not name.endswith(_SUFFIX):
        if name != base_name(location):
            raise ValueError(f"An index's name must end in {_SUFFIX}{shard_index.SUFFIX}")
        location, name = location.child(f"model{_SUFFIX}"), f"model{_SUFFIX}"
    stem, index = name.removesuffix(_SUFFIX), sibling(location, name + shard_index.SUFFIX)
    if not shard_index.stays_inside(f"{stem}-00000000-00001-of-00001{_SUFFIX}"):
        raise ValueError(f"An index cannot name shards of {name!r}")
    old = _shards_in_use(engine, index)
    names = [f"{stem}-{n + 1:05d}-of-{len(files):05d}{_SUFFIX}" for n in range(len(files))]
    if old.intersection(names):
        token = secrets.token_hex(4)
        names = [f"{stem}-{token}{shard.removeprefix(stem)}" for shard in names]
    written = []
    try:
        for shard, contents in zip(names, files, strict=True):
            write_file(engine, sibling(location, shard), contents, progress)
            written.append(sibling(location, shard))
    except Exception:
        remove_quietly(engine, written)
        raise
    shard_of = {key: shard for shard, file in zip(names, files, strict=True) for key in file.infos}
    total = sum(file.nbytes for file in files)
    write_small_file(engine, index, shard_index.build(shard_of, total))
    ours = re.compile(rf"{re.escape(stem)}(-[0-9a-f]{{8}})?-\d{{5,}}-of-\d{{5,}}\{_SUFFIX}")
    # The unsharded file of this name is being replaced too, and would be found before the index.
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        directories.remove_file(engine, sibling(location, name))
    remove_quietly(engine, [sibling(location, shard) for shard in old if ours.fullmatch(shard)])


def _shards_in_use(engine: Engine, index: Location) -> set[str]:
    engine.invalidate(index)
    with contextlib.suppress(FileNotFoundError, Damaged):
        data = reads.read_bytes(engine, index, 0, shard_index.MAX_SIZE)
        return set(shard_index.parse(data)[0].values())
    return set()
