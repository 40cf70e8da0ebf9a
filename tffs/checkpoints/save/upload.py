"""The last step of every save: streaming one file to the store."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.locations import sibling
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.core.runtime import Progress, log
from tffs.core.store import Location
from tffs.core.write import Uploads
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Condition, Stat, as_directory

# Progress is reported this often within one tensor.
_STEP_BYTES = 64 << 20

Fetch = Callable[[Sequence[str]], Iterable[LiveTensor]]
"""Gives the named tensors, in that order, as they are written. One may come in several runs."""


@dataclass(frozen=True, slots=True)
class FileContents:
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
) -> FileContents:
    order = safetensors.in_file_order({name: info.dtype for name, info in infos.items()})
    infos = {name: infos[name] for name in order}
    described = ((name, info.dtype, info.shape) for name, info in infos.items())
    return FileContents(safetensors.build_header(described, metadata), infos, fetch)


def write_file(
    uploads: Uploads,
    location: Location,
    contents: FileContents,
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


def refuse_folder(location: Location) -> None:
    """An object store would put the file beside the folder, and hide the model in it."""
    location.refuse_if_read_only()
    store, path = location
    if not store.plugin.real_directories and find_if_allowed(Location(store, as_directory(path))):
        stat = find_if_allowed(location)
        if stat is not None and stat.is_dir:
            raise path_error(IsADirectoryError, path)


def check_shared(beside: Location, names: Iterable[str]) -> None:
    """A path that is on each machine's own disk would give a checkpoint that none of them has."""
    for name in names:
        if not (file := sibling(beside, name)).find(fresh=True):
            cause = "Rank 0 cannot see the file of another rank. Save where all ranks share files"
            raise path_error(OSError, file.path, cause)


def find_if_allowed(location: Location) -> Stat | None:
    """To a caller who may not list, S3 answers that a missing file is forbidden."""
    with contextlib.suppress(PermissionError, UnsupportedError):
        return location.find(fresh=True)
    return None
