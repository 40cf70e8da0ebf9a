"""The folder that keeps each file's index, and through which processes share the work.

A process claims a file by creating a marker beside its index, and rewrites the marker while it
works. A marker that stops changing is taken over. If two processes index a file, no harm is done.
"""

import contextlib
import hashlib
import json
import os
import random
import time
from collections.abc import Callable, Iterable

from tffs.core import user_cache_dir
from tffs.core.runtime import Progress, TaskGroup, log
from tffs.core.store import Location, PathLike
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import read_range
from tffs.datasets.formats import sample_index
from tffs.datasets.index.scan import scan
from tffs.errors import FileChangedError
from tffs.formats.errors import Damaged
from tffs.plugin import Condition

# Parsing holds the GIL, so more files at once would only take memory.
_SCANS_AT_ONCE = 16

_REFRESH_SECONDS = 2.0
_ABANDONED_SECONDS = 10.0
_POLL_SECONDS = 0.2


class IndexStore:
    """With `must_store`, an index that cannot be written is an error, rather than a warning."""

    def __init__(
        self, files: PinnedFiles, index_dir: PathLike | None, *, must_store: bool = False
    ) -> None:
        self._files = files
        self._must_store = must_store
        self._is_writable = True
        # The version of each other process's claim, and when that was first seen.
        self._claims: dict[int, tuple[str, float]] = {}
        self._found: dict[int, tuple[sample_index.FileSummary, bytes]] = {}  # Still compressed.
        self.directory = index_directory(files, index_dir)

    def read(self) -> list[int]:
        """Read the indexes that are there. Returns the files that have none."""
        files = range(len(self._files.paths))
        self._files.core.tasks.run_all(lambda tasks, file: self._read(file), files)
        return [file for file in files if file not in self._found]

    def build(self, missing: Iterable[int], progress: Progress) -> None:
        """Index these files, or wait for the processes that do. `progress` counts their bytes."""
        missing = list(missing)
        random.Random().shuffle(missing)  # Processes that start together then seldom collide.

        def obtain(tasks: TaskGroup, file: int) -> None:
            left = self._files.sizes[file]

            def advance(count: int) -> None:
                nonlocal left
                tasks.check()
                left -= count
                progress(count)

            self._try_to_obtain(file, advance)
            if file in self._found:
                progress(left)

        while missing:
            self._files.core.tasks.run_all(obtain, missing, at_once=_SCANS_AT_ONCE)
            if missing := [file for file in missing if file not in self._found]:
                time.sleep(_POLL_SECONDS)

    def summary(self, file: int) -> sample_index.FileSummary:
        return self._found[file][0]

    def spans(self, file: int) -> sample_index.Spans:
        return sample_index.decode_spans(self._found[file][1])

    def _read(self, file: int) -> bool:
        location = self._locate(file, "index")
        location.invalidate()
        try:
            with self._files.core.snapshots.pin(location, [(0, 1 << 62)]) as snapshot:
                data = bytes(read_range(snapshot, 0, snapshot.stat.size))
            summary = sample_index.check(data, self._files.identity(file))
        except (FileNotFoundError, NotADirectoryError, PermissionError, FileChangedError):
            return False  # S3 denies a missing key to those who may not list.
        except Damaged as damage:
            log.info("%s: %r", damage, location.path)
            return False
        finally:
            location.invalidate()
        self._found[file] = summary, data
        return True

    def _try_to_obtain(self, file: int, advance: Callable[[int], None]) -> None:
        """Read the file's index or build it, unless another process is at work on it."""
        claim, version = self._locate(file, "claim"), ""
        with contextlib.suppress(OSError):
            if stat := claim.find(fresh=True):
                version = stat.version
        if file not in self._claims or self._claims[file][0] != version:
            self._claims[file] = version, time.monotonic()
        is_overdue = time.monotonic() - self._claims[file][1] > _ABANDONED_SECONDS
        if (version and not is_overdue) or self._read(file):
            return
        try:
            if self._is_writable:
                self._write(claim, os.urandom(8), Condition(must_be_absent=not is_overdue))
        except OSError as error:
            # The store may only lack conditional writes. If not, writing the index says so.
            if isinstance(error, FileExistsError) and not is_overdue:
                return
        try:
            self._build(file, advance)
        finally:
            with contextlib.suppress(OSError):
                claim.store.delete(claim.path)

    def _build(self, file: int, advance: Callable[[int], None]) -> None:
        refreshed = time.monotonic()

        def keep_claim(count: int) -> None:
            nonlocal refreshed
            advance(count)
            if self._is_writable and time.monotonic() - refreshed > _REFRESH_SECONDS:
                refreshed = time.monotonic()
                with contextlib.suppress(OSError):
                    self._write(self._locate(file, "claim"), os.urandom(8), Condition())

        summary, spans = scan(self._files, file, keep_claim)
        data = sample_index.encode(self._files.identity(file), summary, spans)
        self._found[file] = summary, data
        try:
            self._write(self._locate(file, "index"), data, Condition())
        except OSError as error:
            if self._must_store:
                raise
            if self._is_writable:
                self._is_writable = False
                log.warning("The index is not kept. Pass an index_dir that is writable: %s", error)

    def _write(self, location: Location, data: bytes, condition: Condition) -> None:
        self._files.core.uploads.write_bytes(location, memoryview(data), condition)

    def _locate(self, file: int, ending: str) -> Location:
        # The name covers the version, since machines may each have their own file of this path.
        digest = hashlib.sha256(json.dumps(self._files.identity(file)).encode()).hexdigest()[:32]
        return self.directory.child(f"{digest}.v{sample_index.VERSION}.{ending}")


def index_directory(files: PinnedFiles, index_dir: PathLike | None) -> Location:
    if index_dir is None:
        index_dir = os.path.join(user_cache_dir(), "index")
    store, path = files.core.locate(index_dir)
    return Location(store, os.path.abspath(path) if store.scheme == "file" else path)
