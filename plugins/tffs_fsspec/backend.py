"""Any fsspec backend, through `info`, `ls` and `cat_file`."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Download, Page, Stat, as_directory, current_attempt, path_error
from tffs_fsspec.checks import SharedChecks
from tffs_fsspec.failures import as_plugin_error
from tffs_fsspec.instances import Instance
from tffs_fsspec.spools import Spool, Spools
from tffs_fsspec.versions import as_nanoseconds, file_stat, size_of
from tffs_fsspec.waiting import Patience, Pieces

Result = TypeVar("Result")

# A backend returns a range as one bytes object, so these two bound the memory in flight.
PIECE_BYTES = 8 << 20
CALLS_AT_ONCE = 16

# A backend shows no progress inside a call, so a call gets longer than a silent socket would.
PATIENCE_FACTOR = 4

# What backends name a file's identity and its time of change in `info`, best first.
_MARK_KEYS = ("generation", "etag", "ETag", "blob_id", "sha", "md5", "hex")
_TIME_KEYS = ("mtime", "updated", "last_modified", "LastModified", "modify", "modified", "created")


class Backend:
    """Each running call has a backend instance to itself, unless the backend is asynchronous.

    Many backends are not safe in threads, and some break if their listing cache is off or is
    cleared in the middle of a call.
    """

    def __init__(self, backend: Any, options: Mapping[str, Any]) -> None:
        self._class = backend
        self._options = dict(options)
        self._is_async = bool(getattr(backend, "async_impl", False))
        self._idle: dict[str, list[Instance]] = {}
        self._slots = threading.Semaphore(CALLS_AT_ONCE)
        self._spools = Spools()
        self._checks = SharedChecks()
        _replace_inherited_loop()

    def stat(self, path: str) -> Stat:
        return self._stat(Patience(path, PATIENCE_FACTOR), None)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        patience = Patience(path, PATIENCE_FACTOR)
        if download := self._spools.read(version, offset, length, patience):
            return download
        if version is not None and offset < (size := size_of(version)):
            # The check after the read is enough, since the file had this version before it.
            return _Ranges(self, Stat(size, 0, False, version), offset, length, patience)
        stat = self._stat(patience, version)
        if stat.is_dir:
            raise path_error(IsADirectoryError, path)
        return self._spools.read(stat.version, offset, length, patience) or _Ranges(
            self, stat, offset, length, patience
        )

    def children(self, path: str) -> Page:
        def look(instance: Instance, name: str) -> list[tuple[str, Mapping[str, Any]]]:
            infos = instance.fs.ls(name, detail=True)
            # Listing a file gives the file, and some stores list a directory's own marker.
            inside = [info for info in infos if info["name"].strip("/") != name.strip("/")]
            return [(info["name"].rstrip("/").rpartition("/")[2], info) for info in inside]

        entries = []
        for name, info in self._call(Patience(path, PATIENCE_FACTOR), look):
            if info["type"] == "directory":
                entries.append((name, DIRECTORY))
            elif info["type"] == "file" and info.get("size") is not None:
                entries.append((name, _describe(info, int(info["size"]), None)))
            else:
                with contextlib.suppress(FileNotFoundError):
                    entries.append((name, self.stat(as_directory(path) + name)))
        return Page(entries)

    def close(self) -> None:
        self._idle.clear()
        self._spools.clear()

    def fetch(self, stat: Stat, start: int, end: int, patience: Patience) -> bytes | Spool:
        """Bytes of the version in `stat`, or all of them if the backend ignores ranges."""
        path = patience.path

        def read() -> bytes:
            return self._call(patience, lambda it, name: it.read(name, stat.version, start, end))

        def is_unchanged() -> bool:
            return self._stat(patience, stat.version).version == stat.version

        # fsspec has no conditional read, so the version is checked afterwards.
        try:
            data = self._checks.read((path, stat.version), read, is_unchanged, patience)
        except FileNotFoundError:
            data = None
        except OSError as error:
            # A backend may refuse a range that a new version does not have.
            if type(error) is not OSError or is_unchanged():
                raise
            data = None
        if data is None:
            raise path_error(FileChangedError, path, "The file changed during the read")
        if len(data) == end - start:
            return data
        if len(data) == stat.size:
            return self._spools.add(path, stat, _spool_of(data, patience))
        cause = f"The backend gave {len(data)} bytes for a range of {end - start}"
        raise path_error(OSError, path, cause)

    def _stat(self, patience: Patience, expected: str | None) -> Stat:
        path = patience.path
        info = self._call(patience, lambda instance, name: instance.fs.info(name))
        if info["type"] == "directory":
            return DIRECTORY
        if path.endswith("/"):
            raise path_error(FileNotFoundError, path)
        if info.get("size") is not None:
            return _describe(info, int(info["size"]), expected)
        data = self._call(patience, lambda instance, name: instance.fs.cat_file(name))
        stat = _describe(info, len(data), expected)
        self._spools.add(path, stat, _spool_of(data, patience))
        return stat

    def _call(self, patience: Patience, operation: Callable[[Instance, str], Result]) -> Result:
        """Run `operation(instance, name)` in a thread that can be left behind if it hangs."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(self._use_instance(patience.path, operation))
            except Exception as error:
                failure = as_plugin_error(patience.path, error)
                failure.__cause__ = error
                future.set_exception(failure)

        current_attempt().requests += 1
        with patience.holding(self._slots):
            try:
                threading.Thread(target=run, name="tffs-fsspec", daemon=True).start()
            except RuntimeError:  # Out of threads, or exiting.
                run()
            return patience.result_of(future)

    def _use_instance(self, path: str, operation: Callable[[Instance, str], Result]) -> Result:
        from_url = self._class._get_kwargs_from_urls(path)  # The host of ftp://host/file, say.
        idle = self._idle.setdefault(repr(from_url), [])
        try:
            instance = idle[0] if self._is_async else idle.pop()
        except IndexError:
            own = {"use_listings_cache": False} if self._is_async else {}
            fs = self._class(**{**from_url, **self._options, **own, "skip_instance_cache": True})
            instance = Instance(fs)
            if self._is_async and not idle:
                idle.append(instance)
        fs = instance.fs
        name = fs._strip_protocol(path)
        fs.invalidate_cache(name)
        getattr(fs, "dircache", {}).clear()
        reusable = False  # After most failures, its connection may be dead.
        try:
            result = operation(instance, name)
            reusable = True
            return result
        except FileNotFoundError:
            reusable = True
            raise
        finally:
            if reusable and not self._is_async:
                idle.append(instance)


class _Ranges(Pieces):
    def __init__(
        self, backend: Backend, stat: Stat, offset: int, length: int, patience: Patience
    ) -> None:
        super().__init__(stat, offset, length, patience)
        self._backend = backend
        self._whole: Spool | None = None

    def _next_piece(self) -> bytes:
        start, end = self._position, min(self._position + PIECE_BYTES, self._end)
        found = self._whole or self._backend.fetch(self.stat, start, end, self._patience)
        if isinstance(found, bytes):
            return found
        self._whole = found
        return found.read(start, end - start, self._patience)


class _Bytes:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def receive(self, patience: Patience) -> bytes:
        data, self._data = self._data, b""
        return data

    def close(self) -> None:
        self._data = b""


def _spool_of(data: bytes, patience: Patience) -> Spool:
    spool = Spool(_Bytes(data))
    spool.fill(patience)
    return spool


def _describe(info: Mapping[str, Any], size: int, expected: str | None) -> Stat:
    changed = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    mtime_ns = as_nanoseconds(changed)
    mark = next((str(info[key]).strip('"') for key in _MARK_KEYS if info.get(key)), None)
    return file_stat(size, mtime_ns, mark or mtime_ns or changed, expected)


def _replace_inherited_loop() -> None:
    """A forked child inherits fsspec's event loop, but not the thread that runs it."""
    from fsspec import asyn

    if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():
        asyn.reset_lock()
