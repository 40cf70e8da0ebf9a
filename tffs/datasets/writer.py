"""Writing TFRecord files."""

import zlib
from collections.abc import Mapping
from typing import Any, Self

from tffs.core import FileSystem, filesystem_or_default
from tffs.core.runtime import byte_view
from tffs.core.store import PathLike
from tffs.datasets.formats import example, tfrecord
from tffs.formats.compression import GZIP, ZLIB

_COMPRESSIONS = {"GZIP": GZIP, "ZLIB": ZLIB}


class TFRecordWriter:
    """Writes a TFRecord file, all or nothing: `close()` or a clean exit from `with` publishes it.

    `compression` is None, "GZIP" or "ZLIB". Use a writer from one thread at a time.
    """

    def __init__(
        self, path: PathLike, *, compression: str | None = None, fs: FileSystem | None = None
    ) -> None:
        kind = _COMPRESSIONS.get(str(compression).upper())
        if compression and kind is None:
            raise ValueError(f"compression must be None, 'GZIP' or 'ZLIB', not {compression!r}")
        self._compressor = None if kind is None else zlib.compressobj(wbits=kind)
        self._file = filesystem_or_default(fs).open(path, "wb")

    def write(self, record: bytes | bytearray | memoryview | Mapping[str, Any]) -> None:
        """Add a record: bytes as they are, or a mapping of features as a `tf.train.Example`."""
        if self._file.closed:
            raise ValueError(f"The writer is closed: {self._file.name!r}")
        if isinstance(record, Mapping):
            record = example.encode_example(record)
        payload = record if isinstance(record, bytes) else bytes(byte_view(record))
        header, trailer = tfrecord.frame(payload)
        data = b"".join((header, payload, trailer))
        self._file.write(data if self._compressor is None else self._compressor.compress(data))

    def close(self) -> None:
        """Publish the file."""
        if not self._file.closed:
            with self._file:
                if self._compressor is not None:
                    self._file.write(self._compressor.flush())

    def discard(self) -> None:
        """Close the writer, and leave the target as it was."""
        self._file.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            self.close()
        else:
            self._file.__exit__(kind, *details)
