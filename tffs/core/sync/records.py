"""What earlier syncs found equal, so that the next one need not read it again.

An entry says that two exact versions hold the same bytes, which stays true whatever happens later.
So a record may be old, lost or replaced by another process's, at no cost but time.
"""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Container

from tffs.core.runtime import log
from tffs.core.settings import user_cache_dir
from tffs.core.store import Location
from tffs.core.sync.comparing import File

# A killed process loses the entries of at most this long.
_SAVE_SECONDS = 10

# Each save deletes the records that have not been used for this long.
_KEPT_UNUSED_SECONDS = 90 * 24 * 3600


class SyncRecord:
    """One JSON file for a pair of trees, whichever is the source. Threads may share it."""

    def __init__(self, source: Location, target: Location, names: Container[str]) -> None:
        """Load the entries for `names`, and drop all others."""
        tops = [(store, path.removesuffix("/")) for store, path in (source.name, target.name)]
        self._is_reversed = tops != sorted(tops)
        self._directory = os.path.join(user_cache_dir(), "sync")
        name = hashlib.sha256(ascii(sorted(tops)).encode()).hexdigest()
        self._path = os.path.join(self._directory, f"{name}.json")
        self._stamps = {name: both for name, both in self._load().items() if name in names}
        self._lock = threading.Lock()
        self._is_changed = False
        self._saved_at = time.monotonic()

    def has(self, name: str, source: File, target: File) -> bool:
        return self._stamps.get(name) == self._joined(source, target)

    def add(self, name: str, source: File, target: File) -> None:
        if source.has_stamp and target.has_stamp:
            self._stamps[name], self._is_changed = self._joined(source, target), True

    def save_if_due(self) -> None:
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        with self._lock:
            if self._is_changed:
                self._is_changed = False
                try:
                    self._write()
                except OSError as error:
                    self._saved_at = float("inf")
                    log.warning("The next sync may be slower, for want of a record: %s", error)

    def _joined(self, source: File, target: File) -> str:
        first, second = (target, source) if self._is_reversed else (source, target)
        return f"{first.stamp} {second.stamp}"

    def _load(self) -> dict[str, str]:
        try:
            with open(self._path, "rb") as file:
                return dict(json.load(file))
        except (OSError, TypeError, ValueError):
            return {}

    def _write(self) -> None:
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        temporary = f"{self._path}.{os.urandom(8).hex()}"
        with open(temporary, "w") as file:
            file.write(json.dumps(self._stamps.copy()))
        os.replace(temporary, self._path)
        with contextlib.suppress(FileNotFoundError), os.scandir(self._directory) as others:
            for other in others:
                status = other.stat()
                if max(status.st_atime, status.st_mtime) < time.time() - _KEPT_UNUSED_SECONDS:
                    os.unlink(other)
