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
from tffs.datasets.cursors import Cursors
from tffs.datasets.finding import Paths
from tffs.datasets.formats import lines, tar, tfrecord
from tffs.datasets.formats.sample_index import Contents
from tffs.datasets.index import Index, load_index
from tffs.datasets.index_store import index_directory
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.sources import Allocate, Fetch, Integers, MapDataset, Source, Stored
from tffs.formats.errors import errors_with_path

_PARSERS: dict[str, Callable[[Any], Any]] = {
    "tar": tar.parse_sample,
    "tfrecord": tfrecord.parse_record,
    "lines": lines.parse_line,
}


class IndexedDataset(MapDataset):
    """Maps an index to the sample that a streaming dataset gives, or to a Parquet row's dict."""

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
            paths: A pattern, or a list of paths, whose order is kept.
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
        self._source = _Shards(files, index_directory(files, index_dir).path, names)


class _Shards(Source):
    def __init__(self, files: PinnedFiles, index_dir: str, columns: list[str] | None) -> None:
        self.files, self._index_dir, self._columns = files, index_dir, columns
        self._cursors = Cursors(files)
        self._loaded: Index | None = None
        contents, spans = self._index
        _check(files, contents, columns)
        segments = [len(each.segments) for each in contents]
        self._first_segments = numpy.cumsum([0, *segments])
        counts = [count for each in contents for count in each.segments]
        is_sequential = numpy.repeat([each.access != "ranges" for each in contents], segments)
        fingerprint = f"{files.fingerprint} {xxhash.xxh3_64_hexdigest(spans.view('u1').data)}"
        super().__init__(files, counts, fingerprint, is_sequential)

    @property
    def _index(self) -> Index:
        if self._loaded is None:
            self._loaded = load_index(self.files, self._index_dir)
        return self._loaded

    def sizes(self, starts: Integers, stops: Integers) -> Integers:
        offsets, sizes = self._index.spans["offset"], self._index.spans["size"]
        return numpy.asarray(offsets[stops - 1] + sizes[stops - 1] - offsets[starts])

    def prepare(self, segment: int, numbers: Integers, allocate: Allocate) -> Fetch:
        file = int(self._first_segments.searchsorted(segment, "right")) - 1
        kind, access, *_ = self._index.contents[file]
        spans = self._index.spans[self.bounds[segment] : self.bounds[segment + 1]]
        places = numbers - self.bounds[segment]
        offsets = spans["offset"][places].tolist()
        if access == "ranges":
            sizes = spans["size"][places].tolist()
            return self.prepare_ranges(file, offsets, sizes, _PARSERS[kind], allocate)
        if access == "inflated":
            start = partial(self._cursors.inflated, file, spans)
        elif kind == "parquet":
            group = segment - int(self._first_segments[file])
            start = partial(self._cursors.rows, file, group, self._columns)
        else:
            start = partial(self._cursors.parsed, file, kind)

        def fetch(tasks: TaskGroup) -> list[Stored]:
            path = self.files.paths[file]
            with errors_with_path(path):
                found = self._cursors.read(tasks, segment, places.tolist(), len(spans), start)
            if access == "parsed":
                first = self.bounds[self._first_segments[file]]
                numbered = zip(found, (numbers - first).tolist(), strict=True)
                return [Stored(each, None, path, number, "number") for each, number in numbered]
            located = zip(found, offsets, strict=True)
            return [Stored(each, _PARSERS[kind], path, at, "inflated") for each, at in located]

        return fetch

    def release(self) -> None:
        self._cursors.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps a large index too.
        return {**vars(self), "_loaded": None} if self._index.is_large else vars(self)


def _check(files: PinnedFiles, contents: list[Contents], columns: list[str] | None) -> None:
    kinds: dict[str, str] = {}
    for path, each in zip(files.paths, contents, strict=True):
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
