"""Opens a cloud's clients, and runs their coroutines for ordinary threads."""

import asyncio
import contextlib
import math
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from tffs.errors import is_about
from tffs.plugin import current_attempt, hold_forks, path_error, transient
from tffs_fsspec.cloud.client import CloudClient
from tffs_fsspec.common.downloads import CALLS_AT_ONCE
from tffs_fsspec.common.errors import causes_of
from tffs_fsspec.common.event_loops import allow_lookups_at_exit, call_soon
from tffs_fsspec.common.waiter import Waiter

Result = TypeVar("Result")

# A transfer shows no progress, so it gets the time that all running ones take at this speed.
_SLOWEST_BYTES_PER_SECOND = 64 << 10


class ClientPool:
    """One client for each account, on fsspec's event loop. Only that loop touches `_clients`."""

    def __init__(
        self, filesystem_class: Any, client_class: type[CloudClient], options: Mapping[str, Any]
    ) -> None:
        self.client_class = client_class
        self._class = filesystem_class
        self._options = dict(options)
        self._loop = get_loop()
        self._clients: dict[str, CloudClient] = {}
        self._opening = asyncio.Lock()
        self._slots = threading.Semaphore(CALLS_AT_ONCE)
        self._moving: list[int] = []  # The size of each running transfer.
        self._pools = contextlib.AsyncExitStack()
        keeper = asyncio.run_coroutine_threadsafe(_keep_open(self._pools), self._loop)
        self.close = weakref.finalize(self, call_soon, os.getpid(), self._loop, keeper.cancel)
        self.close.atexit = False

    def run(
        self, waiter: Waiter, work: Callable[[CloudClient], Awaitable[Result]], size: int = 0
    ) -> Result:
        """`work` moves `size` bytes. It is cancelled if the caller stops waiting."""
        path = waiter.path

        async def call() -> Result:
            return await work(await self._client_for(path))

        if not self.close.alive:
            raise path_error(ConnectionError, path, "The FileSystem was closed")
        current_attempt().requests += 1
        with waiter.holding(self._slots) if size else contextlib.nullcontext():
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
            try:
                self._moving.append(size)
                return waiter.result_of(future, self._seconds_to_move if size else lambda: 0)
            except Exception as error:  # On the loop, a TimeoutError would lose its path.
                if isinstance(error, OSError) and is_about(error, path):
                    raise
                raise self._translate(path, error) from None
            finally:
                self._moving.remove(size)

    def _seconds_to_move(self) -> float:
        return sum(self._moving) / _SLOWEST_BYTES_PER_SECOND

    def _translate(self, path: str, error: Exception) -> OSError:
        if any("cannot schedule new futures" in str(cause) for cause in causes_of(error)):
            # The loop is the whole program's, so its executor is replaced only once it has ended.
            allow_lookups_at_exit(self._loop)
            return transient(path_error(ConnectionError, path, "The program is ending"))
        return self.client_class.translate(path, error)

    async def _client_for(self, path: str) -> CloudClient:
        from_url = self._class._get_kwargs_from_urls(path)
        account = repr(from_url)
        async with self._opening:
            if account not in self._clients:
                own = {"asynchronous": True, "loop": self._loop, "skip_instance_cache": True}
                with hold_forks():
                    fs = self._class(**{**from_url, **self._options, **own})
                client = self.client_class(fs, self._options)
                await client.open()
                _leave_open_at_exit(fs)
                self._pools.push_async_callback(client.close)
                self._clients[account] = client
        return self._clients[account]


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
