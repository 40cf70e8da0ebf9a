"""tffs's own file objects, with the few members that fsspec's users expect of a file."""

import io
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from tffs.core.read import LocalReader, Reader, RemoteReader
from tffs.core.store import Location
from tffs.core.write import TextWriter, Writer
from tffs.integrations.fsspec import made_folders, parquet
from tffs.plugin import Stat


class _FsspecReader(Reader):
    fs: Any
    path: str
    version_id: str | None

    @property
    def size(self) -> int:
        with self._lock:
            self._check_open()
            return self._size()

    @property
    def full_name(self) -> str:
        return cast(str, self.fs.unstrip_protocol(self.path))

    @property
    def details(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.fs._describe(self.path, self._snapshot.stat))

    def info(self) -> dict[str, Any]:
        return self.details

    def __reduce__(self) -> tuple[Any, ...]:
        """xarray and Dask send open files to their workers."""
        version_id = getattr(self, "version_id", None)
        return _reopen, (self.fs, self.path, self._snapshot.stat, self.tell(), version_id)


class _RemoteFile(_FsspecReader, RemoteReader):
    pass


class _ParquetFile(_RemoteFile):
    _has_missed = False  # Until a read misses the cache, the footer is not worth parsing.

    @cached_property
    def _metadata(self) -> Any:
        return parquet.read_footer(self._snapshot)

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            start, snapshot = self.tell(), self._snapshot
            # Not for the magic number at the start, or for the footer.
            is_inside = size is not None and 0 < start < start + size < snapshot.stat.size - 8
            if size and is_inside and snapshot.budget.keeps_blocks:
                self._fetch_next_chunks(start, start + size)
            return super().read(size)

    def _fetch_next_chunks(self, start: int, end: int) -> None:
        snapshot, block_size = self._snapshot, self._block_size
        self._has_missed |= not snapshot.blocks.has(snapshot.file.key, (end - 1) // block_size)
        if self._has_missed and self._metadata is not None:
            for offset, length in parquet.next_chunks(self._metadata, start, end):
                snapshot.read_ahead(offset, length, length + 2 * block_size)


class _LocalFile(_FsspecReader, LocalReader):
    pass


class _FsspecWriter(Writer):
    _location: Location

    def close(self) -> None:
        super().close()
        self._note_written()

    def _note_written(self) -> None:
        if self._published is not None:
            made_folders.note_written(self._location)

    @property
    def version_id(self) -> str | None:
        """The name that a versioned bucket has given to the file, once it is published."""
        return version_id_of(self._published) if self._published else None


class PendingWriter(_FsspecWriter):
    """A file of a transaction: `close()` ends the writing, and only `commit()` publishes."""

    _settled = False

    def close(self) -> None:
        io.BufferedIOBase.close(self)

    def commit(self) -> None:
        with self._lock:
            if not self._settled:
                self._settled = True
                self.close()
                self._published = self._session.commit()
                self._note_written()

    def _discard(self, *, hurry: bool) -> None:
        self._settled = True
        super()._discard(hurry=hurry)


class _Outlet:
    """A writer as a compressor sees it. Some close their file when they are collected."""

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
        """Nothing waits here."""

    def close(self) -> None:
        """Only `CompressingWriter` may publish."""


class CompressingWriter(io.BufferedIOBase):
    """Most compressors leave the file under them open, and it would never be published."""

    def __init__(self, writer: Writer, compress: Callable[..., Any]) -> None:
        self.name = writer.name
        self._writer = writer
        self._outlet = _Outlet(writer)
        self._compressor = compress(self._outlet, mode=writer.mode[0])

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
            self._outlet.is_dropping = True
            self._compressor.close()

    __del__ = _abandon  # The writer's own finalizer discards.


def adopt(file: Any, fs: Any, path: str, *, pending: bool = False) -> Any:
    """Add the members in place. A wrapper would cost a Python call on every read and write."""
    if isinstance(file, RemoteReader):
        file.__class__ = _ParquetFile if parquet.is_read_by_pyarrow(path) else _RemoteFile
    elif isinstance(file, Reader):
        file.__class__ = _LocalFile
    elif isinstance(file, Writer):
        file.__class__ = PendingWriter if pending else _FsspecWriter
        cast(_FsspecWriter, file)._location = fs._locate(path)
    file.fs, file.path = fs, path
    return file


def version_id_of(stat: Stat) -> str | None:
    return (stat.attributes or {}).get("VersionId")


def as_text(file: Any, encoding: str | None, errors: str | None, newline: str | None) -> Any:
    if isinstance(file, Writer | CompressingWriter):
        return TextWriter(cast(Writer, file), encoding, errors, newline)
    return io.TextIOWrapper(file, encoding, errors, newline)


def _reopen(fs: Any, path: str, stat: Stat, position: int, version_id: str | None = None) -> Any:
    file = fs._open_version(path, stat, version_id)
    file.seek(position)
    return file
