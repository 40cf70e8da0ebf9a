"""Temporary copies of files that a store serves only whole.

Without them, every range of such a file would cost all the bytes before it.
"""

import os
import tempfile
import threading
import weakref
from typing import IO, Protocol

from cachetools import LRUCache

from tffs.plugin import Download, Stat, path_error, transient
from tffs_fsspec.waiting import POLL_SECONDS, Patience, Pieces

_KEPT_FILES = 8
_PIECE_BYTES = 1 << 20


class Source(Protocol):
    def receive(self, patience: Patience) -> bytes:
        """The next bytes, or none at the end."""

    def close(self) -> None: ...


class Spool:
    """Takes no more from its source than its readers have asked for. Threads may share it."""

    def __init__(self, source: Source) -> None:
        self.size = 0
        self.usable = True
        self._source = source
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the spool)
        self._lock = threading.Lock()
        weakref.finalize(self, _release, source, self._file).atexit = False

    def fill(self, patience: Patience) -> int:
        """Take all that the source has, and return the size."""
        while self._grow(patience):
            pass
        return self.size

    def read(self, offset: int, length: int, patience: Patience) -> bytes:
        while self.size <= offset:
            patience.check()
            if self._lock.acquire(timeout=POLL_SECONDS):
                try:
                    if self.size <= offset and not self._grow(patience):
                        self.usable = False
                        return b""
                finally:
                    self._lock.release()
        return os.pread(self._file.fileno(), min(length, self.size - offset), offset)

    def _grow(self, patience: Patience) -> bool:
        if not self.usable:
            raise transient(path_error(ConnectionError, patience.path, "The download broke off"))
        try:
            piece = self._source.receive(patience)
            self._store(memoryview(piece), patience.path)
        except BaseException:
            self.usable = False  # A piece may be lost, which would leave a gap.
            raise
        return bool(piece)

    def _store(self, piece: memoryview, path: str) -> None:
        while piece:
            try:
                count = os.pwrite(self._file.fileno(), piece, self.size)
            except OSError as error:
                cause = f"{error.strerror}, in a temporary copy under {tempfile.gettempdir()}"
                raise OSError(error.errno, cause, path) from None
            self.size, piece = self.size + count, piece[count:]


class Spools:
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

    def read(
        self, version: str | None, offset: int, length: int, patience: Patience
    ) -> Download | None:
        with self._lock:
            found = self._spools.get((patience.path, version))
        if found is None or not found[1].usable:
            return None
        return SpoolDownload(*found, offset, length, patience)

    def clear(self) -> None:
        with self._lock:
            self._spools.clear()


class SpoolDownload(Pieces):
    def __init__(
        self, stat: Stat, spool: Spool, offset: int, length: int, patience: Patience
    ) -> None:
        super().__init__(stat, offset, length, patience)
        self._spool = spool

    def _next_piece(self) -> bytes:
        length = min(self._end - self._position, _PIECE_BYTES)
        return self._spool.read(self._position, length, self._patience)


def _release(source: Source, file: IO[bytes]) -> None:
    source.close()
    file.close()
