"""The map-style dataset of tar, TFRecord, text, CSV, JSON, Parquet and Arrow files."""

from collections import Counter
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
from tffs.datasets.formats import delimited, json_array, lines, tables, tar, tfrecord
from tffs.datasets.formats.sample_index import FileSummary
from tffs.datasets.index.dataset_index import DatasetIndex, load_index
from tffs.datasets.index.scan import TextOptions
from tffs.datasets.index.store import index_directory
from tffs.datasets.order.ranges import Integers
from tffs.datasets.sources.cursors import Cursors, Samples
from tffs.datasets.sources.map_dataset import MapDataset
from tffs.datasets.sources.source import RawSample, Run, SampleSource
from tffs.formats.errors import errors_with_path

_TABLES = ("csv", "parquet", "arrow")
_TEXTS = ("csv", "json", "lines")


class IndexedDataset(MapDataset):
    """Maps an index to a streaming dataset's sample, a table's row, or a JSON array's item.

    All files must have one format, and tables the same columns, to which a folder such as
    `label=cat/` adds one. An encrypted Parquet file, or a `_metadata` file, is an UnsupportedError.
    The index takes 12 bytes a sample, and over a million samples it is a mapped file in TMPDIR. If
    `index_dir` cannot be written, the index is built and not kept.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        index_dir: PathLike | None = None,
        columns: Iterable[str] | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        lines: bool = False,
        fs: FileSystem | None = None,
    ) -> None:
        """List the files, pin each at its present version, and index those that have no index.

        Args:
            paths: A pattern, or a list, whose order is kept. An entry of a list is a pattern only
                if no such file exists. A folder of `save_to_disk` stands for its Arrow files.
            index_dir: The folder or URL that keeps the index (None: `~/.cache/tffs/index`).
            columns: The columns of a table to give (None: all). Of Parquet, only those are fetched.
            encoding: That of text files (None: as a byte order mark says, else UTF-8).
            delimiter: Reads text files of any name as CSV with this between the fields (None: in
                .csv and .tsv files, the one of `,;|` or tab that the header has).
            lines: Whether to give the lines of .csv, .tsv and .json files, as of other text.
            fs: The FileSystem to read through (None: the one behind `tffs.open` now).
        """
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of names, not the single name {columns!r}")
        names = None if columns is None else list(columns)
        if names == []:
            raise ValueError("columns is empty. For all columns, pass None")
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n' or lines):
            raise ValueError(f"delimiter must be one character, with lines=False: {delimiter!r}")
        files = PinnedFiles(paths, fs, keep_order=True)
        directory = index_directory(files, index_dir).path
        options = TextOptions(encoding, delimiter, lines)
        self._source_of = partial(
            _IndexedSource, index_dir=directory, columns=names, options=options
        )
        self._pin(files)


class _IndexedSource(SampleSource):
    def __init__(
        self, files: PinnedFiles, index_dir: str, columns: list[str] | None, options: TextOptions
    ) -> None:
        self.files, self._index_dir, self._columns = files, index_dir, columns
        self._options, encoding = options, options.encoding
        self._parsers: dict[str, Callable[[Any], Any]] = {
            "tar": tar.parse_sample,
            "tfrecord": tfrecord.parse_record,
            "lines": partial(lines.parse_line, encoding=encoding) if encoding else lines.parse_line,
        }
        self._cursors = Cursors(files)
        self._loaded: DatasetIndex | None = None
        summaries, spans = self._index
        kind = _one_kind(files, summaries)
        if kind and ((columns and kind not in _TABLES) or (any(options) and kind not in _TEXTS)):
            only = "columns is only for tables, and encoding, delimiter and lines for text"
            raise ValueError(f"{only}, but the files are {kind}: {files.paths[0]!r}")
        self._added = _added_columns(files, summaries, columns) if kind in _TABLES else []
        segments = [len(each.segments) for each in summaries]
        self._first_segments = numpy.cumsum([0, *segments])
        counts = [count for each in summaries for count in each.segments]
        is_sequential = numpy.repeat([each.access != "ranges" for each in summaries], segments)
        fingerprint = f"{files.fingerprint} {xxhash.xxh3_64_hexdigest(spans.view('u1').data)}"
        super().__init__(files, counts, fingerprint, is_sequential)

    @property
    def _index(self) -> DatasetIndex:
        if self._loaded is None:
            self._loaded = load_index(self.files, self._index_dir, self._options)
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
            return self._fetch_ranges(file, wanted, self._parser(file), memory, tasks)
        path, first_segment = self.files.paths[file], int(self._first_segments[file])
        spans = self._index.spans[self.bounds[segment] : self.bounds[segment + 1]]
        if access == "inflated":
            start = partial(self._cursors.inflated, file, spans)
        elif kind in _TABLES:
            start = partial(self._rows, file, segment - first_segment)
        else:
            start = partial(self._cursors.parsed, file, kind, self._options.wide)
        places = (run.numbers - self.bounds[segment]).tolist()
        count = places[-1] + 1 if run.is_last else len(spans)
        with errors_with_path(path):
            found = self._cursors.read(tasks, (*run.reader, segment), places, count, start)
        if access == "parsed":
            numbered = zip(found, (run.numbers - self.bounds[first_segment]).tolist(), strict=True)
            return [RawSample(data, None, path, number, "number") for data, number in numbered]
        parse, located = self._parser(file), zip(found, offsets, strict=True)
        return [RawSample(data, parse, path, at, "inflated") for data, at in located]

    def _parser(self, file: int) -> Callable[[Any], Any]:
        summary = self._index.summaries[file]
        if summary.kind == "json":
            return partial(json_array.parse_item, *summary.layout)
        if summary.kind == "csv":
            stored, added = self._stored_columns(file), self._added[file]
            return partial(delimited.parse_row, summary.layout, stored, added)
        return self._parsers[summary.kind]

    def _stored_columns(self, file: int) -> list[str]:
        wanted = self._columns or self._index.summaries[file].columns
        return [name for name in wanted if name not in self._added[file]]

    def _rows(self, file: int, group: int, first: int, tasks: TaskGroup) -> Samples:
        summary, added = self._index.summaries[file], self._added[file]
        stored = self._columns and self._stored_columns(file)
        if summary.kind == "arrow":
            rows = self._cursors.batches(file, summary.layout, group, stored, first, tasks)
        else:
            rows = self._cursors.rows(file, group, stored, first, tasks)
        return (row | added for row in rows) if added else rows

    def release(self, owner: int = 0) -> None:
        self._cursors.close(owner)

    def __getstate__(self) -> dict[str, Any]:
        # A large index is left out, since the other process can map the same file.
        return {**vars(self), "_loaded": None} if self._index.is_large else vars(self)


def _one_kind(files: PinnedFiles, summaries: list[FileSummary]) -> str | None:
    kinds: dict[str, str] = {}
    for path, each in zip(files.paths, summaries, strict=True):
        if any(each.segments):
            kinds.setdefault(each.kind, path)
    if len(kinds) > 1:
        found = ", and ".join(f"{path!r} is {kind}" for kind, path in kinds.items())
        raise ValueError(f"A dataset's files must have one format, but {found}")
    return next(iter(kinds), None)


def _added_columns(
    files: PinnedFiles, summaries: list[FileSummary], columns: list[str] | None
) -> list[dict[str, Any]]:
    """The values that each table's folders add to its rows. Refuses rows of two shapes."""
    added, schemas = [], []
    partitions = tables.partition_values(files.paths)
    for path, each, values in zip(files.paths, summaries, partitions, strict=True):
        stored = dict(zip(each.columns, each.types, strict=True))
        names = [name for name in columns or values if name in values and name not in stored]
        added.append({name: values[name] for name in names})
        schema = dict.fromkeys(values) | stored
        if not any(each.segments):
            continue
        if missing := [name for name in columns or () if name not in schema]:
            raise ValueError(f"{path!r} has no column {missing[0]!r}. It has {list(schema)}")
        for name, count in Counter(each.columns).items():
            if count > 1 and name in (columns or schema):
                raise ValueError(
                    f"{path!r} has {count} columns named {name!r}. Rename them, or pass columns= "
                    "without it. For text with no header, pass lines=True"
                )
        schemas.append((path, {name: schema[name] for name in columns or schema}))
    tables.check_one_schema(schemas)
    return added
