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
from tffs.core import Components, tree
from tffs.core.read import Snapshots, read_bytes
from tffs.core.runtime import Progress, TaskGroup
from tffs.core.store import Location
from tffs.core.write import Uploads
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
    uploads: Uploads, location: Location, contents: Contents, progress: Progress | None = None
) -> None:
    session = uploads.start(location, Condition(), len(contents.header) + contents.nbytes)
    with session.aborting_on_error():
        session.write(memoryview(contents.header), borrow=True)
        for tensor in contents.fetch(list(contents.infos)):
            for chunk in tensor.chunks():
                for start in range(0, len(chunk), _STEP_BYTES):
                    session.write(step := chunk[start : start + _STEP_BYTES], borrow=True)
                    if progress is not None:
                        progress(len(step))
        session.commit()


def write_small_file(uploads: Uploads, location: Location, data: bytes) -> None:
    uploads.write_bytes(location, memoryview(data), Condition())


def remove_quietly(tasks: TaskGroup, locations: Sequence[Location]) -> None:
    """Delete leftovers. A failure is worth a warning, but must not hide a save's result."""

    def remove(_: TaskGroup, location: Location) -> None:
        try:
            tree.remove_file(location)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            pass
        except OSError as error:
            logging.getLogger("tffs").warning(
                "Could not delete a file that is not needed: %s", error
            )

    tasks.run_all(remove, locations)


def write_shards(
    core: Components, location: Location, files: list[Contents], progress: Progress | None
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
    old = _shards_in_use(core.snapshots, index)
    names = [f"{stem}-{n + 1:05d}-of-{len(files):05d}{_SUFFIX}" for n in range(len(files))]
    if old.intersection(names):
        token = secrets.token_hex(4)
        names = [f"{stem}-{token}{shard.removeprefix(stem)}" for shard in names]
    written = []
    try:
        for shard, contents in zip(names, files, strict=True):
            write_file(core.uploads, sibling(location, shard), contents, progress)
            written.append(sibling(location, shard))
    except Exception:
        remove_quietly(core.tasks, written)
        raise
    shard_of = {key: shard for shard, file in zip(names, files, strict=True) for key in file.infos}
    total = sum(file.nbytes for file in files)
    write_small_file(core.uploads, index, shard_index.build(shard_of, total))
    ours = re.compile(rf"{re.escape(stem)}(-[0-9a-f]{{8}})?-\d{{5,}}-of-\d{{5,}}\{_SUFFIX}")
    # The unsharded file of this name is being replaced too, and would be found before the index.
    with contextlib.suppress(FileNotFoundError, IsADirectoryError):
        tree.remove_file(sibling(location, name))
    remove_quietly(core.tasks, [sibling(location, shard) for shard in old if ours.fullmatch(shard)])


def _shards_in_use(snapshots: Snapshots, index: Location) -> set[str]:
    index.invalidate()
    with contextlib.suppress(FileNotFoundError, Damaged):
        data = read_bytes(snapshots, index, 0, shard_index.MAX_SIZE)
        return set(shard_index.parse(data)[0].values())
    return set()
