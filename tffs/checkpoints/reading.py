"""The public readers."""

from collections.abc import Iterable, Sequence
from typing import Any

from tffs.checkpoints.archive import Archive, Files, LeftOut
from tffs.checkpoints.frameworks import Destination, Wanted
from tffs.checkpoints.lazy import Tensors
from tffs.checkpoints.opening import with_archive
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.core import FileSystem, components_of
from tffs.core.runtime import TaskGroup
from tffs.core.store import PathLike


def load_tensors(
    path: PathLike,
    *,
    keys: Iterable[str] | None = None,
    framework: str = "numpy",
    device: Any = None,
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
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list of names, not the single name {keys!r}")
    names = None if keys is None else list(keys)
    destination = Destination(framework or "numpy", device)
    core = components_of(fs)
    return with_archive(
        core,
        core.locate(path),
        lambda archive, files: _load_flat(files, archive, names, destination, progress),
        names=names,
        may_guess=not progress,
        float4=destination.takes_float4,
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
    framework: str | None = None,
    device: Any = None,
    progress: ProgressOption = False,
    fs: FileSystem | None = None,
) -> Any:
    """Load the nested state that `save_checkpoint` or `torch.save` wrote. No code from it runs.

    With no `framework`, each tensor is of the kind that was saved, or a NumPy array if torch is not
    installed. A format with no nesting gives the dict of `load_tensors`.
    """
    destination = Destination(framework, device)
    core = components_of(fs)

    def use(archive: Archive, files: Files) -> Any:
        def load(wanted: Wanted) -> list[Any]:
            return _load(files.tasks, archive, wanted, destination, progress)

        if archive.load_state is None:
            flat = destination if framework or device is None else Destination("torch", device)
            return _load_flat(files, archive, None, flat, progress)
        return archive.load_state(load)

    return with_archive(
        core, core.locate(path), use, may_guess=not progress, float4=destination.takes_float4
    )


def _load_flat(
    files: Files,
    archive: Archive,
    names: Sequence[str] | None,
    destination: Destination,
    progress: ProgressOption,
) -> dict[str, Any]:
    archive.check_names(names or ())
    archive.leave_out_unlisted()
    entries = {}
    for name, entry in archive.look_up(archive.names if names is None else names).items():
        if names is None and (problem := entry.info.problem):
            archive.left_out.append(LeftOut(f"{name!r:.200}", archive.path, problem))
        else:
            entries[name] = archive.readable(name, entry)
    wanted = [(entry, "numpy") for entry in entries.values()]
    tensors = _load(files.tasks, archive, wanted, destination, progress)
    return dict(zip(entries, tensors, strict=True))


def _load(
    tasks: TaskGroup,
    archive: Archive,
    wanted: Wanted,
    destination: Destination,
    progress: ProgressOption,
) -> list[Any]:
    total = sum(entry.info.nbytes for entry in dict(wanted)) if progress else 0
    with reporting(progress, archive.path, total) as report:
        return destination.load(tasks, wanted, report)
