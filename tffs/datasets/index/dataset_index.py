"""The index of a whole dataset. A large one is a mapped file, which a machine's processes share."""

import fcntl
import hashlib
import json
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy
import xxhash

from tffs.core.runtime import bytes_bar, log
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.formats.sample_index import SPAN, VERSION, FileSummary, Spans
from tffs.datasets.index.scan import TextOptions
from tffs.datasets.index.store import IndexStore

# Up to 12 MB, a copy in each process does no harm.
_MOST_IN_MEMORY = 1_000_000

# A mapped file that was not opened for this long is deleted. Its users keep their map.
_KEPT_SECONDS = 24 * 3600

# Quicker indexing shows no bar.
_BAR_DELAY_SECONDS = 0.5


class DatasetIndex(NamedTuple):
    summaries: list[FileSummary]
    spans: Spans
    """The spans of all the files, one file after another."""

    @property
    def is_large(self) -> bool:
        return len(self.spans) > _MOST_IN_MEMORY


def load_index(files: PinnedFiles, index_dir: str | None, options: TextOptions) -> DatasetIndex:
    """Reads each file's stored index, and first builds those that are missing."""
    store, numbers = IndexStore(files, index_dir, options=options), range(len(files.paths))
    identity = repr(
        [VERSION, FileSummary._fields, store.directory.path, *map(store.identity, numbers)]
    )
    folder = Path(tempfile.gettempdir(), f"tffs-index-{os.getuid()}")
    path = folder / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if index := _map(path):
        return index
    if missing := store.read():
        size = sum(files.sizes[file] for file in missing)
        with bytes_bar("Indexing", size, delay=_BAR_DELAY_SECONDS, mininterval=1) as progress:
            store.build(missing, progress)
    summaries = [store.summary(file) for file in numbers]
    if sum(sum(each.segments) for each in summaries) > _MOST_IN_MEMORY:
        try:
            return _share(path, summaries, map(store.spans, numbers))
        except OSError as error:
            log.warning("This process keeps its own copy of the index. Set TMPDIR: %s", error)
    return DatasetIndex(summaries, numpy.concatenate(list(map(store.spans, numbers))))


def _share(path: Path, summaries: list[FileSummary], spans: Iterator[Spans]) -> DatasetIndex:
    """Writes and maps a file of: the spans, the summaries as JSON, their offset, and a hash."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_own(path.parent):
        raise PermissionError(f"{str(path.parent)!r} belongs to another user")
    with open(path.parent / "lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if index := _map(path):
            return index
        for old in path.parent.iterdir():
            if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                old.unlink()
        with tempfile.NamedTemporaryFile(dir=path.parent) as file:
            digest = xxhash.xxh3_64()

            def write(data: bytes) -> None:
                digest.update(data)
                file.write(data)

            for some in spans:
                write(some.tobytes())
            write(json.dumps(summaries).encode() + file.tell().to_bytes(8))
            write(digest.digest())
            file.flush()
            path.unlink(missing_ok=True)
            os.link(file.name, path)
    if index := _map(path):
        return index
    raise OSError(f"{str(path)!r} cannot be mapped")


def _map(path: Path) -> DatasetIndex | None:
    try:
        if not _is_own(path.parent):
            return None
        with open(path, "rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        os.utime(path)
    except (OSError, ValueError):
        return None
    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        return None
    end = int.from_bytes(data[-16:-8])
    summaries = [FileSummary(*each) for each in json.loads(bytes(data[end:-16]))]
    return DatasetIndex(summaries, numpy.frombuffer(data[:end], SPAN))


def _is_own(folder: Path) -> bool:
    return folder.lstat().st_uid == os.getuid()
