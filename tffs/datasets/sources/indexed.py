"""The map-style dataset of tar, TFRecord, text and Parquet files."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import xxhash

from tffs.core import FileSystem
from tffs.core.runtime import TaskGroup
from tffs.core.store import PathLike
from tffs.datasets.files.finder import Paths
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.formats import lines, tar, tfrecord
from tffs.datasets.formats.sample_index import FileSummary
from tffs.datasets.index.dataset_index import DatasetIndex, load_index
from tffs.datasets.index.store import index_directory
from tffs.datasets.order.windows import Integers
from tffs.datasets.sources.cursors import Cursors
from tffs.datasets.sources.map_dataset import MapDataset
from tffs.datasets.sources.source import RawSample, Run, SampleSource
from tffs.formats.errors import errors_with_path

_PARSERS: dict[str, Callable[[Any], Any]] = {
    "tar": tar.parse_sample,
    "tfrecord": tfrecord.parse_record,
    "lines": lines.parse_line,
}


class IndexedDataset(MapDataset):
    """Maps an index to the sample that a streaming dataset gives, or to a Parquet row's dict.

    All files must have one format. An encrypted Parquet file, or a `_metadata` file, is an
    UnsupportedError. The index takes 12 bytes a sample, and over a million samples it is a mapped
    file in TMPDIR. If `index_dir` cannot be written, the index is built and not kept.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        index_dir: PathLike | None = None,
        columns: Iterable[str] | None = None,
        fs: FileSystem | None = None,
    ) -> None:
        """List the files, pin each at its present version, and index those that have no index.

        Args:
            paths: A pattern, or a list, whose order is kept. An entry of a list is a pattern only
                if no such file exists.
            index_dir: The folder or URL that keeps the index (None: `~/.cache/tffs/index`).
            columns: The Parquet columns to fetch (None: all).
            fs: The FileSystem to read through (None: the one behind `tffs.open` now).
        """
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, not the single name {columns!r}")
        names = None if columns is None else list(columns)
        if names == []:
            raise ValueError("columns is empty. For all columns, pass None")
        files = PinnedFiles(paths, fs, keep_order=True)
        directory = index_directory(files, index_dir).path
        self._source_of = partial(_IndexedSource, index_dir=directory, columns=names)
        self._pin(files)


class _IndexedSource(SampleSource):
    def __init__(self, files: PinnedFiles, index_dir: str, columns: list[str] | None) -> None:
        self.files, self._index_dir, self._columns = files, index_dir, columns
        self._cursors = Cursors(files)
        self._loaded: DatasetIndex | None = None
        summaries, spans = self._index
        _check_formats(files, summaries, columns)
        segments = [len(each.segments) for each in summaries]
        self._first_segments = numpy.cumsum([0, *segments])
        counts = [count for each in summaries for count in each.segments]
        is_sequential = numpy.repeat([each.access != "ranges" for each in summaries], segments)
        fingerprint = f"{files.fingerprint} {xxhash.xxh3_64_hexdigest(spans.view('u1').data)}"
        super().__init__(files, counts, fingerprint, is_sequential)

    @property
    def _index(self) -> DatasetIndex:
        if self._loaded is None:
            self._loaded = load_index(self.files, self._index_dir)
        return self._loaded

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        offsets, sizes = self._index.spans["offset"], self._index.spans["size"]
        return numpy.asarray(offsets[stops - 1] + sizes[stops - 1] - offsets[starts])

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        segment = run.segment
        file = int(self._first_segments.searchsorted(segment, "right")) - 1
        kind, access, *_ = self._index.summaries[file]
        offsets = self._index.spans["offset"][run.numbers].tolist()
        if access == "ranges":
            wanted = zip(offsets, self._index.spans["size"][run.numbers].tolist(), strict=True)
            return self._fetch_ranges(file, wanted, _PARSERS[kind], memory, tasks)
        path, first_segment = self.files.paths[file], int(self._first_segments[file])
        spans = self._index.spans[self.bounds[segment] : self.bounds[segment + 1]]
        if access == "inflated":
            start = partial(self._cursors.inflated, file, spans)
        elif kind == "parquet":
            start = partial(self._cursors.rows, file, segment - first_segment, self._columns)
        else:
            start = partial(self._cursors.parsed, file, kind)
        places = (run.numbers - self.bounds[segment]).tolist()
        with errors_with_path(path):
            found = self._cursors.read(tasks, segment, places, len(spans), start)
        if access == "parsed":
            numbered = zip(found, (run.numbers - self.bounds[first_segment]).tolist(), strict=True)
            return [RawSample(data, None, path, number, "number") for data, number in numbered]
        located = zip(found, offsets, strict=True)
        return [RawSample(data, _PARSERS[kind], path, at, "inflated") for data, at in located]

    def release(self) -> None:
        self._cursors.close()

    def __getstate__(self) -> dict[str, Any]:
        # A large index is left out, since the other process can map the same file.
        return {**vars(self), "_loaded": None} if self._index.is_large else vars(self)


def _check_formats(
    files: PinnedFiles, summaries: list[FileSummary], columns: list[str] | None
) -> None:
    kinds: dict[str, str] = {}
    for path, each in zip(files.paths, summaries, strict=True):
        for cause in each.warnings:
            warnings.warn(f"{cause}: {path!r}", stacklevel=1)
        if not any(each.segments):
            continue
        kinds.setdefault(each.kind, path)
        if columns and each.kind != "parquet":
            raise ValueError(f"columns is only for Parquet, but this file is {each.kind}: {path!r}")
        if missing := [name for name in columns or () if name not in each.columns]:
            raise ValueError(f"{path!r} has no column {missing[0]!r}. It has {each.columns}")
    if len(kinds) > 1:
        found = ", and ".join(f"{path!r} is {kind}" for kind, path in kinds.items())
        raise ValueError(f"A dataset's files must have one format, but {found}")
