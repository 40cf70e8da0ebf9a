"""Reads one file through, to find its format and where its samples lie."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy

from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import FileChunks, read_range
from tffs.datasets.formats import (
    arrow,
    delimited,
    json_array,
    lines,
    parquet,
    signatures,
    tar,
    tfrecord,
)
from tffs.datasets.formats.sample_index import SPAN, FileSummary, Spans
from tffs.formats.chunks import peek
from tffs.formats.compression import is_compressed, parse_maybe_compressed
from tffs.formats.errors import NeedsWholeFile, Refused, errors_with_path
from tffs.formats.urls import base_name

# The name decides a file's format only if its start is damaged or unusual, as an empty tar's is.
_NAMED = re.compile(
    r"\.(?:(?P<tar>tar|tgz)|(?P<tfrecord>tfrec|tfrecords?)|(?P<lines>txt|jsonl?|ndjson|[ct]sv))"
    r"(?:-[-\w]+)?(?:\.(?:gz|zstd?|xz|bz2|lz4))?$"
)
_STRUCTURED = re.compile(r"\.(csv|tsv|json)(?:-[-\w]+)?(?:\.(?:gz|zstd?|xz|bz2|lz4))?$")
_PARQUET = (".parquet", ".pq")


class TextOptions(NamedTuple):
    """The arguments of IndexedDataset that decide where a text file's samples lie."""

    encoding: str | None = None
    delimiter: str | None = None
    as_lines: bool = False

    @property
    def wide(self) -> str | None:
        """The encoding, if lines can be found only by decoding it."""
        return None if self.encoding is None or lines.is_narrow(self.encoding) else self.encoding

    def structure(self, name: str) -> str | None:
        """Returns "csv", "tsv" or "json", or None if the samples of this text file are lines."""
        if self.delimiter:
            return "csv"
        named = _STRUCTURED.search(name.lower())
        return named[1] if named and not self.as_lines else None


def scan(
    files: PinnedFiles, file: int, advance: Callable[[int], object], options: TextOptions
) -> tuple[FileSummary, Spans]:
    """`advance` is told the size of each chunk read."""
    path = files.paths[file]

    def reported(chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            advance(len(chunk))
            yield chunk

    with errors_with_path(path), FileChunks(files, file) as chunks:
        if not base_name(path).lower().endswith(_PARQUET):
            head, rest = peek(reported(chunks))
            if arrow.is_arrow(head):
                return _scan_arrow(files, file, head, rest)
            if not _is_parquet(files, file, head):
                return _scan_stream(head, rest, chunks, base_name(path), options)
        return _scan_parquet(files, file)


def parse_whole(kind: str, chunks: Iterable[bytes], name: str, wide: str | None) -> Iterator[Any]:
    """The samples of a file whose access is "parsed": a tar with links, or UTF-16 or UTF-32."""
    if kind == "tar":
        return tar.read_samples(chunks)
    return lines.read_lines(chunks, wide, skip_blank=lines.is_json_lines(name))


def _scan_stream(
    head: bytes, chunks: Iterator[bytes], again: Iterable[bytes], name: str, options: TextOptions
) -> tuple[FileSummary, Spans]:
    kind, wide, structure = "", options.wide, options.structure(name)
    columns: list[str] = []
    layout = None

    def locate(plain: Iterator[bytes]) -> Iterator[tuple[int, int]]:
        nonlocal kind, columns, layout
        head, plain = peek(plain)
        signatures.refuse_pointer(head)
        kind = "lines" if wide else _kind(head, name)
        if kind == "tar":
            return tar.locate_samples(plain)
        if kind == "tfrecord":
            return tfrecord.locate_records(plain)
        if structure in ("csv", "tsv"):
            text = lines.Text(plain, options.encoding)
            is_tsv = structure == "tsv"
            delimiter, header, spans = delimited.locate_rows(text, options.delimiter, is_tsv=is_tsv)
            kind, columns = "csv", delimited.columns_of(header)
            layout = [text.encoding, delimiter, header]
            return spans
        if structure and json_array.is_array(head):
            text = lines.Text(plain, options.encoding)
            kind, layout = "json", [text.encoding]
            return json_array.locate_items(text)
        if wide:
            raise NeedsWholeFile
        return lines.locate_lines(plain, skip_blank=lines.is_json_lines(name))

    is_plain = tar.is_header(head) or tfrecord.starts_a_record(head)
    is_plain = is_plain or not (is_compressed(head) or tfrecord.is_zlib(head))
    access = "ranges" if is_plain else "inflated"
    try:
        found = parse_maybe_compressed(
            chunks, locate, is_plain=lambda _: is_plain, may_be_zlib=True
        )
        spans = numpy.fromiter(found, SPAN)
    except NeedsWholeFile:
        sizes = map(_size_of, parse_whole(kind, again, name, wide))
        access, spans = "parsed", _packed(numpy.fromiter(sizes, numpy.int64))
    types = ["string"] * len(columns)
    return FileSummary(kind, access, [len(spans)], columns, types, layout), spans


def _kind(head: bytes, name: str) -> str:
    if tar.is_header(head):
        return "tar"
    if tfrecord.starts_a_record(head):
        return "tfrecord"
    if named := _NAMED.search(name.lower()):
        return str(named.lastgroup)
    if not lines.is_text(head):
        raise Refused("The file is not tar, TFRecord, Parquet, Arrow or text. Use FileDataset")
    return "lines"


def _is_parquet(files: PinnedFiles, file: int, head: bytes) -> bool:
    if not head.startswith(parquet.MAGIC):
        return False
    with files.open(file) as snapshot:  # Text can start like that too.
        return read_range(snapshot, files.sizes[file] - 4, 4) == parquet.MAGIC


def _scan_parquet(files: PinnedFiles, file: int) -> tuple[FileSummary, Spans]:
    with files.open(file) as snapshot:
        read, size = partial(read_range, snapshot), files.sizes[file]
        if size in signatures.POINTER_SIZES:
            signatures.refuse_pointer(read(0, size))
        footer = parquet.read_footer(read, size)
    return _of_table("parquet", footer.schema.to_arrow_schema(), parquet.row_groups(footer))


def _scan_arrow(
    files: PinnedFiles, file: int, head: bytes, chunks: Iterator[bytes]
) -> tuple[FileSummary, Spans]:
    with files.open(file) as snapshot:
        schema, segments = arrow.scan(
            head, chunks, partial(read_range, snapshot), files.sizes[file]
        )
    return _of_table("arrow", schema, [each[:2] for each in segments], segments)


def _of_table(
    kind: str, schema: Any, groups: list[tuple[int, int]], layout: Any = None
) -> tuple[FileSummary, Spans]:
    """`groups` has the rows and the bytes of each segment."""
    counts = [rows for rows, _ in groups]
    sizes = numpy.array([size // max(rows, 1) for rows, size in groups], numpy.int64)
    summary = FileSummary(kind, "parsed", counts, *parquet.columns_of(schema), layout)
    return summary, _packed(sizes.repeat(counts))


def _size_of(sample: str | dict[str, Any]) -> int:
    return len(sample) if isinstance(sample, str) else sum(map(len, sample.values()))


def _packed(sizes: Any) -> Spans:
    spans = numpy.empty(len(sizes), SPAN)
    spans["offset"], spans["size"] = numpy.cumsum(sizes) - sizes, sizes
    return spans
