"""An aiohttp session with an event loop of its own, for callers in ordinary threads."""

import asyncio
import os
import re
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import aiohttp
import yarl
from fsspec.implementations.http import get_client

from tffs.errors import is_about
from tffs.plugin import path_error
from tffs_fsspec.common.event_loops import aiohttp_error, allow_lookups_at_exit, call_soon
from tffs_fsspec.common.waiter import Waiter
from tffs_fsspec.web.credentials import Credentials

Result = TypeVar("Result")

_PIECE_BYTES = 1 << 20
_ALREADY_ENCODED = re.compile(r"(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*")


class WebSession:
    """fsspec's HTTP filesystem reads the storage options, and the requests are made here.

    That filesystem reports every failure as a missing file, and takes a whole file for the range it
    asked for. Its session, on fsspec's shared loop, is also closed by a forked child at exit, which
    stalls the parent's connections. Proxy variables count only with `trust_env` in `client_kwargs`.
    """

    def __init__(self, filesystem_class: Any, options: Mapping[str, Any]) -> None:
        own = {"asynchronous": True, "skip_instance_cache": True}
        self._settings = filesystem_class(**{**options, **own})
        self._credentials = Credentials(self._settings.kwargs, self._settings.client_kwargs)
        self._guess_encoding = "encoded" not in options
        started: Future[_Running] = Future()
        threading.Thread(
            target=lambda settings, credentials: asyncio.run(
                _serve(settings, credentials, started)
            ),
            args=(self._settings, self._credentials),
            name="tffs-http",
            daemon=True,
        ).start()
        try:
            self._loop, self._client, stop = Waiter("", timeout_factor=1).result_of(started)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Bad client_kwargs in the options for HTTP: {error}") from error
        self.close = weakref.finalize(self, call_soon, os.getpid(), self._loop, stop.set)
        self.close.atexit = False

    def get(self, headers: Mapping[str, str], waiter: Waiter) -> "WebReply":
        async def request() -> aiohttp.ClientResponse:
            # The caller keeps the deadline. aiohttp's own would cut off a long download.
            arguments = {"timeout": aiohttp.ClientTimeout(), **self._settings.kwargs}
            url = self._url(waiter.path)
            arguments["headers"] = {**self._credentials.headers_for(url, waiter.path), **headers}
            arguments["auto_decompress"] = False  # Ranges and sizes are those of the bytes sent.
            return await self._client.get(url, **arguments)

        return WebReply(self, self.run(request, waiter))

    def run(self, work: Callable[[], Awaitable[Result]], waiter: Waiter) -> Result:
        path = waiter.path

        async def call() -> Result:
            return await work()

        if not self.close.alive:
            raise path_error(ConnectionError, path, "The FileSystem was closed")
        try:
            return waiter.result_of(asyncio.run_coroutine_threadsafe(call(), self._loop))
        except Exception as error:  # On the loop, a TimeoutError would lose its path.
            if isinstance(error, OSError) and is_about(error, path):
                raise
            raise aiohttp_error(path, error) from error

    def _url(self, path: str) -> yarl.URL:
        # Quoting a signed URL afresh would change what was signed.
        if self._guess_encoding and _ALREADY_ENCODED.fullmatch(path):
            return yarl.URL(path, encoded=True)
        return yarl.URL(path, encoded=self._settings.encoded)


class WebReply:
    def __init__(self, session: WebSession, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.reason = response.reason or ""
        self.headers = response.headers
        self._session = session
        self._response = response
        self._process = os.getpid()

    def receive(self, waiter: Waiter) -> bytes:
        return self._session.run(lambda: self._response.content.read(_PIECE_BYTES), waiter)

    def close(self) -> None:
        call_soon(self._process, self._session._loop, self._response.release)


_Running = tuple[asyncio.AbstractEventLoop, aiohttp.ClientSession, asyncio.Event]


async def _serve(settings: Any, credentials: Credentials, started: "Future[_Running]") -> None:
    allow_lookups_at_exit(asyncio.get_running_loop())
    try:
        arguments = {"requote_redirect_url": False, **settings.client_kwargs}
        arguments["trace_configs"] = [*(arguments.get("trace_configs") or ()), *credentials.traces]
        if "connector" not in arguments and settings.get_client is get_client:
            arguments["connector"] = aiohttp.TCPConnector(limit=0)  # The core sets the real limit.
        client = await settings.get_client(**arguments)
    except Exception as error:
        started.set_exception(error)
        return
    async with client:
        stop = asyncio.Event()
        started.set_result((asyncio.get_running_loop(), client, stop))
        await stop.wait()
