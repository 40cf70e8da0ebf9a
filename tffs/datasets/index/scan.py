"""Reads one file through, to find its format and where its samples lie."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy

from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import FileChunks, read_range
from tffs.datasets.formats import lines, parquet, signatures, tar, tfrecord
from tffs.datasets.formats.sample_index import SPAN, FileSummary, Spans
from tffs.formats.chunks import peek
from tffs.formats.compression import is_compressed, parse_maybe_compressed
from tffs.formats.errors import NeedsWholeFile, Refused, errors_with_path
from tffs.formats.urls import base_name

# The name decides a file's format only if its start is damaged or unusual, as an empty tar's is.
_NAMED = re.compile(
    r"\.(?:(?P<tar>tar|tgz)|(?P<tfrecord>tfrec|tfrecords?)|(?P<lines>txt|jsonl?|ndjson))"
    r"(?:-[-\w]+)?(?:\.(?:gz|zstd?|xz|bz2|lz4))?$"
)
_PARQUET = (".parquet", ".pq")


def scan(
    files: PinnedFiles, file: int, advance: Callable[[int], object], wide: str | None
) -> tuple[FileSummary, Spans]:
    """`advance` is told the size of each chunk read. `wide` is an encoding that is not narrow."""
    path = files.paths[file]

    def reported(chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            advance(len(chunk))
            yield chunk

    with errors_with_path(path), FileChunks(files, file) as chunks:
        if not base_name(path).lower().endswith(_PARQUET):
            head, rest = peek(reported(chunks))
            if not _is_parquet(files, file, head):
                return _scan_stream(head, rest, chunks, base_name(path), wide)
        return _scan_parquet(files, file)


def parse_whole(kind: str, chunks: Iterable[bytes], name: str, wide: str | None) -> Iterator[Any]:
    """The samples of a file whose access is "parsed": a tar with links, or UTF-16 or UTF-32."""
    if kind == "tar":
        return tar.read_samples(chunks)
    return lines.read_lines(chunks, wide, skip_blank=lines.is_json_lines(name))


def _scan_stream(
    head: bytes, chunks: Iterator[bytes], again: Iterable[bytes], name: str, wide: str | None
) -> tuple[FileSummary, Spans]:
    kind = ""

    def locate(plain: Iterator[bytes]) -> Iterator[tuple[int, int]]:
        nonlocal kind
        head, plain = peek(plain)
        signatures.refuse_pointer(head)
        kind = "lines" if wide else _kind(head, name)
        if kind == "tar":
            return tar.locate_samples(plain)
        if kind == "tfrecord":
            return tfrecord.locate_records(plain)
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
    return FileSummary(kind, access, [len(spans)], [], []), spans


def _kind(head: bytes, name: str) -> str:
    if tar.is_header(head):
        return "tar"
    if tfrecord.starts_a_record(head):
        return "tfrecord"
    if named := _NAMED.search(name.lower()):
        return str(named.lastgroup)
    if not lines.is_text(head):
        raise Refused("The file is not tar, TFRecord, Parquet or text. FileDataset reads any file")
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
    groups = parquet.row_groups(footer)
    counts = [rows for rows, _ in groups]
    sizes = numpy.array([size // max(rows, 1) for rows, size in groups], numpy.int64)
    summary = FileSummary("parquet", "parsed", counts, *parquet.columns_of(footer))
    return summary, _packed(sizes.repeat(counts))


def _size_of(sample: str | dict[str, Any]) -> int:
    return len(sample) if isinstance(sample, str) else sum(map(len, sample.values()))


def _packed(sizes: Any) -> Spans:
    spans = numpy.empty(len(sizes), SPAN)
    spans["offset"], spans["size"] = numpy.cumsum(sizes) - sizes, sizes
    return spans
