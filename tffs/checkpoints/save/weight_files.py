"""Puts prepared safetensors files in a store: one, or shards and their index."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tffs.checkpoints.formats import safetensors, shard_index
from tffs.checkpoints.frameworks.live_tensor import Outgoing
from tffs.checkpoints.readers.checkpoint import sibling
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.core import Components, tree
from tffs.core.read import Snapshots, read_bytes
from tffs.core.runtime import Progress, log
from tffs.core.store import Location
from tffs.core.write import Uploads
from tffs.errors import UnsupportedError, path_error
from tffs.formats.arrays import dtype_named
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name
from tffs.plugin import Condition, Stat, as_directory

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
    on_sent: Callable[[], object] = lambda: None
    """Any thread calls it once the store has all the bytes. The file may not be published yet."""

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.infos.values())


def contents_of(
    infos: dict[str, TensorInfo], metadata: Mapping[str, str], fetch: Fetch
) -> Contents:
    # Wide elements first, so that every tensor is aligned for readers that map the file.
    infos = dict(sorted(infos.items(), key=lambda item: -dtype_named(item[1].dtype).itemsize))
    described = ((name, info.dtype, info.shape) for name, info in infos.items())
    return Contents(safetensors.build_header(described, metadata), infos, fetch)


def write_file(
    uploads: Uploads,
    location: Location,
    contents: Contents,
    progress: Progress | None = None,
    *,
    overwrite: bool = True,
) -> None:
    size, sent = len(contents.header) + contents.nbytes, 0

    def count_sent(count: int) -> None:
        nonlocal sent
        if (sent := sent + count) == size:  # One step, which the GIL makes atomic.
            contents.on_sent()

    condition = Condition(must_be_absent=not overwrite)
    session = uploads.start(location, condition, size, progress=count_sent)
    with session.aborting_on_error():
        session.write(memoryview(contents.header), borrow=True)
        for tensor in contents.fetch(list(contents.infos)):
            for chunk in tensor.chunks():
                for start in range(0, len(chunk), _STEP_BYTES):
                    step = chunk[start : start + _STEP_BYTES]
                    session.write(step, borrow=True, lasting=tensor.has_lasting_chunks)
                    if progress is not None:
                        progress(len(step))
        session.commit()


def write_small_file(uploads: Uploads, location: Location, data: bytes) -> None:
    uploads.write_bytes(location, memoryview(data), Condition())


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """A failure to delete leftovers is worth a warning, but must not hide a save's result."""
    try:
        yield
    except OSError as error:
        log.warning("Could not delete old checkpoints: %s", error)


def write_whole(
    core: Components, location: Location, contents: Contents, progress: Progress | None
) -> None:
    """Write one file, which also replaces a sharded model of its name."""
    name = base_name(location.path)
    if not name.endswith(_SUFFIX):
        refuse_folder(location)
    write_file(core.uploads, location, contents, progress)
    if name.endswith(_SUFFIX):
        _remove_indexes(core, location, shard_index.index_names(name), location, [name])


def write_shards(
    core: Components, location: Location, files: list[Contents], progress: Progress | None
) -> None:
    """The old model stays whole until the new index replaces its own."""
    location.refuse_if_read_only()
    name = base_name(location.path).removesuffix(shard_index.SUFFIX)
    if not name.endswith(_SUFFIX):
        if name != base_name(location.path):
            raise ValueError(f"An index's name must end in {_SUFFIX}{shard_index.SUFFIX}")
        _refuse_file(location)
        location, name = location.child(f"model{_SUFFIX}"), f"model{_SUFFIX}"
    if not shard_index.stays_inside(
        f"{name.removesuffix(_SUFFIX)}-00000000-00001-of-00001{_SUFFIX}"
    ):
        raise ValueError(f"An index cannot name shards of {name!r}")
    index_name, *other_indexes = shard_index.index_names(name)
    whole, index = sibling(location, name), sibling(location, index_name)
    names = _write_new_shards(core, whole, files, _shards_in_use(core.snapshots, index), progress)
    old = _shards_in_use(core.snapshots, index)  # Again, as another save may have ended since.
    shard_of = {key: shard for shard, file in zip(names, files, strict=True) for key in file.infos}
    total = sum(file.nbytes for file in files)
    write_small_file(core.uploads, index, shard_index.build(shard_of, total))
    _remove_whole(whole, index)
    _remove_shards(core, whole, old.difference(names))
    _remove_indexes(core, whole, other_indexes, index, names)


def _write_new_shards(
    core: Components,
    whole: Location,
    files: list[Contents],
    in_use: set[str],
    progress: Progress | None,
) -> list[str]:
    """Returns their names. No file is overwritten: it may be a shard of a save still under way."""
    stem = base_name(whole.path).removesuffix(_SUFFIX)
    endings = [f"-{n + 1:05d}-of-{len(files):05d}{_SUFFIX}" for n in range(len(files))]
    unique_stem = f"{stem}-{secrets.token_hex(4)}"
    if any(stem + ending in in_use for ending in endings) or _find(
        sibling(whole, stem + endings[0])
    ):
        stem = unique_stem
    names: list[str] = []
    try:
        while len(names) < len(files):
            name, contents = stem + endings[len(names)], files[len(names)]
            is_unique = stem == unique_stem
            try:
                write_file(
                    core.uploads, sibling(whole, name), contents, progress, overwrite=is_unique
                )
            except FileExistsError:
                if is_unique:
                    raise
                stem = unique_stem
            else:
                names.append(name)
    except BaseException:
        _remove_shards(core, whole, names)
        raise
    return names


def refuse_folder(location: Location) -> None:
    """An object store would put the file beside the folder, and hide the model in it."""
    location.refuse_if_read_only()
    store, path = location
    if not store.plugin.real_directories and _find(Location(store, as_directory(path))):
        stat = _find(location)
        if stat is not None and stat.is_dir:
            raise path_error(IsADirectoryError, path)


def _refuse_file(folder: Location) -> None:
    stat = _find(Location(folder.store, folder.path.removesuffix("/") or "."))
    if stat is not None and not stat.is_dir:
        raise path_error(NotADirectoryError, folder.path)


def _remove_whole(whole: Location, index: Location) -> None:
    """The unsharded file would be found before the new index, so a failure is the save's own."""
    try:
        stat = whole.find(fresh=True)
    except PermissionError:  # It is missing, or may not be read.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            whole.store.delete(whole.path)
        return
    if stat is not None and not stat.is_dir and _find(index):  # A later save may have won.
        with contextlib.suppress(FileNotFoundError):
            whole.store.delete(whole.path)


def _remove_indexes(
    core: Components, whole: Location, indexes: list[str], new: Location, keep: list[str]
) -> None:
    """Delete the sharded models that `new` replaces, unless a later save has replaced it."""
    with cleaning_up():
        for index in (sibling(whole, name) for name in indexes):
            shards = _shards_in_use(core.snapshots, index)
            if shards and shards.isdisjoint(keep) and _find(new):
                tree.remove_files(core.tasks, index, [index.path])
                _remove_shards(core, whole, shards)


def _remove_shards(core: Components, whole: Location, names: Iterable[str]) -> None:
    """Of the files that an index names, only those that are named as shards of `whole` go."""
    stem = re.escape(base_name(whole.path).removesuffix(_SUFFIX))
    ours = re.compile(rf"{stem}(-[0-9a-f]{{8}})?-\d{{5,}}-of-\d{{5,}}\{_SUFFIX}")
    paths = [sibling(whole, name).path for name in names if ours.fullmatch(name)]
    with cleaning_up():
        tree.remove_files(core.tasks, whole, paths)


# To a caller who may not list, S3 answers that a missing file is forbidden.


def _find(location: Location) -> Stat | None:
    with contextlib.suppress(PermissionError, UnsupportedError):
        return location.find(fresh=True)
    return None


def _shards_in_use(snapshots: Snapshots, index: Location) -> set[str]:
    index.invalidate()
    with contextlib.suppress(FileNotFoundError, PermissionError, Damaged):
        data = read_bytes(snapshots, index, 0, shard_index.MAX_SIZE)
        return set(shard_index.parse(data)[0].values())
    return set()
