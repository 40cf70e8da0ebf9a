"""The public FileSystem. Each method checks its arguments and hands on to one module."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import IO, TYPE_CHECKING, Any, Self, Unpack, overload

from tffs._interpreter.forks import hold_forks
from tffs.core import read, tree
from tffs.core.components import Components
from tffs.core.opening import ReadBinary, ReadText, TextOptions, WriteBinary, WriteText, open_file
from tffs.core.runtime import byte_view
from tffs.core.settings import UNSET, Settings, read_settings
from tffs.core.store import PathLike, as_text
from tffs.errors import hide_secrets
from tffs.plugin import Condition, Stat

if TYPE_CHECKING:
    from tffs.core.opening import BinaryReader, BinaryWriter
    from tffs.core.sync import SyncResult
    from tffs.core.write import TextWriter

_ONE_PATH = (str, os.PathLike)


class FileSystem:
    """Files on any backend, behind one set of caches. Threads and forked children may share it.

    A scalar setting that is left out comes from its variable (`TFFS_MEMORY_CACHE_SIZE` and so
    on), or else has the default shown here. Sizes are bytes, or text such as "512MiB".

    Args:
        memory_cache_size: Cached blocks and read-ahead together ("512MiB"). 0 keeps nothing.
        block_size: The unit of caching, and what a small random read fetches ("256KiB").
        max_block_age: Seconds after which a block leaves memory (None: no limit).
        stat_ttl: Seconds for which someone else's change may go unseen (5.0).
        disk_cache_dir: A directory for the disk tier, which processes share (None: no such tier).
        disk_cache_size: The most that the disk tier holds (None: half of the disk's room).
        shared_cache: A folder or URL that several machines reach, for a cache between their disks
            and the store (None: no such tier). A URL's query replaces its scheme's `options`.
        shared_cache_size: About the most that the shared cache holds (None: no limit).
        trace_file: A local file to which remote reads are logged, to size a cache by (None).
        max_connections: The most requests open to one store (None: as many as the link rewards).
        retry_time: Seconds for which a store that has answered before may be away (300).
        hedge: Whether a request that takes far longer than usual is repeated (True).
        options: Each backend's options by scheme, such as `{"s3": {"endpoint_url": ...}}`.
    """

    def __init__(
        self,
        *,
        memory_cache_size: int | str = UNSET,
        block_size: int | str = UNSET,
        max_block_age: float | None = UNSET,
        stat_ttl: float = UNSET,
        disk_cache_dir: PathLike | None = UNSET,
        disk_cache_size: int | str | None = UNSET,
        shared_cache: PathLike | None = UNSET,
        shared_cache_size: int | str | None = UNSET,
        trace_file: PathLike | None = UNSET,
        max_connections: int | None = UNSET,
        retry_time: float = UNSET,
        hedge: bool = UNSET,
        options: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        settings = read_settings(
            options,
            memory_cache_size=memory_cache_size,
            block_size=block_size,
            max_block_age=max_block_age,
            stat_ttl=stat_ttl,
            disk_cache_dir=disk_cache_dir,
            disk_cache_size=disk_cache_size,
            shared_cache=shared_cache,
            shared_cache_size=shared_cache_size,
            trace_file=trace_file,
            max_connections=max_connections,
            retry_time=retry_time,
            hedge=hedge,
        )
        self._core = Components(settings)

    # Reading and writing.

    @overload
    def open(self, path: PathLike, mode: ReadBinary) -> BinaryReader: ...
    @overload
    def open(self, path: PathLike, mode: WriteBinary) -> BinaryWriter: ...
    @overload
    def open(self, path: PathLike, mode: WriteText, **text: Unpack[TextOptions]) -> TextWriter: ...
    @overload
    def open(
        self, path: PathLike, mode: ReadText = "r", **text: Unpack[TextOptions]
    ) -> io.TextIOWrapper: ...
    @overload
    def open(self, path: PathLike, mode: str, **text: Unpack[TextOptions]) -> IO[Any]: ...
    def open(
        self,
        path: PathLike,
        mode: str = "r",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> Any:
        """Open a file as built-in `open` does, in mode r, w, x or a, as text or with b.

        A reader sees one version of the file. A writer publishes all or nothing, on `close()` or a
        clean exit from `with`; its `discard()` leaves the target as it was. A writer cannot seek,
        and after a failed `write()` its `close()` raises too.
        """
        return open_file(self._core, path, mode, encoding, errors, newline)

    def read_bytes(self, path: PathLike, offset: int = 0, length: int | None = None) -> bytes:
        """Read `length` bytes at `offset`, or as many as the file has from there."""
        return read.read_bytes(self._core.snapshots, self._core.locate(path), offset, length)

    def read_into(self, path: PathLike, buffer: Any, offset: int = 0) -> int:
        """Fill a writable, contiguous buffer from `offset`. Returns how many bytes were read."""
        return read.read_into(self._core.snapshots, self._core.locate(path), buffer, offset)

    def read_ranges(self, path: PathLike, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read each (offset, length) of one version, in merged parallel requests."""
        return read.read_ranges(self._core.snapshots, self._core.locate(path), ranges)

    def read_many(self, paths: Iterable[PathLike]) -> Iterator[bytes]:
        """Yield each file's bytes in order, while later files are fetched in parallel."""
        if isinstance(paths, _ONE_PATH):
            raise TypeError(
                hide_secrets(f"Expected a list of paths, not the single path {paths!r}")
            )
        core = self._core
        return read.read_many(core.snapshots, core.tasks, core.budget, core.locate, paths)

    def write_bytes(
        self, path: PathLike, data: Any, *, overwrite: bool = True, if_version: str | None = None
    ) -> Stat:
        """Write a whole file, all or nothing.

        Raises FileExistsError if it exists and `overwrite` is false, and FileChangedError unless
        it is at the `Stat.version` given as `if_version`.
        """
        location = self._core.locate(path)
        if if_version is not None and not (overwrite and isinstance(if_version, str)):
            raise ValueError(
                f"if_version must be a Stat.version, with overwrite=True: {location.path!r}"
            )
        view = byte_view(data)
        condition = Condition(must_be_absent=not overwrite, version=if_version)
        return self._core.uploads.write_bytes(location, view, condition)

    # Asking.

    def stat(self, path: PathLike) -> Stat:
        """Describe a file or directory, as it was at most `stat_ttl` ago."""
        return self._core.locate(path).stat()

    def exists(self, path: PathLike) -> bool:
        """Whether anything is there. Denied access or an unreachable store raises."""
        return self._core.locate(path).find() is not None

    def isdir(self, path: PathLike) -> bool:
        """Whether a directory is there, and no file of the same name."""
        location = self._core.locate(path)
        try:
            stat = location.find()
        except PermissionError:  # A policy for `team/*` hides `team`, but not `team/`.
            if location.child("").find() is None:
                return False
            raise
        return stat is not None and stat.is_dir

    def isfile(self, path: PathLike) -> bool:
        """Whether a file is there."""
        stat = self._core.locate(path).find()
        return stat is not None and not stat.is_dir

    def listdir(self, path: PathLike) -> list[str]:
        """The names in a directory, sorted. Always asks the store."""
        return list(tree.list_directory(self._core.locate(path)))

    def walk(
        self,
        top: PathLike,
        *,
        topdown: bool = True,
        onerror: Callable[[OSError], object] | None = None,
        followlinks: bool = False,
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield (directory, subdirectories, files) as `os.walk` does, sorted.

        With no `onerror`, a remote store's errors other than "missing" are raised. On S3 the whole
        tree is listed at once, so pruning saves no request.
        """
        return tree.walk(
            self._core.locate,
            str(as_text(top)),
            topdown=topdown,
            onerror=onerror,
            followlinks=followlinks,
        )

    def glob(
        self, pattern: PathLike, *, recursive: bool = True, include_hidden: bool = False
    ) -> list[str]:
        """The paths that match, sorted, as `glob.glob` finds them. `**` spans directories."""
        tasks, locate, text = self._core.tasks, self._core.locate, as_text(pattern)
        found = tree.glob(tasks, locate, text, recursive=recursive, include_hidden=include_hidden)
        return list(map(str, found))  # A caller's own paths need not hide their secrets.

    # Changing names.

    def mkdir(self, path: PathLike) -> None:
        """Make a directory whose parent exists. On S3, two racing calls may both succeed."""
        location = self._core.locate(path)
        tree.make_directory(location, parents=False, exist_ok=False)

    def makedirs(self, path: PathLike, *, exist_ok: bool = False) -> None:
        """Make a directory and its missing parents."""
        location = self._core.locate(path)
        tree.make_directory(location, parents=True, exist_ok=exist_ok)

    def remove(self, path: PathLike) -> None:
        """Delete a file."""
        tree.remove_file(self._core.locate(path))

    def rmdir(self, path: PathLike) -> None:
        """Delete an empty directory."""
        tree.remove_directory(self._core.locate(path))

    def rmtree(self, path: PathLike) -> None:
        """Delete a directory and all that is in it. Never follows a symbolic link."""
        tree.remove_tree(self._core.tasks, self._core.locate(path))

    def copy(self, src: PathLike, dst: PathLike, *, overwrite: bool = False) -> None:
        """Copy a file or tree to the exact name `dst`, on any backend.

        `overwrite` lets a file replace a file, and a tree an empty directory. Trees never merge.
        """
        core = self._core
        tree.copy(core.tasks, core.copier, core.locate(src), core.locate(dst), overwrite=overwrite)

    def rename(self, src: PathLike, dst: PathLike, *, overwrite: bool = False) -> None:
        """Move a file or tree, as `copy` would. A source goes only once its copy is whole."""
        core = self._core
        source, target = core.locate(src), core.locate(dst)
        tree.rename(core.tasks, core.copier, source, target, overwrite=overwrite)

    def sync(
        self,
        src: PathLike,
        dst: PathLike,
        *,
        delete: bool = False,
        include: tree.Patterns = None,
        exclude: tree.Patterns = None,
        dry_run: bool = False,
    ) -> SyncResult:
        """Copy the files of the directory `src` that `dst` lacks, or holds with other bytes.

        `delete` also removes what `src` lacks. With `include`, only files that match it are copied
        or deleted, and never those that match an `exclude` other than "*". Returns `.copied` and
        `.deleted`, which are paths in `dst`, and `.bytes_copied`. A `dry_run` changes nothing.
        """
        with hold_forks():
            from tffs.core import sync
        core, select = self._core, tree.Filter(include, exclude)
        source, target = core.locate(src), core.locate(dst)
        plan = sync.plan_sync(core.tasks, core.snapshots, source, target, select, delete=delete)
        return (
            sync.dry_run_result(plan) if dry_run else sync.run_sync(core.tasks, core.copier, plan)
        )

    # Real local folders.

    def cached_path(
        self, path: PathLike, *, include: tree.Patterns = None, exclude: tree.Patterns = None
    ) -> str:
        """A read-only local copy of the current version of a file or folder, for any tool.

        Processes share it, and it never changes. It stays until each that asked for it has ended or
        called `release_path`. `include` and `exclude` pick among a folder's files, as for `sync`. A
        local path is itself.

        One `release_path` undoes any number of calls, and a forked child holds what its parent did.
        A `..` in a key becomes `%2E%2E`. Other reads of `path` do not use the copy.
        """
        core, select = self._core, tree.Filter(include, exclude)
        return core.local_copies().cached_path(core.tasks, core.locate(path), select)

    def release_path(self, local: PathLike) -> None:
        """Say that this process no longer needs what `cached_path` gave, so it may be evicted."""
        with hold_forks():
            from tffs.core import folders
        folders.release_path(self._core.locate(local))

    def staged(self, path: PathLike) -> AbstractContextManager[str]:
        """`with` gives an empty local folder, and a clean exit merges it into the folder `path`.

        Indexes and manifests go last, and then old weights that would hide the new are removed.
        After any failure the local folder is kept, and a note on the exception names it.
        """
        with hold_forks():
            from tffs.core import folders
        core = self._core
        target = core.locate(path)
        return folders.staged(core.tasks, core.snapshots, core.copier, core.locate, target)

    # The caches.

    def prefetch(self, paths: PathLike | Iterable[PathLike]) -> None:
        """Return once the files are on disk, or else in the shared cache, or else in memory."""
        locations = map(self._core.locate, [paths] if isinstance(paths, _ONE_PATH) else paths)
        self._core.prefetch(locations)

    def invalidate(self, path: PathLike | None = None) -> None:
        """Forget a file, a tree or everything, so that its next use asks the store."""
        if path is None:
            self._core.invalidate_all()
        else:
            store, top = self._core.locate(path)
            store.invalidate_tree(top)

    def metrics(self) -> dict[str, int]:
        """Totals for this process since the FileSystem was made. See docs/caches.md."""
        core = self._core
        return {
            **core.metrics.as_dict(),
            "hits": core.blocks.hits,
            "misses": core.blocks.misses,
            "evictions": core.blocks.evictions,
            "bytes_cached": core.blocks.used,
            "stat_hits": core.stats.hits,
            "stat_misses": core.stats.misses,
        }

    def close(self) -> None:
        """Release memory, threads and connections. An instance that pickles share stays open."""
        if self not in _shared.values():
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_filesystem, (self._core.settings,)

    def __repr__(self) -> str:
        return repr(self._core.settings).replace("Settings", "FileSystem", 1)


_shared: weakref.WeakValueDictionary[object, FileSystem] = weakref.WeakValueDictionary()

# Libraries ask anew for each call, and hold nothing in between, so the latest few are kept.
_latest_shared: list[FileSystem] = []
_KEPT_UNUSED = 3


def shared_filesystem(settings: Settings) -> FileSystem:
    """The one FileSystem of this process with these settings. It is freed, but never closed."""
    key = tuple(_fingerprint(getattr(settings, item.name)) for item in fields(settings))
    shared = _shared.get(key) or _shared.setdefault(key, from_components(Components(settings)))
    others = [other for other in _latest_shared if other is not shared]
    _latest_shared[:] = [shared, *others][:_KEPT_UNUSED]
    return shared


def from_components(core: Components) -> FileSystem:
    filesystem = FileSystem.__new__(FileSystem)
    filesystem._core = core
    return filesystem


def _fingerprint(value: object) -> object:
    if isinstance(value, Mapping):
        return frozenset((key, _fingerprint(item)) for key, item in value.items())
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    import pickle

    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return id(value)  # The shared instance keeps the object, so no other gets its id.
