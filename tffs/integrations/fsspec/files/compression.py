"""A compressed file for writing that, like any other, only a clean `close()` publishes."""

import io
from collections.abc import Callable
from typing import Any, cast

from tffs.core.write import Writer


class _Sink:
    """The file that a compressor writes to. Some compressors close it when they are collected."""

    closed = False

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._position = writer.tell()
        self.is_dropping = False

    def write(self, data: Any) -> int:
        count = memoryview(data).nbytes if self.is_dropping else self._writer.write(data)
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
        self._compressor.write(data)
        return memoryview(data).nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._writer:
                self._compressor.close()

    def discard(self) -> None:
        self._writer.discard()
        self._abandon()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def _abandon(self) -> None:
        if not self.closed and hasattr(self, "_compressor"):
            super().close()
            self._sink.is_dropping = True
            self._compressor.close()

    __del__ = _abandon  # The writer's own finalizer discards.
