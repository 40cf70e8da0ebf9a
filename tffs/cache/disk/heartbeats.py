"""How a process that waits for another's download tells a slow one from a stalled one.

The downloader writes the time into a table in the lock file while bytes arrive. The table is only
a hint: keys that share a slot overwrite each other, which loses some beats.
"""

import contextlib
import os
import struct
import time

from tffs.cache.disk.locks import KeyLocks

_BEAT = struct.Struct("<QQ")  # A key and a time.
_SLOTS = 251

# How often a download beats. A quicker download never does.
_BEAT_SECONDS = 0.5


class Heartbeat:
    """The heartbeat of one lock's download. The holder calls `beat`, and a waiter `wait`."""

    def __init__(self, locks: KeyLocks, key: int) -> None:
        self._locks, self._key = locks, key
        self._offset = key % _SLOTS * _BEAT.size
        self._sent_at = time.monotonic()
        self._last_heard = 0
        self.silent_seconds = 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) - self._sent_at >= _BEAT_SECONDS:
            self._sent_at = now
            with contextlib.suppress(OSError):
                beat = _BEAT.pack(self._key, time.time_ns())
                os.pwrite(self._locks.descriptor, beat, self._offset)

    def wait(self, expected_seconds: float = 0.0) -> None:
        """Sleep briefly. `silent_seconds` then counts the sleep since the last beat."""
        pause = min(0.002 + self.silent_seconds / 10 + expected_seconds, 0.1)
        time.sleep(pause)
        self.silent_seconds += pause
        with contextlib.suppress(OSError, struct.error):
            key, moment = _BEAT.unpack(os.pread(self._locks.descriptor, _BEAT.size, self._offset))
            if key == self._key and moment != self._last_heard:
                self._last_heard, self.silent_seconds = moment, 0.0
