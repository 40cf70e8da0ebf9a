"""The version of each large file that was seen last. Only a hint, so it needs no lock."""

import contextlib
import io
import json
import os
import zlib

from tffs.cache.names import FileKey, Name

# Files that fall into one slot displace each other, which bounds the table at 64 KiB.
_SLOTS = 256
_SLOT_BYTES = 256

_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK


class RecentVersions:
    def __init__(self, root: str) -> None:
        self._path = os.path.join(root, "recent")

    def note(self, file: FileKey) -> None:
        if len(record := _record(file)) == _SLOT_BYTES:
            self._write(file.name, record)

    def forget(self, name: Name) -> None:
        self._write(name, bytes(_SLOT_BYTES))

    def recall(self, name: Name) -> FileKey | None:
        with contextlib.suppress(OSError, TypeError, ValueError), self._opened() as table:
            record = os.pread(table.fileno(), _SLOT_BYTES, _offset(name))
            version, size, _ = json.loads(record)
            if record == _record(file := FileKey(name, version, size)):
                return file
        return None

    def _write(self, name: Name, record: bytes) -> None:
        with contextlib.suppress(OSError), self._opened() as table:
            os.pwrite(table.fileno(), record, _offset(name))

    def _opened(self) -> io.FileIO:
        return io.FileIO(os.open(self._path, _FLAGS, 0o600))


def _record(file: FileKey) -> bytes:
    checksum = zlib.crc32(json.dumps(file).encode())
    return json.dumps([file.version, file.size, checksum]).encode().ljust(_SLOT_BYTES)


def _offset(name: Name) -> int:
    return zlib.crc32(json.dumps(name).encode()) % _SLOTS * _SLOT_BYTES
