"""The folder that keeps each file's index, and through which processes share the work.

A process claims a file with a marker beside its index. If two processes index a file, no harm is
done. So after a request for a claim fails, none is made.
"""

import contextlib
import hashlib
import json
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator

from tffs.core import tree, user_cache_dir
from tffs.core.runtime import Progress, TaskGroup, log
from tffs.core.shared import Claims
from tffs.core.store import Location, PathLike
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import read_range
from tffs.datasets.formats import sample_index
from tffs.datasets.index.scan import TextOptions, scan
from tffs.errors import FileChangedError
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name
from tffs.plugin import Condition, Stat

# Parsing holds the GIL, so more files at once would only take memory.
_SCANS_AT_ONCE = 16

_ABANDONED_SECONDS = 10.0
_POLL_SECONDS = 0.2

# Stands for a claim that is in the way, but that this user may not look at.
_UNSEEN = Stat(0, 0, is_dir=False, version="")

_CLAIM = re.compile(r"[0-9a-f]{32}\.v\d+\.claim")


class IndexStore:
    """With `must_store`, an index that cannot be written is an error, rather than a warning."""

    def __init__(
        self,
        files: PinnedFiles,
        index_dir: PathLike | None,
        *,
        must_store: bool = False,
        options: TextOptions | None = None,
    ) -> None:
        self._files = files
        self._options = options or TextOptions()
        self._uses_claims = True
        self._must_store = must_store
        self._is_writable = True
        self._claims = Claims(files.core.tasks, _ABANDONED_SECONDS)
        self._found: dict[int, tuple[sample_index.FileSummary, bytes]] = {}  # Still compressed.
        self.directory = index_directory(files, index_dir)

    def read(self) -> list[int]:
        """Read the indexes that are there. Returns the files that have none."""
        files = range(len(self._files.paths))
        self._files.core.tasks.run_all(lambda tasks, file: self._read(file), files)
        return [file for file in files if file not in self._found]

    def build(self, missing: Iterable[int], progress: Progress) -> None:
        """Index these files, or wait for the processes that do. `progress` counts their bytes."""
        if not (missing := list(missing)):
            return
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
        self._remove_dead_claims()

    def identity(self, file: int) -> sample_index.Identity:
        path, size, version = self._files.identity(file)
        options = self._options
        read_as = list(options) if options.structure(base_name(path)) else options.wide
        return path, size, f"{version} {read_as}" if read_as else version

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
            summary = sample_index.check(data, self.identity(file))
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
        claim, stat = self._claim(file), None
        with self._optional(), contextlib.suppress(PermissionError):
            stat = claim.find(fresh=True) if self._uses_claims else None
        if (stat and self._claims.is_live(claim, stat)) or self._read(file):
            return
        is_claimed = False
        with self._optional():
            if self._uses_claims:
                is_claimed = self._claims.take(claim, stat)
                if not is_claimed and (stat or self._claims.is_live(claim, _UNSEEN)):
                    return
        try:
            self._build(file, advance)
        finally:
            if is_claimed:
                with self._optional():
                    self._claims.release(claim)

    def _build(self, file: int, advance: Callable[[int], None]) -> None:
        refreshed = time.monotonic()

        def keep_claim(count: int) -> None:
            nonlocal refreshed
            advance(count)
            if self._uses_claims and time.monotonic() - refreshed > self._claims.renewal_seconds:
                refreshed = time.monotonic()
                with self._optional():
                    self._claims.renew(self._claim(file))

        summary, spans = scan(self._files, file, keep_claim, self._options)
        data = sample_index.encode(self.identity(file), summary, spans)
        self._found[file] = summary, data
        try:
            index = self._locate(file, "index")
            self._files.core.uploads.write_bytes(index, memoryview(data), Condition())
        except OSError as error:
            if self._must_store:
                raise
            if self._is_writable:
                self._is_writable = self._uses_claims = False
                log.warning("The index is not kept. Pass an index_dir that is writable: %s", error)

    def _remove_dead_claims(self) -> None:
        """A killed process leaves its claims, also on files that nobody will index again."""
        folder = self.directory.with_few_tries()
        with contextlib.suppress(OSError):
            entries = dict(tree.children(folder)) if self._uses_claims else {}
            for name, stat in entries.items():
                if _CLAIM.fullmatch(name) and (
                    self._claims.is_expired(stat) or name.replace(".claim", ".index") in entries
                ):
                    self._claims.release(folder.child(name))

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        """Around a request for a claim."""
        try:
            yield
        except OSError:
            self._uses_claims = False

    def _claim(self, file: int) -> Location:
        return self._locate(file, "claim").with_few_tries()

    def _locate(self, file: int, ending: str) -> Location:
        # The name covers the version, since machines may each have their own file of this path.
        digest = hashlib.sha256(json.dumps(self.identity(file)).encode()).hexdigest()[:32]
        return self.directory.child(f"{digest}.v{sample_index.VERSION}.{ending}")


def index_directory(files: PinnedFiles, index_dir: PathLike | None) -> Location:
    if index_dir is None:
        index_dir = os.path.join(user_cache_dir(), "index")
    store, path = files.core.locate(index_dir)
    return Location(store, os.path.abspath(path) if store.scheme == "file" else path)
