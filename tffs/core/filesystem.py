"""The public FileSystem. Each method checks its arguments and hands on to one module."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any, Self

from tffs.core import copying, directories, globbing, listing, many, prefetching, reads
from tffs.core.buffers import byte_view
from tffs.core.engine import Engine
from tffs.core.opening import open_file
from tffs.core.settings import UNSET, Settings, read_settings
from tffs.core.stores import PathLike, as_text
from tffs.core.uploads import start_upload
from tffs.plugin import Condition, Stat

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
        disk_cache_size: The most that the disk tier holds ("20GiB").
        trace_file: A local file to which remote reads are logged, to size a cache by (None).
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
        disk_cache_size: int | str = UNSET,
        trace_file: PathLike | None = UNSET,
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
            trace_file=trace_file,
        )
        self._engine = Engine(settings)

    # Reading and writing.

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
        clean exit from `with`; its `discard()` leaves the target as it was.
        """
        return open_file(self._engine, path, mode, encoding, errors, newline)

    def read_bytes(self, path: PathLike, offset: int = 0, length: int | None = None) -> bytes:
        """Read `length` bytes at `offset`, or as many as the file has from there."""
        return reads.read_bytes(self._engine, self._engine.locate(path), offset, length)

    def read_into(self, path: PathLike, buffer: Any, offset: int = 0) -> int:
        """Fill a writable, contiguous buffer from `offset`. Returns how many bytes were read."""
        return reads.read_into(self._engine, self._engine.locate(path), buffer, offset)

    def read_ranges(self, path: PathLike, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read each (offset, length) of one version, in merged parallel requests."""
        return reads.read_ranges(self._engine, self._engine.locate(path), ranges)

    def read_many(self, paths: Iterable[PathLike]) -> Iterator[bytes]:
        """Yield each file's bytes in order, while later files are fetched in parallel."""
        if isinstance(paths, _ONE_PATH):
            raise TypeError(f"Expected a list of paths, not the single path {paths!r}")
        return many.read_many(self._engine, paths)

    def write_bytes(
        self, path: PathLike, data: Any, *, overwrite: bool = True, if_version: str | None = None
    ) -> Stat:
        """Write a whole file, all or nothing.

        Raises FileExistsError if it exists and `overwrite` is false, and FileChangedError unless
        it is at the `Stat.version` given as `if_version`.
        """
        location = self._engine.locate(path)
        if if_version is not None and not (overwrite and isinstance(if_version, str)):
            raise ValueError(f"if_version must be a Stat.version, with overwrite=True: {path!r}")
        view = byte_view(data)
        condition = Condition(must_be_absent=not overwrite, version=if_version)
        return start_upload(self._engine, location, condition, len(view)).commit(view)

    # Asking.

    def stat(self, path: PathLike) -> Stat:
        """Describe a file or directory, as it was at most `stat_ttl` ago."""
        return self._engine.stat(self._engine.locate(path))

    def exists(self, path: PathLike) -> bool:
        """Whether anything is there. Denied access or an unreachable store raises."""
        return self._engine.find(self._engine.locate(path)) is not None

    def isdir(self, path: PathLike) -> bool:
        """Whether a directory is there, and no file of the same name."""
        stat = self._engine.find(self._engine.locate(path))
        return stat is not None and stat.is_dir

    def isfile(self, path: PathLike) -> bool:
        """Whether a file is there."""
        stat = self._engine.find(self._engine.locate(path))
        return stat is not None and not stat.is_dir

    def listdir(self, path: PathLike) -> list[str]:
        """The names in a directory, sorted. Always asks the store."""
        return list(listing.list_directory(self._engine, self._engine.locate(path)))

    def walk(
        self,
        top: PathLike,
        *,
        topdown: bool = True,
        onerror: Callable[[OSError], object] | None = None,
        followlinks: bool = False,
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield (directory, subdirectories, files) as `os.walk` does, sorted.

        With no `onerror`, a remote store's errors other than "missing" are raised.
        """
        return listing.walk(
            self._engine, as_text(top), topdown=topdown, onerror=onerror, followlinks=followlinks
        )

    def glob(
        self, pattern: PathLike, *, recursive: bool = True, include_hidden: bool = False
    ) -> list[str]:
        """The paths that match, sorted, as `glob.glob` finds them. `**` spans directories."""
        return list(
            globbing.glob(
                self._engine, as_text(pattern), recursive=recursive, include_hidden=include_hidden
            )
        )

    # Changing names.

    def mkdir(self, path: PathLike) -> None:
        """Make a directory whose parent exists."""
        location = self._engine.locate(path)
        directories.make_directory(self._engine, location, parents=False, exist_ok=False)

    def makedirs(self, path: PathLike, *, exist_ok: bool = False) -> None:
        """Make a directory and its missing parents."""
        location = self._engine.locate(path)
        directories.make_directory(self._engine, location, parents=True, exist_ok=exist_ok)

    def remove(self, path: PathLike) -> None:
        """Delete a file."""
        directories.remove_file(self._engine, self._engine.locate(path))

    def rmdir(self, path: PathLike) -> None:
        """Delete an empty directory."""
        directories.remove_directory(self._engine, self._engine.locate(path))

    def rmtree(self, path: PathLike) -> None:
        """Delete a directory and all that is in it. Never follows a symbolic link."""
        directories.remove_tree(self._engine, self._engine.locate(path))

    def copy(self, src: PathLike, dst: PathLike, *, overwrite: bool = False) -> None:
        """Copy a file or tree to the exact name `dst`, on any backend.

        `overwrite` lets a file replace a file, and a tree an empty directory. Trees never merge.
        """
        locate = self._engine.locate
        copying.copy(self._engine, locate(src), locate(dst), overwrite=overwrite)

    def rename(self, src: PathLike, dst: PathLike, *, overwrite: bool = False) -> None:
        """Move a file or tree, as `copy` would. A source goes only once its copy is whole."""
        locate = self._engine.locate
        copying.rename(self._engine, locate(src), locate(dst), overwrite=overwrite)

    # The caches.

    def prefetch(self, paths: PathLike | Iterable[PathLike]) -> None:
        """Return once the files are in the disk tier, or without one, in memory, as far as fits."""
        prefetching.prefetch(self._engine, [paths] if isinstance(paths, _ONE_PATH) else paths)

    def invalidate(self, path: PathLike | None = None) -> None:
        """Forget a file, a tree or everything, so that its next use asks the store."""
        self._engine.invalidate_tree(None if path is None else self._engine.locate(path))

    def metrics(self) -> dict[str, int]:
        """Totals for this process since the FileSystem was made. See docs/settings.md."""
        engine = self._engine
        return {
            **vars(engine.counters),
            "hits": engine.blocks.hits,
            "misses": engine.blocks.misses,
            "evictions": engine.blocks.evictions,
            "bytes_cached": engine.blocks.used,
            "stat_hits": engine.stats.hits,
            "stat_misses": engine.stats.misses,
        }

    def close(self) -> None:
        """Release memory, threads and connections. An instance that pickles share stays open."""
        if self not in _shared.values():
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._engine.settings
        return _unpickle, ({item.name: getattr(settings, item.name) for item in fields(settings)},)

    def __repr__(self) -> str:
        return repr(self._engine.settings).replace("Settings", "FileSystem", 1)


_shared: dict[object, FileSystem] = {}


def shared_filesystem(settings: Settings) -> FileSystem:
    """The one FileSystem of this process with these settings. It is never closed."""
    key = tuple(_fingerprint(getattr(settings, item.name)) for item in fields(settings))
    if key not in _shared:
        _shared.setdefault(key, from_engine(Engine(settings)))
    return _shared[key]


def from_engine(engine: Engine) -> FileSystem:
    filesystem = FileSystem.__new__(FileSystem)
    filesystem._engine = engine
    return filesystem


def _unpickle(values: dict[str, Any]) -> FileSystem:
    return shared_filesystem(Settings(**values))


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
