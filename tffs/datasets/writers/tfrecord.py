"""Writes TFRecord files."""

import zlib
from collections.abc import Mapping
from typing import Any

from tffs.core import FileSystem, filesystem_or_default
from tffs.core.runtime import byte_view
from tffs.core.store import PathLike
from tffs.core.write import Writer
from tffs.datasets.formats import example, tfrecord
from tffs.datasets.writers.base import SampleWriter
from tffs.formats.compression import GZIP, ZLIB

_COMPRESSIONS = {"GZIP": GZIP, "ZLIB": ZLIB}


class TFRecordWriter(SampleWriter):
    """Writes a TFRecord file, all or nothing: `close()` or a clean exit from `with` publishes it.

    `compression` is None, "GZIP" or "ZLIB". Use a writer from one thread at a time.
    """

    _file: Writer

    def __init__(
        self, path: PathLike, *, compression: str | None = None, fs: FileSystem | None = None
    ) -> None:
        kind = _COMPRESSIONS.get(str(compression).upper())
        if compression and kind is None:
            raise ValueError(f"compression must be None, 'GZIP' or 'ZLIB', not {compression!r}")
        self._compressor = None if kind is None else zlib.compressobj(wbits=kind)
        file = filesystem_or_default(fs).open(path, "wb")
        super().__init__(file.name, file)

    def write(self, record: bytes | bytearray | memoryview | Mapping[str, Any]) -> None:
        """Add a record of up to 2 GiB: bytes as they are, or a mapping as a `tf.train.Example`.

        A feature is bytes, text, integers or floats, alone or in a list or an array. Shapes are
        not stored.
        """
        self._check_open()
        if isinstance(record, Mapping):
            record = example.encode_example(record)
        data = tfrecord.frame(record if isinstance(record, bytes) else bytes(byte_view(record)))
        self._file.write(data if self._compressor is None else self._compressor.compress(data))

    def _finish(self) -> None:
        with self._file:
            if self._compressor is not None:
                self._file.write(self._compressor.flush())
