"""One byte range of one version, received across as many requests as it takes."""

from typing import Self

from tffs.core.buffers import NewBytes
from tffs.core.cancellation import Scope
from tffs.core.stores import Location
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Download, Stat, transient

# A broken body that brought this much was progress, and does not count against the retries.
_PROGRESS_BYTES = 64 << 10

_SKIP_BYTES = 256 << 10


class RangeStream:
    """The bytes from `offset` to `end`. With no `stat`, the first reply decides the version."""

    def __init__(
        self, location: Location, stat: Stat | None, offset: int, end: int, scope: Scope
    ) -> None:
        self._location = location
        self._stat = stat
        self._scope = scope
        self._retrier = location.store.retrier(scope)
        self._download: Download | None = None
        self._opened_at = offset
        self._end = end
        self.position = offset

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def stat(self) -> Stat:
        return self._stat or self._open().stat

    def read(self, size: int) -> bytes:
        result = NewBytes(size)
        self.fill(result.view)
        return result.finish()

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            self.read(min(offset - self.position, _SKIP_BYTES))

    def fill(self, buffer: memoryview) -> None:
        """Receive exactly `len(buffer)` bytes."""
        counters = self._location.store.counters
        while buffer:
            download = self._download or self._open()
            try:
                count = self._scope.receive(download, buffer)
                if not count:
                    cause = "The store's reply ended early"
                    raise transient(path_error(ConnectionError, self._location.path, cause))
            except OSError as error:
                self._close()
                if self.position - self._opened_at >= _PROGRESS_BYTES:
                    self._retrier.progressed()
                self._retrier.failed(error)
            else:
                buffer = buffer[count:]
                self.position += count
                counters.bytes_fetched += count

    def _open(self) -> Download:
        store, path = self._location
        expected = self._stat
        version = None if expected is None else expected.version
        length = self._end - self.position
        try:
            download = self._retrier.call(store.plugin.read, path, self.position, length, version)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            if expected is None:
                raise
            raise path_error(FileChangedError, path, "The file was deleted while open") from error
        served = download.stat
        if expected is None:
            self._stat = served
        elif served.version != version or served.size != expected.size:
            download.close()
            raise path_error(FileChangedError, path, "The file was replaced while open")
        self._download, self._opened_at = download, self.position
        return download

    def _close(self) -> None:
        download, self._download = self._download, None
        if download is not None:
            download.close()
