"""What a cloud's own code supplies, and how its coroutines are run for ordinary threads."""

import asyncio
import contextlib
import math
import os
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import aiohttp
from fsspec.asyn import get_loop

from tffs.plugin import Condition, Page, Stat, current_attempt, hold_forks, path_error, transient
from tffs_fsspec.backend import CALLS_AT_ONCE
from tffs_fsspec.failures import causes_of
from tffs_fsspec.session import allow_lookups_at_exit, translate
from tffs_fsspec.versions import as_nanoseconds, file_stat
from tffs_fsspec.waiting import Patience

Result = TypeVar("Result")

# A request shows no progress, so it is given the time that its bytes take at this speed.
_SLOWEST_BYTES_PER_SECOND = 64 << 10

_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*")

MARK = "tffs_write"
"""Metadata by which a writer whose reply was lost knows its own object."""


class Address(NamedTuple):
    url: str
    bucket: str
    key: str


class Parts(ABC):
    """The requests of one upload. A condition that fails is a FileChangedError."""

    parallel: bool

    def __init__(self, address: Address, condition: Condition, mark: str) -> None:
        self._address = address
        self._condition = condition
        self._mark = mark

    @abstractmethod
    def size(self, index: int) -> int: ...

    @abstractmethod
    async def send(self, client: Any, index: int, data: bytes) -> None: ...

    @abstractmethod
    async def publish(self, client: Any, whole: bytes | None) -> Stat:
        """Publish the parts, or else the `whole` file."""

    @abstractmethod
    async def discard(self, client: Any) -> None: ...


class Client(ABC):
    """Single requests, through the credentials and the connections of an fsspec backend.

    The backends' own file operations cannot serve: their files publish whatever they hold when they
    are closed or collected, and their paths are not literal.
    """

    parts: type[Parts]

    @abstractmethod
    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    async def open(self) -> None:
        """Start the connection pool."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def head(self, address: Address) -> tuple[Stat, str | None]:
        """An object's stat and its `MARK`."""

    @abstractmethod
    async def get(self, address: Address, start: int, end: int, version: str) -> bytes:
        """A range that lies within `version`. Any other version is a FileChangedError."""

    @abstractmethod
    async def buckets(self) -> Sequence[str]: ...

    @abstractmethod
    async def list(self, start: Address, token: str | None, *, flat: bool, limit: int) -> Page:
        """The whole keys that begin with `start.key`."""

    @abstractmethod
    async def delete(self, address: Address) -> None: ...

    @abstractmethod
    async def make_directory(self, address: Address) -> None:
        """The key has no last slash, here and in `remove_directory`."""

    @abstractmethod
    async def remove_directory(self, address: Address) -> None: ...

    @staticmethod
    @abstractmethod
    def translate(path: str, error: Exception) -> OSError:
        """The contract's error for one of the library's."""


class Clients:
    """One client for each account, on fsspec's event loop. Only that loop touches `_clients`."""

    def __init__(self, backend: Any, kind: type[Client], options: Mapping[str, Any]) -> None:
        self.kind = kind
        self._backend = backend
        self._options = dict(options)
        self._loop = get_loop()
        self._clients: dict[str, Client] = {}
        self._opening = asyncio.Lock()
        self._slots = threading.Semaphore(CALLS_AT_ONCE)
        self._pools = contextlib.AsyncExitStack()
        keeper = asyncio.run_coroutine_threadsafe(_keep_open(self._pools), self._loop)
        self.close = weakref.finalize(self, _in_process, os.getpid(), keeper.cancel)
        self.close.atexit = False

    def run(
        self, patience: Patience, work: Callable[[Client], Awaitable[Result]], size: int = 0
    ) -> Result:
        """`work` moves `size` bytes. It is cancelled if the caller stops waiting."""
        path = patience.path

        async def call() -> Result:
            return await work(await self._client_for(path))

        if not self.close.alive:
            raise path_error(ConnectionError, path, "The FileSystem was closed")
        current_attempt().requests += 1
        with patience.holding(self._slots) if size else contextlib.nullcontext():
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
            try:
                return patience.result_of(future, size / _SLOWEST_BYTES_PER_SECOND)
            except Exception as error:  # Not on the loop, which would remake a TimeoutError bare.
                if isinstance(error, OSError) and error.filename == path:
                    raise
                raise self._translate(path, error) from None

    def _translate(self, path: str, error: Exception) -> OSError:
        """A request's query can hold a signature or an upload's id, so no error may show it."""
        if any("cannot schedule new futures" in str(cause) for cause in causes_of(error)):
            # The loop is the whole program's, so its executor is replaced only once it has ended.
            allow_lookups_at_exit(self._loop)
            return transient(path_error(ConnectionError, path, "The program is ending"))
        failure = self.kind.translate(path, error)
        failure.strerror = _QUERY.sub(r"\1", failure.strerror or "")
        failure.args = (failure.errno, failure.strerror)
        return failure

    async def _client_for(self, path: str) -> Client:
        from_url = self._backend._get_kwargs_from_urls(path)
        account = repr(from_url)
        async with self._opening:
            if account not in self._clients:
                own = {"asynchronous": True, "loop": self._loop, "skip_instance_cache": True}
                with hold_forks():
                    fs = self._backend(**{**from_url, **self._options, **own})
                client = self.kind(fs, self._options)
                await client.open()
                _leave_open_at_exit(fs)
                self._pools.push_async_callback(client.close)
                self._clients[account] = client
        return self._clients[account]


def object_stat(size: int, changed: object, mark: str) -> Stat:
    return file_stat(size, as_nanoseconds(changed), mark.strip('"'))


def network_error(path: str, error: Exception) -> OSError:
    """For a failure that is no refusal by the store. A library may have wrapped aiohttp's error."""
    causes = (cause for cause in causes_of(error) if isinstance(cause, aiohttp.ClientError))
    return translate(path, next(causes, error))


async def _keep_open(pools: contextlib.AsyncExitStack) -> None:
    """The loop's timer holds the pools until this is cancelled, even through an exit or a fork.

    A forked child that collected them would take their sockets off its parent's event loop.
    """
    async with pools:
        await asyncio.sleep(math.inf)


def _leave_open_at_exit(fs: Any) -> None:
    """Both libraries close their pools at exit, when a background save may still need them.

    In a forked child, adlfs would also wait for ever on the event loop of its parent.
    """
    for finalizer in weakref.finalize._registry.copy():  # type: ignore[attr-defined]
        if (watched := finalizer.peek()) and watched[0] is fs:
            finalizer.atexit = False


def _in_process(process: int, call: Callable[[], object]) -> None:
    if process == os.getpid():
        call()
