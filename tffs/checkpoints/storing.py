"""Puts prepared safetensors files in a store: one, or shards and their index."""

import contextlib
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tffs.checkpoints.archive import sibling
from tffs.checkpoints.entries import TensorInfo
from tffs.checkpoints.outgoing import Outgoing
from tffs.core import directories, reads
from tffs.core.engine import Engine
from tffs.core.snapshot import Progress
from tffs.core.stores import Location
from tffs.core.uploads import start_upload
from tffs.formats import shard_index
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name
from tffs.plugin import Condition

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


def write_file(
    engine: Engine, location: Location, contents: Contents, progress: Progress | None = None
) -> None:
    session = start_upload(engine, location, Condition(), len(contents.header) + contents.nbytes)
    try:
        session.write(memoryview(contents.header), borrow=True)
        for tensor in contents.fetch(list(contents.infos)):
            for chunk in tensor.chunks():
                for start in range(0, len(chunk), _STEP_BYTES):
                    session.write(step := chunk[start : start + _STEP_BYTES], borrow=True)
                    if progress is not None:
                        progress(len(step))
        session.commit()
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


def write_shards(
    engine: Engine, location: Location, files: list[Contents], progress: Progress | None
) -> None:
    """The old model stays whole until the new index replaces its own."""
    name = base_name(location.path).removesuffix(shard_index.SUFFIX)
    if not name.endswith(_SUFFIX):
        if name != base_name(location.path):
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
