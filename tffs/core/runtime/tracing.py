"""Records a program's remote reads, to size a cache by. docs/stored-formats.md has the format."""

import os
from collections.abc import Iterable
from typing import Literal

from tffs._interpreter.forks import hold_forks
from tffs.cache.names import FileKey
from tffs.core.runtime.logs import log
from tffs.errors import hide_secrets

FORMAT_VERSION = 2

Bulk = Literal["model", "samples", "other"]
"""What a bulk read is for. The disk tier admits a model at once, and memory may keep samples."""


class Trace:
    """Each record is one write to a file opened for appending, so processes can share it."""

    def __init__(self, path: str) -> None:
        with hold_forks():
            import json  # Few programs trace, and it adds 3 ms to every start.
        self._dumps = json.dumps
        self._path = path
        self._failed = False
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115 (closed by `close`)
        self._append({"format": "tffs-trace", "version": FORMAT_VERSION})

    def record(self, file: FileKey, spans: Iterable[tuple[int, int]], bulk: Bulk | None) -> None:
        """Note the start and end of each range that one call reads."""
        inside = [[start, end - start] for start, end in spans if end > start]
        if inside:
            path = hide_secrets(file.name[1])
            where = {"path": path, "file_version": file.version, "size": file.size}
            self._append({"process": os.getpid(), **where, "ranges": inside, "bulk": bulk})

    def close(self) -> None:
        self._failed = True
        self._file.close()

    def _append(self, record: dict[str, object]) -> None:
        if not self._failed:
            try:
                self._file.write(self._dumps(record).encode() + b"\n")
            except (OSError, ValueError) as error:
                self._failed = True
                log.warning("The trace %s ends here: %s", self._path, error)
