"""Instances of an fsspec filesystem, and the threads that call them."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from tffs.plugin import current_attempt
from tffs_fsspec.common.downloads import CALLS_AT_ONCE
from tffs_fsspec.common.errors import as_plugin_error
from tffs_fsspec.common.waiter import Waiter

Result = TypeVar("Result")


class Instance:
    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._open_file: dict[tuple[str, str], Any] = {}  # At most one, by name and version.

    def read(self, name: str, version: str, start: int, end: int) -> bytes:
        """Avoids fsspec's default `cat_file`, which asks for the size and reads megabytes ahead."""
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

        if type(self.fs).cat_file is not AbstractFileSystem.cat_file:
            return bytes(self.fs.cat_file(name, start=start, end=end))
        file = self._open_file.get((name, version)) or self.fs.open(name, "rb")
        if not isinstance(file, AbstractBufferedFile):  # It may hold a handle or a lock.
            with file:
                return _read(file, start, end)
        # Not every filesystem passes `cache_type` on.
        file.cache = BaseCache(0, file._fetch_range, file.size)
        self._open_file = {(name, version): file}
        return _read(file, start, end)


class InstancePool:
    """Each running call has an instance to itself, unless the filesystem is asynchronous.

    Many filesystems are not safe in threads, and some break if their listing cache is off or is
    cleared in the middle of a call.
    """

    def __init__(self, filesystem_class: Any, options: Mapping[str, Any]) -> None:
        self._class = filesystem_class
        self._options = dict(options)
        self._is_async = bool(getattr(filesystem_class, "async_impl", False))
        self._idle: dict[str, list[Instance]] = {}
        self._slots = threading.Semaphore(CALLS_AT_ONCE)
        _replace_inherited_loop()

    def close(self) -> None:
        self._idle.clear()

    def call(self, waiter: Waiter, operation: Callable[[Instance, str], Result]) -> Result:
        """Run `operation(instance, name)` in a thread that can be left behind if it hangs."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(self._use_instance(waiter.path, operation))
            except Exception as error:
                failure = as_plugin_error(waiter.path, error)
                failure.__cause__ = error
                future.set_exception(failure)

        current_attempt().requests += 1
        with waiter.holding(self._slots):
            try:
                threading.Thread(target=run, name="tffs-fsspec", daemon=True).start()
            except RuntimeError:  # Out of threads, or exiting.
                run()
            return waiter.result_of(future)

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


def _replace_inherited_loop() -> None:
    """A forked child inherits fsspec's event loop, but not the thread that runs it."""
    from fsspec import asyn

    if asyn.iothread[0] is not None and not asyn.iothread[0].is_alive():
        asyn.reset_lock()


def _read(file: Any, start: int, end: int) -> bytes:
    file.seek(start)
    return bytes(file.read(end - start))
