"""A run's checkpoints in the store, and the record of which is the latest whole one."""

import contextlib
import json
import os
from collections.abc import Iterator

import tffs
from tffs.errors import UnsupportedError, path_error

_VERSION = 1

# What tells a reader that a sharded checkpoint is there: torch.distributed's, and DeepSpeed's.
INDEXES = [".metadata", "latest"]


class RunFolder:
    """The record also names what is being written or removed, for the next job to clear away.

    docs/stored-formats.md describes it. Only rank 0 changes it.
    """

    def __init__(self, path: str, extension: str) -> None:
        self._prefix, self._extension = os.path.join(path, ""), extension
        self._record = f"{self._prefix}latest.json"

    def latest(self) -> str | None:
        """Where the record names none, as in a folder of ModelCheckpoint's, the newest file."""
        if (latest := self._recorded("latest")) and tffs.exists(latest):
            return latest
        files = {path for path, is_folder in self.checkpoints() if not is_folder}
        files -= {self._recorded("unfinished")}
        return max(files, key=lambda path: (tffs.stat(path).mtime_ns, path), default=None)

    def checkpoints(self) -> Iterator[tuple[str, bool]]:
        """Each one's path, and whether it is a folder."""
        for top, folders, files in tffs.walk(self._prefix):
            for names in (folders, files):
                for name in names:
                    if name.endswith(self._extension):
                        yield os.path.join(top, name), names is folders
            folders[:] = [name for name in folders if not name.endswith(self._extension)]

    def begin(self, path: str) -> None:
        if not tffs.exists(path):
            self._write(self.latest(), path)

    def commit(self, path: str, *, is_latest: bool) -> None:
        self._write(path if is_latest else self.latest(), None)

    def remove(self, path: str) -> None:
        if path.startswith(self._prefix):  # A job that starts from another run's would prune that.
            self._write(self.latest(), path)
            self.clear_unfinished()

    def clear_unfinished(self) -> None:
        if path := self._recorded("unfinished"):
            is_folder = tffs.isdir(path)
            for file in [f"{path}/{index}" for index in INDEXES] if is_folder else [path]:
                with contextlib.suppress(FileNotFoundError):
                    tffs.remove(file)
            if is_folder and tffs.exists(path):
                tffs.rmtree(path)

    def _recorded(self, key: str) -> str | None:
        try:
            record = json.loads(tffs.read_bytes(self._record))
        except FileNotFoundError:
            return None
        if record.get("version") != _VERSION:
            cause = "A newer tffs or another program wrote this. Upgrade, or use another folder"
            raise path_error(UnsupportedError, self._record, cause)
        return self._prefix + record[key] if record[key] else None

    def _write(self, latest: str | None, unfinished: str | None) -> None:
        paths = {"latest": latest, "unfinished": unfinished}
        names = {key: path and path.removeprefix(self._prefix) for key, path in paths.items()}
        tffs.write_bytes(self._record, json.dumps({"version": _VERSION, **names}).encode())
