"""Temporary copies of files that a store serves only whole.

Without them, every range of such a file would cost all the bytes before it.
"""

import os
import tempfile
import threading
import weakref
from functools import partial
from typing import Protocol

from cachetools import LRUCache

from tffs.plugin import Download, Stat, path_error, transient
from tffs_fsspec.common.downloads import PieceDownload
from tffs_fsspec.common.waiter import POLL_SECONDS, Waiter

_KEPT_FILES = 8
_PIECE_BYTES = 1 << 20


class SpoolSource(Protocol):
    def receive(self, waiter: Waiter) -> bytes:
        """The next bytes, or none at the end."""

    def close(self) -> None: ...


class Spool:
    """Takes no more from its source than its readers have asked for. Threads may share it."""

    def __init__(self, source: SpoolSource | None) -> None:
        self.size = 0
        self.usable = True
        self._source = source
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the spool)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close).atexit = False
        if source is not None:
            weakref.finalize(self, source.close).atexit = False

    def fill(self, waiter: Waiter) -> int:
        """Take all that the source has, and return the size."""
        while self._grow(waiter):
            pass
        return self.size

    def read(self, offset: int, end: int, waiter: Waiter) -> bytes:
        while self.size <= offset:
            waiter.check()
            if self._lock.acquire(timeout=POLL_SECONDS):
                try:
                    if self.size <= offset and not self._grow(waiter):
                        self.usable = False
                        return b""
                finally:
                    self._lock.release()
        length = min(end - offset, self.size - offset, _PIECE_BYTES)
        return os.pread(self._file.fileno(), length, offset)

    def download(self, stat: Stat, offset: int, length: int, waiter: Waiter) -> Download:
        return PieceDownload(stat, offset, length, waiter, partial(self.read, waiter=waiter))

    def _grow(self, waiter: Waiter) -> bool:
        if not self.usable:
            raise transient(path_error(ConnectionError, waiter.path, "The download broke off"))
        try:
            piece = self._source.receive(waiter) if self._source else b""
            self.append(memoryview(piece), waiter.path)
        except BaseException:
            self.usable = False  # A piece may be lost, which would leave a gap.
            raise
        return bool(piece)

    def append(self, piece: memoryview, path: str) -> None:
        while piece:
            try:
                count = os.pwrite(self._file.fileno(), piece, self.size)
            except OSError as error:
                cause = f"{error.strerror}, in a temporary copy under {tempfile.gettempdir()}"
                raise OSError(error.errno, cause, path) from None
            self.size, piece = self.size + count, piece[count:]


class SpoolCache:
    """The latest spools, by path and version. One that drops out lives on for its readers."""

    def __init__(self) -> None:
        self._spools: LRUCache[tuple[str, str | None], tuple[Stat, Spool]] = LRUCache(_KEPT_FILES)
        self._lock = threading.Lock()

    def add(self, path: str, stat: Stat, spool: Spool) -> Spool:
        """Returns the spool to read: an earlier one of the same version, if there is one."""
        with self._lock:
            found = self._spools.get((path, stat.version))
            if found is None or not found[1].usable:
                found = self._spools[path, stat.version] = (stat, spool)
        return found[1]

    def add_bytes(self, path: str, stat: Stat, data: bytes) -> Spool:
        spool = Spool(None)
        spool.append(memoryview(data), path)
        return self.add(path, stat, spool)

    def download(
        self, version: str | None, offset: int, length: int, waiter: Waiter
    ) -> Download | None:
        with self._lock:
            found = self._spools.get((waiter.path, version))
        if found is None or not found[1].usable:
            return None
        return found[1].download(found[0], offset, length, waiter)

    def clear(self) -> None:
        with self._lock:
            self._spools.clear()
