"""Where a file's samples lie.

An index is gzip of one line of JSON, and then two little-endian arrays: an int64 for each sample,
the gap since the sample before, and a uint32 for each, its size.
"""

import gzip
import io
import json
import zlib
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from tffs.datasets.formats.signatures import POINTER_SIZES
from tffs.formats.errors import Damaged

VERSION = 1

_CHUNK = 1 << 20

SPAN = numpy.dtype([("offset", "<i8"), ("size", "<u4")])
Spans = NDArray[Any]
"""A SPAN for each sample."""

Identity = tuple[str, int, str]
"""The path, size and version of the file that was indexed."""


class FileSummary(NamedTuple):
    """All that an index says of its file, apart from the spans."""

    kind: str
    """ "tar", "tfrecord", "lines", "json", "csv", "parquet" or "arrow"."""

    access: str
    """How a sample is reached.

    "ranges": its span is a range of the file.
    "inflated": its span is a range of the decompressed data.
    "parsed": a reader must parse its segment from the start. The span only estimates its size.
    """

    segments: list[int]
    """The samples in each row group or `arrow.Segment`, or else in the file."""

    columns: list[str]
    types: list[Any]
    """Each column's `parquet.value_type`."""

    layout: Any = None
    """What else a reader needs: the encoding, a CSV's delimiter and header, or Arrow's segments."""


def encode(identity: Identity, summary: FileSummary, spans: Spans) -> bytes:
    # tffs 0.2 needs the key `warnings`.
    header = {"version": VERSION, "file": identity, "warnings": [], **summary._asdict()}
    # Most gaps are zero, so they compress far better than offsets.
    gaps = spans["offset"].copy()
    gaps[1:] -= spans["offset"][:-1] + spans["size"][:-1]
    data = b"".join((json.dumps(header).encode(), b"\n", gaps.tobytes(), spans["size"].tobytes()))
    return gzip.compress(data, compresslevel=1, mtime=0)


def check(data: bytes, identity: Identity) -> FileSummary:
    """Raises Damaged unless this is the whole index of that very file. Takes little memory."""
    try:
        with gzip.open(io.BytesIO(data)) as file:
            header, length = json.loads(file.readline()), 0
            while chunk := file.read(_CHUNK):
                length += len(chunk)
        if (header["version"], *header["file"]) != (VERSION, *identity):
            raise ValueError("it is of another version")
        # tffs 0.2 noted no types, only warned of a bad archive, and took a pointer for text.
        if "types" not in header:
            header["types"] = []
            if header["warnings"] or header["columns"] or identity[1] in POINTER_SIZES:
                raise ValueError("it was made with fewer checks")
        header.setdefault("layout", None)
        summary = FileSummary(*(header[name] for name in FileSummary._fields))
        if length != sum(summary.segments) * SPAN.itemsize:
            raise ValueError("its length is wrong")
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"The index cannot be used: {error}") from None
    return summary


def decode_spans(data: bytes) -> Spans:
    """The spans of an index that has passed `check`."""
    body = gzip.decompress(data).partition(b"\n")[2]
    count = len(body) // SPAN.itemsize
    spans = numpy.empty(count, SPAN)
    spans["size"] = sizes = numpy.frombuffer(body, "<u4", offset=8 * count)
    spans["offset"] = numpy.cumsum(numpy.frombuffer(body, "<i8", count) + sizes) - sizes
    return spans
