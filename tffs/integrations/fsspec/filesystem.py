"""The filesystem behind `tffs://`."""

import codecs
import datetime
import io
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import isfilelike, stringify_path

from tffs._interpreter.forks import hold_forks
from tffs.core import Components, components_of, filesystem_or_default
from tffs.core.store import Location, from_file_url, from_fsspec_url
from tffs.core.tree import FileTransfer
from tffs.core.write import TextWriter
from tffs.errors import UnsupportedError, hide_secrets, path_error
from tffs.integrations.fsspec import coroutines
from tffs.integrations.fsspec.files import readers, reads, writers
from tffs.integrations.fsspec.files.compression import CompressingWriter
from tffs.integrations.fsspec.namespace import directories, listing, made_folders, patterns, removal
from tffs.integrations.fsspec.options import filesystem_for, refuse_s3_arguments
from tffs.integrations.fsspec.transfers import copies, moves
from tffs.integrations.fsspec.transfers.plans import Side, TransferRequest
from tffs.plugin import Condition, Stat
from tffs.plugin.registry import SCHEME_PATTERN

_URL = re.compile(rf"({SCHEME_PATTERN})://")

# A caller may drop an instance in a transaction, and ask fsspec for it again to end that.
_in_transaction: dict[int, "TffsFileSystem"] = {}


def _local_names(paths: Any) -> Any:
    """fsspec would take a `file://` URL's host and escapes for a part of the name."""
    if isinstance(paths, list | tuple):
        return [_local_names(path) for path in paths]
    return from_file_url(stringify_path(paths))


class _WeaklyCached(type(AbstractFileSystem)):  # type: ignore[misc]
    """fsspec keeps every instance for good, which would keep a cache for each expired token."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls._cache: Any = weakref.WeakValueDictionary()


@coroutines.with_async("info", "exists", "isdir", "isfile", "size", "sizes", "du")
@coroutines.with_async("ls", "find", "glob", "expand_path")
@coroutines.with_async("cat", "cat_file", "cat_ranges", "pipe", "pipe_file", "touch")
@coroutines.with_async("get", "get_file", "put", "put_file", "copy", "cp_file")
@coroutines.with_async("mkdir", "makedirs", "rmdir", "rm", "rm_file")
class TffsFileSystem(AbstractFileSystem, metaclass=_WeaklyCached):  # type: ignore[misc]
    """Serves `tffs://s3/bucket/key`, `tffs://file/abs/path`, and so on for every backend.

    A name is a URL with `://` written as `/`, because fsspec takes a second `://` for a chain.

    The storage options are the arguments of `tffs.FileSystem` and the common ones of s3fs.
    Instances with equal options share one FileSystem, and so one cache. With no options, it is
    the one behind `tffs.open`.
    """

    protocol: str | tuple[str, ...] = "tffs"
    mirror_sync_methods = False
    _may_remove_missing = False
    _describe = staticmethod(listing.describe)
    _mv_file = coroutines.in_thread("mv")
    _walk = coroutines.walk

    def __init__(self, **storage_options: Any) -> None:
        super().__init__()
        self._filesystem = filesystem_for(storage_options)
        # On the class, this would make fsspec share an instance and its transaction among threads.
        self.async_impl = bool(storage_options.get("asynchronous"))
        self.asynchronous = self.async_impl and coroutines.BothModes()

    @property
    def _core(self) -> Components:
        return coroutines.core_for_call(components_of(self._filesystem))

    def start_transaction(self) -> Any:
        _in_transaction[id(self)] = self
        return super().start_transaction()

    def end_transaction(self) -> None:
        _in_transaction.pop(id(self), None)
        super().end_transaction()

    @property
    def _open_transaction(self) -> Any:
        return self.transaction if self._intrans else None

    # Names and arguments. The filesystem for `s3://` overrides these.

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        name = stringify_path(path).removeprefix("tffs://")
        if url := _URL.match(name):
            rest = from_file_url(name).removeprefix("/") if url[1] == "file" else name[url.end() :]
            name = f"{url[1]}/{rest}"
        return name.rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path: str) -> dict[str, Any]:
        # fsspec calls this for each URL, which is all that tffs hears of a sharded strategy's save.
        if "lightning" in sys.modules or "pytorch_lightning" in sys.modules:
            with hold_forks():
                from tffs.datasets.drivers import check_lightning_strategy
            check_lightning_strategy()
        return {}

    def _locate(self, path: Any, /, **arguments: Any) -> Location:
        """What `path` stands for in a call that has these keyword arguments."""
        url = from_fsspec_url(f"tffs://{self._strip_protocol(path)}")
        refuse_s3_arguments(url, arguments)
        return self._core.locate(url)

    def _attributes(self, path: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """What a call with these keyword arguments asks of the files that it writes."""
        refuse_s3_arguments(str(path), arguments)
        return None

    def _upload_condition(self, source: Location, condition: Condition) -> Condition:
        return condition

    def _condition(self, path: Any, mode: str, arguments: Mapping[str, Any]) -> Condition:
        if mode not in ("overwrite", "create"):
            raise ValueError(f"mode must be 'overwrite' or 'create', not {mode!r}")
        return Condition(mode == "create", attributes=self._attributes(path, arguments))

    # Stats. fsspec's own `exists`, `isdir` and `isfile` take an unreachable store for an empty one.

    def _find_stat(self, path: Any, version_id: str | None = None) -> Stat | None:
        return listing.find_stat(self._locate(path, version_id=version_id))

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._find_stat(path, kwargs.get("version_id")) is not None

    def isdir(self, path: Any) -> bool:
        return (stat := self._find_stat(path)) is not None and stat.is_dir

    def isfile(self, path: Any) -> bool:
        return (stat := self._find_stat(path)) is not None and not stat.is_dir

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> listing.Info:
        stat = listing.stat_of(self._locate(path, **kwargs), fresh=refresh)
        return self._describe(self._strip_protocol(path), stat)

    def modified(self, path: Any, **kwargs: Any) -> datetime.datetime:
        info = self.info(path, **kwargs)
        if "mtime" not in info:
            raise path_error(IsADirectoryError, self._locate(path).path, "A prefix has no time")
        return datetime.datetime.fromtimestamp(info["mtime"], datetime.UTC)

    def sizes(self, paths: list[Any]) -> list[int]:
        return list(self._core.tasks.map(self.size, paths))

    def invalidate_cache(self, path: Any = None) -> None:
        filesystem = filesystem_or_default(self._filesystem)
        filesystem.invalidate(self._locate(path).path if path else None)

    # Listings.

    def ls(self, path: Any, detail: bool = False, **kwargs: Any) -> list[Any]:
        top, location = self._strip_protocol(path), self._locate(path)
        inside = top and f"{top}/"
        try:
            found = {inside + name: stat for name, stat in listing.list_directory(location).items()}
        except NotADirectoryError:
            found = {top: location.stat()}
        return [self._describe(*entry) for entry in found.items()] if detail else list(found)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str | None = "",
        **kwargs: Any,
    ) -> Any:
        """All that is below `path`, and whose name there starts with `prefix`."""
        top, location = self._strip_protocol(path), self._locate(path)
        found = listing.find(self._core.tasks, location, top, maxdepth, withdirs, prefix or "")
        names = sorted(found)
        return {name: self._describe(name, found[name]) for name in names} if detail else names

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = None,
        detail: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """By default, a missing directory is left out, and one that cannot be listed raises."""
        top, location = self._strip_protocol(path), self._locate(path)
        return listing.walk(location, top, self._describe, maxdepth, topdown, on_error, detail)

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> int | dict[str, int]:
        found = self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        detail = kwargs.pop("detail", False)
        found = patterns.glob(self, path, maxdepth, **kwargs)
        return found if detail else list(found)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        return list(patterns.expand(self, path, recursive, maxdepth))

    # Open files.

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Open one of tffs's files. Arguments that tune fsspec's own buffer have no effect."""
        name = self._strip_protocol(path)
        codec = get_compression(name, compression)
        if encoding not in (None, "locale"):
            codecs.lookup(encoding)  # Before anything is created.
        kwargs.setdefault("autocommit", not self._intrans)
        file = self._open(name, mode if "b" in mode else mode.replace("t", "") + "b", **kwargs)
        if isinstance(file, writers.PendingWriter):
            self.transaction.files.append(file)
        reading = "r" in mode
        if codec is not None and reading:
            file = compr[codec](file, mode="r")
        elif codec is not None:
            file = CompressingWriter(file, compr[codec])
        if "b" in mode:
            return file
        return (io.TextIOWrapper if reading else TextWriter)(file, encoding, errors, newline)

    def _open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **kwargs: Any,
    ) -> Any:
        kind = mode.replace("b", "", 1)
        if kind == "r":
            file = readers.open_reader(self._core, self._locate(path, **kwargs))
        elif kind in ("w", "x", "a"):
            location, attributes = self._locate(path), self._attributes(path, kwargs)
            file = writers.open_writer(self._core, location, kind, attributes, not autocommit)
        else:
            cause = f"A file is open to read or to write, never both, so mode {mode!r} is invalid"
            raise path_error(UnsupportedError, self._locate(path).path, cause)
        file.fs, file.path = self, self._strip_protocol(path)
        return file

    def _reopen(self, name: str, stat: Stat, position: int, version_id: str | None) -> Any:
        """Unpickle a reader."""
        file = readers.open_reader(self._core, self._locate(name, version_id=version_id), stat)
        file.fs, file.path = self, name
        file.seek(position)
        return file

    # Whole files and slices.

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        """The bytes that `[start:end]` takes of the file."""
        location = self._locate(path, **kwargs)
        return reads.read_slice(self._core.snapshots, location, slice(start, end))

    def cat_ranges(
        self,
        paths: Sequence[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """The ranges of each file are of one version, and are merged whatever `max_gap` is."""
        if isinstance(paths, str):
            raise TypeError(
                hide_secrets(f"Expected a list of paths, not the single path {paths!r}")
            )
        locate, names = partial(self._locate, **kwargs), self._strip_protocol(list(paths))
        return reads.read_ranges(self._core, locate, names, starts, ends, on_error)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> Any:
        """One file's bytes, or for a list, a pattern or a tree, each file's by name."""
        if isinstance(path, list) and not path:
            return {}
        names = self.expand_path(path, recursive=recursive, maxdepth=kwargs.pop("maxdepth", None))
        given, read = self._strip_protocol(path), partial(self.cat_file, **kwargs)
        if names == [given]:
            return self.cat_file(given, **kwargs)
        must_be_files = set(given) if isinstance(path, list) and not recursive else set()
        return reads.read_files(self._core.tasks, read, names, must_be_files, on_error)

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> Any:
        self._write(path, value, mode, kwargs)

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        values = path if isinstance(path, Mapping) else {path: value}
        self._core.tasks.run_all(lambda _, item: self.pipe_file(*item, **kwargs), values.items())

    def _write(self, path: Any, value: Any, mode: str, arguments: Mapping[str, Any]) -> Stat | None:
        location, condition = self._locate(path), self._condition(path, mode, arguments)
        return writers.write_bytes(self._core, location, value, condition, self._open_transaction)

    # Transfers. They refuse a key whose `..` would lead outside a target on a disk.

    def _locate_local(self, path: Any) -> Location:
        return self._core.locate(LocalFileSystem._strip_protocol(_local_names(path)))

    def _side(self, paths: Any, **arguments: Any) -> Side:
        return Side(self, paths, partial(self._locate, **arguments))

    def _local_side(self, paths: Any) -> Side:
        return Side(LocalFileSystem(), _local_names(paths), self._locate_local)

    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = None,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        core, source = self._core, self._locate(rpath, **kwargs)
        stat = source.stat()
        if outfile is not None or isfilelike(lpath):
            file = lpath if outfile is None else outfile
            copies.copy_to_file(core, core.tasks, source, file, copies.progress_of(callback, stat))
        else:
            transfer = FileTransfer(source, stat, self._locate_local(lpath))
            copies.copy_one(core, transfer, None, callback)

    def put_file(
        self, lpath: Any, rpath: Any, callback: Any = None, mode: str = "overwrite", **kwargs: Any
    ) -> None:
        source = self._locate_local(lpath)
        condition = self._upload_condition(source, self._condition(rpath, mode, kwargs))
        transfer = FileTransfer(source, source.stat(), self._locate(rpath), condition)
        copies.copy_one(self._core, transfer, self._open_transaction, callback)

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        source = self._locate(path1, version_id=kwargs.pop("version_id", None))
        condition = self._condition(path2, "overwrite", kwargs)
        transfer = FileTransfer(source, source.stat(fresh=True), self._locate(path2), condition)
        copies.copy_one(self._core, transfer, self._open_transaction, None)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        request = TransferRequest(
            self._side(rpath, **kwargs), self._local_side(lpath), recursive, maxdepth
        )
        copies.copy_all(self._core, request, lambda _: Condition(), None, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = None,
        maxdepth: int | None = None,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        if writers.drop_if_unfinished(lpath, rpath):
            return
        condition = partial(self._upload_condition, condition=self._condition(rpath, mode, kwargs))
        request = TransferRequest(self._local_side(lpath), self._side(rpath), recursive, maxdepth)
        copies.copy_all(self._core, request, condition, self._open_transaction, callback)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = None,
        **kwargs: Any,
    ) -> None:
        source = self._side(path1, version_id=kwargs.pop("version_id", None))
        condition = self._condition(path2, "overwrite", kwargs)
        request = TransferRequest(source, self._side(path2), recursive, maxdepth)
        missing_ok = recursive if on_error is None else on_error != "raise"
        copies.copy_all(
            self._core, request, lambda _: condition, self._open_transaction, callback, missing_ok
        )

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Deletes only what it has copied. A `dir/` key that holds bytes stays, with an error."""
        refuse_s3_arguments(str(path2), kwargs)
        moves.move(
            self._core, TransferRequest(self._side(path1), self._side(path2), recursive, maxdepth)
        )

    # Making and removing.

    def mkdir(self, path: Any, create_parents: bool = True, **kwargs: Any) -> None:
        location = self._locate(path)
        directories.make(location, parents=create_parents, exist_ok=False)
        made_folders.add(location)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        location = self._locate(path)
        directories.make(location, exist_ok=exist_ok)
        made_folders.add(location)

    def rmdir(self, path: Any) -> None:
        directories.remove(self._locate(path))

    def rm_file(self, path: Any) -> None:
        removal.remove_file(self._locate(path), missing_ok=self._may_remove_missing)

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        """Delete files, in batches. FileNotFoundError means that none of them was there."""
        refuse_s3_arguments(str(path), kwargs)
        paths = list(path) if isinstance(path, list | tuple) else [path]
        missing_ok = self._may_remove_missing and not recursive
        removal.remove(self._core.tasks, self, self._locate, paths, recursive, maxdepth, missing_ok)
