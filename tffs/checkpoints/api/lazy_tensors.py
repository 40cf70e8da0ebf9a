"""The mapping that `open_tensors` returns."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy

from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.readers.checkpoint import Archive, Files
from tffs.checkpoints.tensors.batch import Batch
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.checkpoints.tensors.slices import split_index
from tffs.errors import UnsupportedError, path_error
from tffs.formats.arrays import Array


class Tensors(Mapping[str, Any]):
    """One version of a checkpoint. Keeps no tensor that it has read. Threads may share it."""

    def __init__(self, archive: Archive, files: Files, destination: Destination) -> None:
        self._archive = archive
        self._files = files
        self._tasks = files.tasks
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
        entry = self._archive.readable(name, self._entry(name))

        def read(index: Any) -> Any:
            self._check_open()
            box, arrangement = split_index(index, entry.info.shape)
            batch = Batch(self._tasks)
            is_whole = tuple(map(len, box)) == entry.info.shape
            finish = entry.plan(batch) if is_whole else entry.plan_part(batch, box)
            batch.run()
            array = finish()[arrangement]
            if min(array.strides, default=0) < 0 or not array.flags.c_contiguous:
                array = numpy.array(array, order="C")
            return self._destination.deliver([(array, "numpy")])[0]

        return TensorSlice(read)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._archive else default

    def close(self) -> None:
        self._closed = True
        self._files.close()

    def __getitem__(self, name: str) -> Any:
        self._check_open()
        entry = self._archive.readable(name, self._entry(name))
        return self._destination.load(self._tasks, [(entry, "numpy")])[0]

    def __contains__(self, name: object) -> bool:
        return name in self._archive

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

    @property
    def _is_torch(self) -> bool:
        return self._archive.is_from_torch or self._destination.framework == "torch"

    def _refuse_to_save_nothing(self) -> None:
        """An empty model must not take the place of a good one, unless the source is empty too."""
        archive = self._archive
        if archive.names or archive.left_out or archive.load_state:
            raise path_error(UnsupportedError, archive.path, "It has no tensor that can be saved")

    def _read_arrays(self, names: Sequence[str]) -> list[Array]:
        self._check_open()
        wanted = [(entry, "numpy") for entry in self._archive.look_up(names).values()]
        return Destination("numpy", None).load(self._tasks, wanted)

    def _entry(self, name: str) -> Entry:
        archive = self._archive
        if name not in archive.known:
            archive.check_names([name])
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
    """Indexing it reads that part of one tensor."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)
