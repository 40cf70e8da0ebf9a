"""What `web` and `cloud` share in using aiohttp from ordinary threads."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import aiohttp

from tffs.plugin import path_error, transient
from tffs_fsspec.common.errors import as_plugin_error

Result = TypeVar("Result")


class _LookupExecutor(ThreadPoolExecutor):
    def submit(self, call: Callable[..., Result], /, *args: Any, **more: Any) -> Future[Result]:
        try:
            return super().submit(call, *args, **more)
        except RuntimeError:
            future: Future[Result] = Future()
            future.set_result(call(*args, **more))
            return future


def allow_lookups_at_exit(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio looks names up in a thread pool, and pools refuse work once the program is ending."""
    loop.set_default_executor(_LookupExecutor())


def call_soon(process: int, loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    """Does nothing in a forked child, where the loop belongs to the parent."""
    if process == os.getpid():
        with contextlib.suppress(RuntimeError):  # The loop has ended, and closed everything.
            loop.call_soon_threadsafe(call)


def aiohttp_error(path: str, error: Exception) -> OSError:
    if isinstance(error, aiohttp.ClientResponseError):  # Its text would show a redirect's secrets.
        if error.status >= 401:
            return as_plugin_error(path, error)
        return path_error(OSError, path, f"Bad reply: {error.message or type(error).__name__}")
    if isinstance(error, aiohttp.ClientConnectorError):
        failure = as_plugin_error(path, error)
        if type(failure) is OSError:
            return transient(path_error(ConnectionError, path, str(error)))
        return failure
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return transient(path_error(kind, path, str(error) or type(error).__name__))
    return as_plugin_error(path, error)
