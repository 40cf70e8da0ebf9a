"""tffs's own readers, with the members that fsspec's users expect of a file.

They are subclasses, because a wrapper would cost a Python call on every read.
"""

from functools import cached_property
from typing import Any, cast

from tffs.core import Components
from tffs.core.read import (
    LocalReader,
    NotRegularFile,
    Reader,
    RemoteReader,
    RemoteSnapshot,
    restart_on_change,
)
from tffs.core.store import Location
from tffs.integrations.fsspec.files import parquet
from tffs.plugin import Stat


def open_reader(core: Components, location: Location, stat: Stat | None = None) -> Any:
    """Open the version in `stat`, or without one, the current file as `tffs.open` does."""
    snapshots = core.snapshots
    try:
        if stat is None:
            snapshot = restart_on_change(
                lambda: snapshots.pin(location, follow=True, may_stream=True)
            )
        else:
            snapshot = snapshots.pin(location, stat=stat)
    except NotRegularFile as error:
        return error.as_stream()
    if not isinstance(snapshot, RemoteSnapshot):
        return _LocalFile(snapshot, location.path)
    kind = _ParquetFile if parquet.is_read_by_pyarrow(location.path) else _RemoteFile
    return kind(snapshot, location.path, core.readers, snapshots=None if stat else snapshots)


class _FsspecReader(Reader):
    fs: Any  # The filesystem that opens the file sets these.
    path: str
    version_id: str | None = None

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
        """Pickle the version and the position: xarray and Dask send open files to workers."""
        return self.fs._reopen, (self.path, self._snapshot.stat, self.tell(), self.version_id)


class _RemoteFile(_FsspecReader, RemoteReader):
    pass


class _ParquetFile(_RemoteFile):
    """Fetches a column's next chunks while pyarrow reads this one."""

    _has_missed = False  # Until a read misses the cache, the footer is not worth parsing.

    @cached_property
    def _metadata(self) -> Any:
        return parquet.read_footer(self._snapshot)

    def read(self, size: int | None = -1, /) -> bytes:
        with self._lock:
            start, snapshot = self.tell(), self._snapshot
            # A read of the magic number at the start, or of the footer, is of no column.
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
