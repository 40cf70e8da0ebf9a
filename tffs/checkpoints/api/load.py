"""`load_tensors`, `open_tensors` and `load_checkpoint`."""

from collections.abc import Iterable
from typing import Any

from tffs.checkpoints.api.lazy_tensors import Tensors
from tffs.checkpoints.distributed.process_groups import ranks_of
from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.readers.checkpoint import Checkpoint, check_readable
from tffs.checkpoints.readers.files import Access, OpenFiles
from tffs.checkpoints.readers.mapped_files import MappedFiles
from tffs.checkpoints.readers.opening import use_checkpoint
from tffs.checkpoints.restore.differing import CopyChooser
from tffs.checkpoints.restore.fill import read_tensors
from tffs.checkpoints.restore.matching import IntoOptions
from tffs.checkpoints.restore.state import restore_state
from tffs.checkpoints.tensors.entries import Entry
from tffs.core import FileSystem, components_of
from tffs.core.store import PathLike


def load_tensors(
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    framework: str = "numpy",
    device: Any = None,
    mmap: bool = False,
    differing: str = "error",
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> dict[str, Any]:
    """Load all tensors, or those named in `keys`, as a flat dict of writable arrays.

    `path` is a safetensors, torch.save, .npy or .npz file, a sharded model's index or folder, a
    TensorFlow checkpoint's prefix or folder, or a folder of torch.distributed.checkpoint. A folder
    means the first that it holds of model.safetensors, pytorch_model.bin (each or its index),
    `checkpoint`, `.metadata` and `variables/`, or else its only checkpoint. A sharded variant is
    named as in "model.fp16.safetensors". Over https, name the index or prefix: every file is
    asked for with the same query.

    Nested names are joined with ".", a repeated name gets "#2", and an unnamed array is "".
    TensorFlow's strings are object arrays of bytes, and its iterators are skipped. A tensor that
    cannot be decoded, such as a sparse one, is an UnsupportedError unless `keys` leaves it out.

    Args:
        framework: "numpy", "torch" or "jax". A value that it has no dtype for stays a NumPy
            array, as 64-bit numbers do for JAX without `jax_enable_x64`.
        device: Where torch tensors go. One that is not there is an error.
        mmap: Map the files that `cached_path` gives, copy-on-write, so that the processes of a
            machine hold one copy in memory. They are not evicted while an array is alive. Whole
            files are downloaded even with `keys`, and `progress` does not follow that.
        differing: As for `load_checkpoint`.
        group: A torch.distributed group, all of whose ranks make this call. Each tensor is
            fetched by one of them, and passed to the others through host memory.
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"loading the tensors of {location.path!r}"):
        names, destination = checked_keys(keys), Destination(framework or "numpy", device)
        copies = CopyChooser(differing, ranks)

        def load(checkpoint: Checkpoint, files: OpenFiles) -> dict[str, Any]:
            checkpoint = copies.in_entries(checkpoint)
            entries = checkpoint.default_entries() if names is None else checkpoint.look_up(names)
            check_readable(path := checkpoint.path, entries)
            if isinstance(files, MappedFiles):
                loaded = _map(files, path, entries, destination, progress)
            else:
                new = {name: (entry, "numpy") for name, entry in entries.items()}
                loaded = read_tensors(files.tasks, path, ranks, {}, new, destination, progress)
            return {name: loaded[entry] for name, entry in entries.items()}

        may_guess = not progress and ranks.size == 1
        access = Access.MAPPED if mmap else Access.GUESSING if may_guess else Access.PLAIN
        return use_checkpoint(core, location, load, access, names, destination.takes_float4, ranks)


def open_tensors(
    path: PathLike,
    *,
    framework: str = "numpy",
    device: Any = None,
    differing: str = "error",
    fs: FileSystem | None = None,
) -> Tensors:
    """Open what `load_tensors` takes as a mapping that reads each tensor when it is asked for.

    It stays on the version that it opened, and raises FileChangedError once that is gone.
    """
    destination = Destination(framework or "numpy", device)
    core, copies = components_of(fs), CopyChooser(differing, ranks_of(None))

    def keep(checkpoint: Checkpoint, files: OpenFiles) -> Tensors:
        return Tensors(copies.in_entries(checkpoint), files, destination)

    location = core.locate(path)
    return use_checkpoint(core, location, keep, Access.LAZY, float4=destination.takes_float4)


def load_checkpoint(
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    into: Any = None,
    strict: bool = True,
    cast: bool = False,
    differing: str = "error",
    framework: str | None = None,
    device: Any = None,
    group: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> Any:
    """Load the nested state that `save_checkpoint` or `torch.save` wrote. No code from it runs.

    With no `framework`, each tensor is of the kind that was saved, or a NumPy array if torch is not
    installed. A format with no nesting gives the dict of `load_tensors`. A pickled object of an
    unknown class becomes a placeholder with `name`, `args`, `state`, `items` and `elements`. In a
    torch.distributed.checkpoint, the keys of dicts are strings unless `into` has them.

    Args:
        keys: The parts to load, by their top-level or dotted names. The rest is not read. A list
            keeps its length, with None for the rest.
        into: A state whose tensors are filled in place, and are those of the result. Their names,
            shapes and dtypes are checked before any is changed. Tensors that share memory must
            have been saved with the same values. It may be or hold objects with `state_dict()`,
            whose `load_state_dict()` is called last. The result has their states. An object that
            is no module gets new tensors where it has none that fit.
        strict: Whether a tensor that only one side has is an error. With False, those of `into`
            stay as they are, and the checkpoint's come back as new ones. So, always, do an
            optimizer's, and those of a top-level part that `into` leaves out.
        cast: Convert to the dtypes of `into`. Values may be rounded, but one that overflows is a
            ValueError, which leaves `into` partly filled.
        differing: At the world size that saved, each rank gets its own copy of a value that
            differed between the ranks. At another, that is an "error", or all get the "first",
            which is rank 0's, or that of the lowest rank that had the value.
        group: A torch.distributed group, all of whose ranks make this call. `into` may then hold
            DTensors. Bytes that several ranks want are fetched by one of them.
    """
    core, ranks = components_of(fs), ranks_of(group)
    location = core.locate(path)
    with ranks.call(f"loading {location.path!r}"):
        options = IntoOptions(checked_keys(keys), strict, cast)
        destination, copies = Destination(framework, device), CopyChooser(differing, ranks)
        return restore_state(core, ranks, location, into, options, destination, progress, copies)


def checked_keys(keys: Iterable[str] | None) -> list[str] | None:
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list of names, not the single name {keys!r}")
    return None if keys is None else list(keys)


def _map(
    files: MappedFiles,
    path: str,
    entries: dict[str, Entry],
    destination: Destination,
    progress: ProgressOption,
) -> dict[Entry, Any]:
    distinct = list(dict.fromkeys(entries.values()))
    total = sum(entry.info.nbytes for entry in distinct) if progress else 0
    with reporting(progress, path, total):
        values = destination.deliver((view, "numpy") for view in files.views(distinct, path))
    return dict(zip(distinct, values, strict=True))
