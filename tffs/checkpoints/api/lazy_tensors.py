"""The mapping that `open_tensors` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy

from tffs.checkpoints.frameworks.destination import Destination
from tffs.checkpoints.readers.checkpoint import Checkpoint, check_readable
from tffs.checkpoints.readers.files import OpenFiles
from tffs.checkpoints.tensors.batch import ReadBatch
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.checkpoints.tensors.slices import split_index


class Tensors(Mapping[str, Any]):
    """One version of a checkpoint. Keeps no tensor that it has read. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, files: OpenFiles, destination: Destination) -> None:
        self._checkpoint = checkpoint
        self._files = files
        self._tasks = files.tasks
        self._destination = destination
        self._closed = False

    @property
    def metadata(self) -> dict[str, str]:
        """The text that was saved beside the tensors."""
        return dict(self._checkpoint.metadata)

    def info(self, name: str) -> TensorInfo:
        """A value's `dtype` name, `shape` and `nbytes`, and its `problem` if it cannot be read."""
        if self._checkpoint.read_headers is not None:
            self._check_open()
        return self._entry(name).info

    def slice(self, name: str) -> "TensorSlice":
        """Index the result with integers, slices, `...` and None to read only that part.

        Gaps of under 128 KiB are read through.
        """
        entry = self._readable(name)

        def read(index: Any) -> Any:
            self._check_open()
            box, arrangement = split_index(index, entry.info.shape)
            batch = ReadBatch(self._tasks)
            is_whole = tuple(map(len, box)) == entry.info.shape
            finish = entry.plan(batch) if is_whole else entry.plan_part(batch, box)
            batch.run()
            array = finish()[arrangement]
            if min(array.strides, default=0) < 0 or not array.flags.c_contiguous:
                array = numpy.array(array, order="C")
            return self._destination.deliver([(array, "numpy")])[0]

        return TensorSlice(lambda index: self._files.read_twice(partial(read, index)))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._checkpoint else default

    def close(self) -> None:
        self._closed = True
        self._files.close()

    def __getitem__(self, name: str) -> Any:
        entry = self._readable(name)
        return self._load(self._destination, [entry])[entry]

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.names)

    def __len__(self) -> int:
        return len(self._checkpoint.names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{len(self)} tensors of {self._checkpoint.path!r}>"

    def __reduce__(self) -> Any:
        raise TypeError("Open tensors cannot be pickled: call open_tensors in each process")

    def _entry(self, name: str) -> Entry:
        return self._files.read_twice(partial(self._checkpoint.entry, name))

    def _load(self, destination: Destination, entries: Iterable[Entry]) -> dict[Entry, Any]:
        saved_as = dict.fromkeys(entries, "numpy")
        return self._files.read_twice(partial(destination.load, self._tasks, saved_as))

    def _readable(self, name: str) -> Entry:
        self._check_open()
        entry = self._entry(name)
        check_readable(self._checkpoint.path, {name: entry}, "their names")
        return entry

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"The tensors of {self._checkpoint.path!r} are closed")


class TensorSlice:
    """Indexing it reads that part of one tensor."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        return self._read(index)
