"""One byte range of one version, received across as many requests as it takes."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from tffs._interpreter.signals import raised_by_handler
from tffs.core.runtime import NewBytes, TaskGroup
from tffs.core.store.attempts import Request
from tffs.core.store.requests import Requests
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Download, Stat, transient

# A broken body that brought this much was progress, and does not count against the retries.
_PROGRESS_BYTES = 64 << 10

_SKIP_BYTES = 256 << 10

# A body is received in steps, so that its speed can be judged. Each step costs time with the GIL,
# so only the first, which finds a slow connection, is short.
_FIRST_STEP_BYTES = 1 << 20
_STEP_BYTES = 4 << 20


class RangeStream:
    """The bytes from `offset` to `end`. With no `stat`, the first reply decides the version.

    A body that breaks off, or is given up for crawling, resumes at its offset on that version.
    """

    def __init__(
        self,
        requests: Requests,
        read: Callable[[str, int, int, str | None], Download],
        request: Request,
        stat: Stat | None,
        tasks: TaskGroup,
    ) -> None:
        assert request.span is not None
        self._requests = requests
        self._read = read
        self._request = request
        self._stat = stat
        self._tasks = tasks
        self._download: Download | None = None
        self._abandoned: Download | None = None
        self._watch = requests.watch_body(request, self._abandon)
        self._opened_at, self._end = request.span
        self.position = self._opened_at

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()
        self._watch = None  # It refers back to this stream.

    def stat(self) -> Stat:
        return self._stat or self._open().stat

    def read(self, size: int) -> bytes:
        result = NewBytes(size)
        self.fill(result.view)
        return result.finish()

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            self.read(min(offset - self.position, _SKIP_BYTES))

    def fill(self, buffer: memoryview, on_bytes: Callable[[], None] | None = None) -> None:
        """Receive exactly `len(buffer)` bytes, and call `on_bytes` whenever some have come."""
        self.fill_all([buffer], on_bytes)

    def fill_all(
        self, buffers: Iterable[memoryview], on_bytes: Callable[[], None] | None = None
    ) -> None:
        """Like `fill` for each buffer in turn, but small ones share a step."""
        left = deque(filter(None, buffers))
        end = self.position + sum(map(len, left))
        while left:
            download = self._download or self._open()
            is_new = self.position - self._opened_at < _FIRST_STEP_BYTES
            size = _FIRST_STEP_BYTES if is_new else _STEP_BYTES
            try:
                self._step(download, left, min(size, end - self.position), on_bytes)
            except OSError as error:
                self._close()
                if self._request.backoff and self.position - self._opened_at >= _PROGRESS_BYTES:
                    self._request.backoff.progressed()
                if download is not self._abandoned or raised_by_handler(error):
                    self._requests.wait_to_retry(self._request, error)

    def _step(
        self,
        download: Download,
        buffers: deque[memoryview],
        size: int,
        on_bytes: Callable[[], None] | None,
    ) -> None:
        watch, start = self._watch, self.position
        try:
            if watch is not None:
                watch.start(size)
            self._tasks.guard(download.interrupt, self._receive, download, buffers, size, on_bytes)
            if download is self._abandoned:  # A socket that was shut down may go on giving bytes.
                self._close()
            elif watch is not None:
                watch.succeeded(self.position - start)
        finally:
            if watch is not None:
                watch.stop()

    def _receive(
        self,
        download: Download,
        buffers: deque[memoryview],
        size: int,
        on_bytes: Callable[[], None] | None,
    ) -> None:
        """Fill up to `size` bytes of the buffers, and take those off. A short read ends this."""
        while size:
            if not (count := download.read_pieces(buffers, size)):
                cause = "The store's reply ended early"
                raise transient(path_error(ConnectionError, self._request.path, cause))
            self.position += count
            self._requests.metrics.bytes_fetched += count
            size = 0 if count < len(buffers[0]) else size - count
            while count > 0:
                count -= len(last := buffers.popleft())
            if count:
                buffers.appendleft(last[count:])
            if on_bytes is not None:
                on_bytes()

    def _abandon(self) -> None:
        """Called by the watchdog. The receiving thread wakes, and asks for the rest itself."""
        if download := self._download:
            self._abandoned = download
            download.interrupt()

    def _open(self) -> Download:
        request, expected = self._request, self._stat
        path, version = request.path, None if expected is None else expected.version
        request.span = (self.position, self._end)
        length = self._end - self.position
        try:
            download = self._requests.send(
                request, self._read, path, self.position, length, version
            )
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            if expected is None:
                raise
            raise path_error(FileChangedError, path, "The file was deleted while open") from error
        self._download, self._opened_at = download, self.position
        if expected is None:
            self._stat = download.stat
        elif download.stat.version != version or download.stat.size != expected.size:
            self._close()
            raise path_error(FileChangedError, path, "The file was replaced while open")
        if self._watch is not None:
            self._watch.reset()
        return download

    def _close(self) -> None:
        download, self._download = self._download, None
        try:
            if download is not None:
                download.close()
                self._requests.record(self._request, self.position - self._opened_at)
        finally:
            self._requests.connections.release()
