"""The streaming datasets, one for each format."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, Unpack

from tffs.core import FileSystem
from tffs.datasets.files.finder import Paths
from tffs.datasets.formats import lines, tar, tfrecord
from tffs.datasets.streams.base import StreamedDataset
from tffs.formats.urls import base_name


class _Options(TypedDict, total=False):
    fs: FileSystem | None
    shuffle: bool
    seed: int
    shuffle_buffer: int
    rank: int | None
    world_size: int | None
    samples_per_rank: int | None


class TFRecordDataset(StreamedDataset[bytes]):
    """Yields each record's bytes, with its CRCs checked. Files may be compressed."""

    def _parse(self, chunks: Iterable[bytes], path: str) -> Iterator[bytes]:
        return tfrecord.read_records(chunks)


class TarDataset(StreamedDataset[dict[str, Any]]):
    """Yields WebDataset samples, `{"__key__": str, extension: bytes}`. Files may be compressed.

    Directories, names with no extension, hidden names, `__MACOSX/` and top-level `__name__` entries
    are skipped. A link has the bytes of its file in the same archive, which is then read up to
    three times. A link out of the archive, or a sparse file, is an UnsupportedError. A sample has
    at most 2 GiB and 100,000 files.
    """

    def _parse(self, chunks: Iterable[bytes], path: str) -> Iterator[dict[str, Any]]:
        return tar.read_samples(chunks)


class LineDataset(StreamedDataset[str]):
    """Yields each line without its ending, which is LF, CRLF or CR. Files may be compressed.

    Blank lines are kept, except in files named .jsonl, .ndjson or .json, compressed or not.
    """

    def __init__(
        self, paths: Paths, *, encoding: str | None = None, **options: Unpack[_Options]
    ) -> None:
        """Takes TFRecordDataset's arguments, and `encoding` (None: as a BOM says, else UTF-8)."""
        if encoding is not None:
            io.TextIOWrapper(io.BytesIO(), encoding)  # Raises unless it is a text encoding.
        self._encoding = encoding
        super().__init__(paths, **options)

    def _parse(self, chunks: Iterable[bytes], path: str) -> Iterator[str]:
        skip_blank = lines.is_json_lines(base_name(path))
        return lines.read_lines(chunks, self._encoding, skip_blank=skip_blank)
