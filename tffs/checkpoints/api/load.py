"""The public readers."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from tffs.checkpoints.api.lazy_tensors import Tensors
from tffs.checkpoints.distributed.process_groups import ranks_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.frameworks.destination import Destination, Wanted
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.readers.checkpoint import Archive, Files, LeftOut, Load
from tffs.checkpoints.readers.dispatch import with_archive
from tffs.checkpoints.readers.mapped_files import MappedFiles
from tffs.checkpoints.restore.fill import Fresh, fill_and_load
from tffs.checkpoints.restore.state import restore_state
from tffs.checkpoints.tensors.entries import Entry
from tffs.core import Components, FileSystem, components_of
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location, PathLike


def load_tensors(
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    framework: str = "numpy",
    device: Any = None,
    mmap: bool = False,
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> dict[str, Any]:
    """Load all tensors, or those named in `keys`, as a flat dict of writable arrays.

    `path` is a safetensors, torch.save, .npy or .npz file, a sharded model's index or folder, a
    TensorFlow checkpoint's prefix or folder, or a folder of torch.distributed.checkpoint. Nested
    names are joined with ".", and an unnamed array is "".
    A value that cannot be decoded is left out with a warning, unless `keys` names it.

    Args:
        framework: "numpy", "torch" or "jax".
        device: Where torch tensors go. One that is not there is an error.
        mmap: Map the files that `cached_path` gives, copy-on-write, so that the processes of a
            machine hold one copy in memory. They are not evicted while an array is alive.
        group: A torch.distributed group, all of whose ranks make this call. Each tensor is
            fetched by one of them, and passed to the others.
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"loading the tensors of {location.path!r}"):
        names, destination = checked_keys(keys), Destination(framework or "numpy", device)

        def use(archive: Archive, files: Files) -> dict[str, Any]:
            entries = _flat_entries(archive, names)
            if isinstance(files, MappedFiles):
                return _map(files, archive.path, entries, destination, progress)
            fresh: Fresh = {name: (entry, "numpy") for name, entry in entries.items()}
            loaded = fill_and_load(files.tasks, archive, ranks, {}, fresh, destination, progress)
            return {name: loaded[entry] for name, entry in entries.items()}

        return with_archive(
            core,
            location,
            use,
            names=names,
            may_guess=not progress and ranks.size == 1,
            mapped=mmap,
            float4=destination.takes_float4,
            ranks=ranks,
        )


def open_tensors(
    path: PathLike, *, framework: str = "numpy", device: Any = None, fs: FileSystem | None = None
) -> Tensors:
    """Open what `load_tensors` takes as a mapping that reads each tensor when it is asked for."""
    destination = Destination(framework or "numpy", device)
    core = components_of(fs)

    def use(archive: Archive, files: Files) -> Tensors:
        archive.leave_out_unlisted()
        return Tensors(archive, files, destination)

    return with_archive(
        core, core.locate(path), use, keep_open=True, float4=destination.takes_float4
    )


def load_checkpoint(
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    into: Any = None,
    framework: str | None = None,
    device: Any = None,
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> Any:
    """Load the nested state that `save_checkpoint` or `torch.save` wrote. No code from it runs.

    With no `framework`, each tensor is of the kind that was saved, or a NumPy array if torch is not
    installed. A format with no nesting gives the dict of `load_tensors`.

    Args:
        keys: The parts to load, by their top-level or dotted names. The rest is not read.
        into: A state whose tensors are filled in place, and are those of the result. Their names,
            shapes and dtypes are checked before any is changed.
        group: A torch.distributed group, all of whose ranks make this call. `into` may then hold
            DTensors. Bytes that several ranks want are fetched by one of them.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"loading {location.path!r}"):
        names, destination = checked_keys(keys), Destination(framework, device)
        return read_state(core, ranks, location, names, into, destination, progress)


def read_state(
    core: Components,
    ranks: Ranks,
    location: Location,
    names: Sequence[str] | None,
    into: Any,
    destination: Destination,
    progress: ProgressOption,
) -> Any:
    is_plain = names is None and into is None and not ranks.is_group

    def use(archive: Archive, files: Files) -> Any:
        load_state = archive.load_state or partial(
            _load_flat, _flat_entries(archive, None), destination.flat_kind
        )
        if is_plain:
            return load_state(partial(_load, files.tasks, archive, destination, progress))
        return restore_state(
            files.tasks, archive, load_state, ranks, names, into, destination, progress
        )

    may_guess, float4 = is_plain and not progress, destination.takes_float4
    return with_archive(core, location, use, may_guess=may_guess, float4=float4, ranks=ranks)


def checked_keys(keys: Iterable[str] | None) -> list[str] | None:
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list of names, not the single name {keys!r}")
    return None if keys is None else list(keys)


def _flat_entries(archive: Archive, names: Sequence[str] | None) -> dict[str, Entry]:
    archive.check_names(names or ())
    archive.leave_out_unlisted()
    entries = {}
    for name, entry in archive.look_up(archive.names if names is None else names).items():
        if names is None and (problem := entry.info.problem):
            archive.left_out.append(LeftOut(f"{name!r:.200}", archive.path, problem))
        else:
            entries[name] = archive.readable(name, entry)
    return entries


def _map(
    files: MappedFiles,
    path: str,
    entries: dict[str, Entry],
    destination: Destination,
    progress: ProgressOption,
) -> dict[str, Any]:
    distinct = list(dict.fromkeys(entries.values()))
    total = sum(entry.info.nbytes for entry in distinct) if progress else 0
    with reporting(progress, path, total):
        values = destination.deliver((view, "numpy") for view in files.views(distinct, path))
    mapped = dict(zip(distinct, values, strict=True))
    return {name: mapped[entry] for name, entry in entries.items()}


def _load_flat(entries: dict[str, Entry], saved_as: str, load: Load) -> dict[str, Any]:
    return dict(zip(entries, load([(each, saved_as) for each in entries.values()]), strict=True))


def _load(
    tasks: TaskGroup,
    archive: Archive,
    destination: Destination,
    progress: ProgressOption,
    wanted: Wanted,
) -> list[Any]:
    total = sum(entry.info.nbytes for entry in dict(wanted)) if progress else 0
    with reporting(progress, archive.path, total) as report:
        return destination.load(tasks, wanted, report)
