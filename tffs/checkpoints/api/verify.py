"""Reads all of a checkpoint, to find damage before it is needed."""

from dataclasses import dataclass
from functools import partial

from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.files import Access, OpenFiles
from tffs.checkpoints.readers.opening import use_checkpoint
from tffs.checkpoints.tensors.batch import ReadBatch, in_groups
from tffs.checkpoints.tensors.entries import Entry, StoredTensor
from tffs.core import FileSystem, components_of
from tffs.core.runtime import Progress, TaskGroup
from tffs.core.store import PathLike
from tffs.errors import CorruptFileError, path_error

# Tensors are read this much at a time, two such groups at once.
_GROUP_BYTES = 128 << 20


@dataclass(frozen=True, slots=True)
class Verified:
    """The names of the tensors that matched a checksum, and of those that have none."""

    checked: list[str]
    unchecked: list[str]


def verify(
    path: PathLike, *, progress: ProgressOption = False, fs: FileSystem | None = None
) -> Verified:
    """Read every tensor of what `load_tensors` takes from its store, and check its checksums.

    Damage is a CorruptFileError that names the file and the tensor.
    """
    core = components_of(fs)

    def use(checkpoint: Checkpoint, files: OpenFiles) -> Verified:
        entries = checkpoint.look_up([*checkpoint.names, *checkpoint.unlisted])
        readable = {name: entry for name, entry in entries.items() if not entry.problem}
        distinct = {_unit(entry): (entry, name) for name, entry in reversed(readable.items())}
        wanted = list(distinct.values())[::-1]
        total = sum(entry.info.nbytes for entry, _ in wanted)
        groups = in_groups(wanted, lambda item: item[0].info.nbytes, _GROUP_BYTES)
        with reporting(progress, checkpoint.path, total) as report:
            results = files.tasks.map(partial(_check, files.tasks, report), groups, ahead=2)
            sound = {_unit(entry) for found in results for entry in found}
        checked = [name for name, entry in entries.items() if _unit(entry) in sound]
        unchecked = [name for name, entry in entries.items() if _unit(entry) not in sound]
        return Verified(checked, unchecked)

    return use_checkpoint(core, core.locate(path), use, Access.UNCACHED)


def _unit(entry: Entry) -> object:
    """Views of one storage are checked by one read of it."""
    return entry.region if isinstance(entry, StoredTensor) and entry.region.checked_whole else entry


def _check(
    tasks: TaskGroup, progress: Progress | None, entries: list[tuple[Entry, str]]
) -> list[Entry]:
    """Read the entries, and return those that a checksum covers."""
    try:
        batch = ReadBatch(tasks, progress)
        results = [entry.plan_check(batch) for entry, _ in entries]
        batch.run()
        return [entry for (entry, _), result in zip(entries, results, strict=True) if result()]
    except CorruptFileError as error:
        if any(f"{name!r:.200}" in str(error.strerror) for _, name in entries):
            raise
        if len(entries) == 1:
            cause = f"Tensor {entries[0][1]!r:.200}: {error.strerror}"
            raise path_error(CorruptFileError, error.filename, cause) from None
        middle = len(entries) // 2  # The format does not say which tensor it is.
        return _check(tasks, None, entries[:middle]) + _check(tasks, None, entries[middle:])
