"""The public readers."""

import difflib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy

from tffs.checkpoints.archive import Archive, Files
from tffs.checkpoints.batch import Batch
from tffs.checkpoints.entries import Entry, TensorInfo
from tffs.checkpoints.frameworks import Destination, Wanted
from tffs.checkpoints.indexing import split_index
from tffs.checkpoints.opening import open_archive
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.core.default import engine_of
from tffs.core.engine import RESTARTS, Engine
from tffs.core.filesystem import FileSystem
from tffs.core.stores import Location, PathLike
from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError, path_error
from tffs.formats.arrays import Array

Result = TypeVar("Result")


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

    `path` is a safetensors, torch.save, .npy or .npz file, a sharded model's index or folder, or a
    TensorFlow checkpoint's prefix or folder. Nested names are joined with ".", and an unnamed array
    is "". A value that cannot be decoded is left out, unless `keys` names it.

    Args:
        framework: "numpy" or "torch".
        device: Where torch tensors go. One that is not there is an error.
        progress: True shows a bar. A function is called with each number of bytes done.
    """
    if isinstance(keys, str | bytes):
        raise TypeError(f"keys must be a list of names, not the single name {keys!r}")
    names = None if keys is None else list(keys)
    destination = Destination(framework or "numpy", device)
    engine = engine_of(fs)
    return with_archive(
        engine,
        engine.locate(path),
        lambda archive, _: _load_flat(engine, archive, names, destination, progress),
        names=names,
    )


def open_tensors(
    path: PathLike, *, framework: str = "numpy", device: Any = None, fs: FileSystem | None = None
) -> "Tensors":
    """Open what `load_tensors` takes as a mapping that reads each tensor when it is asked for."""
    destination = Destination(framework or "numpy", device)
    engine = engine_of(fs)
    return with_archive(
        engine,
        engine.locate(path),
        lambda archive, files: Tensors(archive, files, destination),
        keep_open=True,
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
    engine = engine_of(fs)

    def use(archive: Archive, files: Files) -> Any:
        def load(wanted: Wanted) -> list[Any]:
            return _load(engine, archive, wanted, destination, progress)

        if archive.load_state is None:
            flat = destination if framework or device is None else Destination("torch", device)
            return _load_flat(engine, archive, None, flat, progress)
        return archive.load_state(load)

    return with_archive(engine, engine.locate(path), use)


class Tensors(Mapping[str, Any]):
    """One version of a checkpoint. Keeps no tensor that it has read. Threads may share it."""

    def __init__(self, archive: Archive, files: Files, destination: Destination) -> None:
        self._archive = archive
        self._files = files
        self._pool = files.engine.pool
        self._destination = destination
        self._closed = False
        self._look_ahead = 0

    @property
    def metadata(self) -> dict[str, str]:
        """The text that was saved beside the tensors."""
        return dict(self._archive.metadata)

    def info(self, name: str) -> TensorInfo:
        """A value's `dtype` name, `shape` and `nbytes`, and its `problem` if it cannot be read."""
        return self._entry(name).info

    def slice(self, name: str) -> "TensorSlice":
        """Index the result with integers, slices, `...` and None to read only that part."""
        entry = _readable(self._archive, name, self._entry(name))

        def read(index: Any) -> Any:
            self._check_open()
            box, arrangement = split_index(index, entry.info.shape)
            batch = Batch(self._pool)
            is_whole = tuple(map(len, box)) == entry.info.shape
            finish = entry.plan(batch) if is_whole else entry.plan_part(batch, box)
            batch.run()
            array = finish()[arrangement]
            if min(array.strides, default=0) < 0 or not array.flags.c_contiguous:
                array = numpy.array(array, order="C")
            return self._destination.deliver([(array, "numpy")])[0]

        return TensorSlice(entry.info, read)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._archive.names else default

    def close(self) -> None:
        self._closed = True
        self._files.close()

    def __getitem__(self, name: str) -> Any:
        self._check_open()
        entry = _readable(self._archive, name, self._entry(name))
        return self._destination.load(self._pool, [(entry, "numpy")])[0]

    def __contains__(self, name: object) -> bool:
        return name in self._archive.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._archive.names)

    def __len__(self) -> int:
        return len(self._archive.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._archive.path!r}>"

    def __reduce__(self) -> Any:
        raise TypeError("Open tensors cannot be pickled: call open_tensors in each process")

    def _read_arrays(self, names: Sequence[str]) -> list[Array]:
        self._check_open()
        wanted = [(entry, "numpy") for entry in self._archive.look_up(names).values()]
        return Destination("numpy", None).load(self._pool, wanted)

    def _entry(self, name: str) -> Entry:
        archive = self._archive
        if name not in archive.known:
            _check_names(archive, [name])
            self._check_open()
            # Whoever describes many values should not pay a round trip for each.
            unknown = (other for other in archive.names if other not in archive.known)
            archive.look_up([name, *itertools.islice(unknown, self._look_ahead)])
            self._look_ahead = self._look_ahead * 2 + 1
        return archive.known[name]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"The tensors of {self._archive.path!r} are closed")


class TensorSlice:
    def __init__(self, info: TensorInfo, read: Callable[[Any], Any]) -> None:
        self.dtype = info.dtype
        self.shape = info.shape
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)


def with_archive(
    engine: Engine,
    location: Location,
    use: Callable[[Archive, Files], Result],
    *,
    names: Sequence[str] | None = None,
    keep_open: bool = False,
) -> Result:
    """Call `use` on one version of a checkpoint, and start again unseen if it changes."""
    restarts = 0
    while True:
        files = Files(engine)
        try:
            result = use(open_archive(files, location, names), files)
        except BaseException as error:
            files.close()
            restarts += 1
            if restarts < RESTARTS and _is_due_to_change(error, files):
                continue
            raise
        if not keep_open:
            files.close()
        return result


def _is_due_to_change(error: BaseException, files: Files) -> bool:
    if isinstance(error, FileChangedError):
        files.any_changed()  # Its other files have probably been replaced too.
        return True
    # An index that has since been replaced names shards that are gone, or do not match it.
    return isinstance(error, CorruptFileError) and files.has_index and files.any_changed()


def _load_flat(
    engine: Engine,
    archive: Archive,
    names: Sequence[str] | None,
    destination: Destination,
    progress: ProgressOption,
) -> dict[str, Any]:
    _check_names(archive, names or ())
    entries = {}
    for name, entry in archive.look_up(archive.names if names is None else names).items():
        if names is None and (problem := entry.info.problem):
            logging.getLogger("tffs").warning("Left out %r of %s: %s", name, archive.path, problem)
        else:
            entries[name] = _readable(archive, name, entry)
    wanted = [(entry, "numpy") for entry in entries.values()]
    return dict(zip(entries, _load(engine, archive, wanted, destination, progress), strict=True))


def _load(
    engine: Engine,
    archive: Archive,
    wanted: Wanted,
    destination: Destination,
    progress: ProgressOption,
) -> list[Any]:
    total = sum(entry.info.nbytes for entry in dict(wanted)) if progress else 0
    with reporting(progress, archive.path, total) as report:
        return destination.load(engine.pool, wanted, report)


def _check_names(archive: Archive, names: Iterable[str]) -> None:
    for name in names:
        if name not in archive.names:
            similar = difflib.get_close_matches(str(name), itertools.islice(archive.names, 2000))
            hint = f". Similar names: {', '.join(map(repr, similar))}" if similar else ""
            raise KeyError(f"No tensor {name!r} in {archive.path!r}{hint}")


def _readable(archive: Archive, name: str, entry: Entry) -> Entry:
    if problem := entry.info.problem:
        raise path_error(UnsupportedError, archive.path, f"Cannot load {name!r}: {problem}")
    return entry
