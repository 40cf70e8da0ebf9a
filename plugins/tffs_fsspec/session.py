"""An aiohttp session with an event loop of its own, for callers in ordinary threads."""

import asyncio
import contextlib
import os
import re
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import aiohttp
import yarl

from tffs.plugin import path_error, transient
from tffs_fsspec.failures import as_plugin_error
from tffs_fsspec.waiting import Patience

Result = TypeVar("Result")

_PIECE_BYTES = 1 << 20
_ALREADY_ENCODED = re.compile(r"(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*")


class Session:
    """fsspec's HTTP backend reads the storage options, and the requests are made here.

    That backend reports every failure as a missing file, and takes a whole file for the range it
    asked for. Its session, on fsspec's shared loop, is also closed by a forked child at exit, which
    stalls the parent's connections.
    """

    def __init__(self, backend: Any, options: Mapping[str, Any]) -> None:
        self._settings = backend(**{**options, "asynchronous": True, "skip_instance_cache": True})
        self._guess_encoding = "encoded" not in options
        started: Future[_Running] = Future()
        threading.Thread(
            target=lambda settings: asyncio.run(_serve(settings, started)),
            args=(self._settings,),
            name="tffs-http",
            daemon=True,
        ).start()
        try:
            self._loop, self._client, stop = Patience("").result_of(started)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Bad client_kwargs in the options for HTTP: {error}") from error
        self.close = weakref.finalize(self, _call_soon, os.getpid(), self._loop, stop.set)
        self.close.atexit = False

    def get(self, headers: Mapping[str, str], patience: Patience) -> "Reply":
        async def request() -> aiohttp.ClientResponse:
            # The caller keeps the deadline. aiohttp's own would cut off a long download.
            arguments = {"timeout": aiohttp.ClientTimeout(), **self._settings.kwargs}
            arguments["headers"] = {**(arguments.get("headers") or {}), **headers}
            arguments["auto_decompress"] = False  # Ranges and sizes are those of the bytes sent.
            return await self._client.get(self._url(patience.path), **arguments)

        return Reply(self, self.run(request, patience))

    def run(self, work: Callable[[], Awaitable[Result]], patience: Patience) -> Result:
        path = patience.path

        async def call() -> Result:
            return await work()

        if not self.close.alive:
            raise path_error(ConnectionError, path, "The FileSystem was closed")
        try:
            return patience.result_of(asyncio.run_coroutine_threadsafe(call(), self._loop))
        except Exception as error:  # Not on the loop, which would remake a TimeoutError bare.
            if isinstance(error, OSError) and error.filename == path:
                raise
            raise translate(path, error) from error

    def _url(self, path: str) -> yarl.URL:
        # Quoting a signed URL afresh would change what was signed.
        if self._guess_encoding and _ALREADY_ENCODED.fullmatch(path):
            return yarl.URL(path, encoded=True)
        return yarl.URL(path, encoded=self._settings.encoded)


class Reply:
    def __init__(self, session: Session, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.reason = response.reason or ""
        self.headers = response.headers
        self._session = session
        self._response = response
        self._process = os.getpid()

    def receive(self, patience: Patience) -> bytes:
        return self._session.run(lambda: self._response.content.read(_PIECE_BYTES), patience)

    def close(self) -> None:
        _call_soon(self._process, self._session._loop, self._response.release)


class _Lookups(ThreadPoolExecutor):
    def submit(self, call: Callable[..., Result], /, *args: Any, **more: Any) -> Future[Result]:
        try:
            return super().submit(call, *args, **more)
        except RuntimeError:
            future: Future[Result] = Future()
            future.set_result(call(*args, **more))
            return future


def allow_lookups_at_exit(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio looks names up in a thread pool, and pools refuse work once the program is ending."""
    loop.set_default_executor(_Lookups())


_Running = tuple[asyncio.AbstractEventLoop, aiohttp.ClientSession, asyncio.Event]


async def _serve(settings: Any, started: "Future[_Running]") -> None:
    allow_lookups_at_exit(asyncio.get_running_loop())
    try:
        arguments = {"requote_redirect_url": False, **settings.client_kwargs}
        client = await settings.get_client(**arguments)
    except Exception as error:
        started.set_exception(error)
        return
    async with client:
        stop = asyncio.Event()
        started.set_result((asyncio.get_running_loop(), client, stop))
        await stop.wait()


def _call_soon(process: int, loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    if process == os.getpid():
        with contextlib.suppress(RuntimeError):  # The loop has ended, and closed everything.
            loop.call_soon_threadsafe(call)


def translate(path: str, error: Exception) -> OSError:
    if isinstance(error, aiohttp.ClientResponseError):  # Its text would show a redirect's secrets.
        if error.status >= 401:
            return as_plugin_error(path, error)
        return path_error(OSError, path, f"Bad reply: {error.message or type(error).__name__}")
    if isinstance(error, aiohttp.ClientConnectorError):
        failure = as_plugin_error(path, error)
        return (
            failure
            if type(failure) is not OSError
            else path_error(ConnectionError, path, str(error))
        )
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
        kind = TimeoutError if isinstance(error, TimeoutError) else ConnectionError
        return transient(path_error(kind, path, str(error) or type(error).__name__))
    return as_plugin_error(path, error)
