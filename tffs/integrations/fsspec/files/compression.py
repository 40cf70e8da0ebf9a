"""A compressed file for writing that is published or discarded as any other is."""

import io
from collections.abc import Callable
from typing import Any, cast

from tffs.core.write import Writer


class _Sink:
    """The file that a compressor writes to. Some compressors close it when they are collected."""

    closed = False

    def __init__(self, writer: Writer) -> None:
        self.writer: Writer | None = writer
        self._position = writer.tell()

    def write(self, data: Any) -> int:
        count = memoryview(data).nbytes if self.writer is None else self.writer.write(data)
        self._position += count
        return count

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        """This object buffers nothing."""

    def close(self) -> None:
        """Only `CompressingWriter` may publish."""


class CompressingWriter(io.BufferedIOBase):
    """Closes the writer after the compressor, because most compressors leave their file open."""

    def __init__(self, writer: Writer, compress: Callable[..., Any]) -> None:
        self.name = writer.name
        self._writer = writer
        self._sink = _Sink(writer)
        self._compressor = compress(self._sink, mode=writer.mode[0])

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return cast(int, self._compressor.tell())

    def write(self, data: Any, /) -> int:
        self._writer.writable()  # Raises if it was discarded.
        self._writer._opening.was_written = True  # The compressor may keep the bytes for now.
        self._compressor.write(data)
        return memoryview(data).nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._writer:
                self._compressor.close()

    def discard(self) -> None:
        self._writer.discard()
        self._end_stream()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def _end_stream(self) -> None:
        """Close the compressor alone. After a failure, the writer can never be published."""
        if not self.closed and hasattr(self, "_compressor"):
            super().close()
            if not self._writer._is_unsettled:
                self._sink.writer = None
            try:
                self._compressor.close()
            finally:
                self._sink.writer = None  # Some compressors are in a cycle, and outlive this.

    __del__ = _end_stream  # The writer's own finalizer ends the file.
