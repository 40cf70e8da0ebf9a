"""fsspec's async methods, each of which runs the plain method in a thread."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tffs.integrations.fsspec.names import Names

# asyncio's own executor has few threads, which would limit the requests in flight. Each loop has
# its own here, so that a forked child does not wait on its parent's threads.
_executors: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, ThreadPoolExecutor]
_executors = weakref.WeakKeyDictionary()


def in_thread(name: str) -> Callable[..., Awaitable[Any]]:
    async def method(self: "Coroutines", /, *args: Any, **kwargs: Any) -> Any:
        return await self._in_thread(partial(getattr(self, name), *args, **kwargs))

    return method


class _BothModes:
    """A true `asynchronous` that fsspec's wrappers, which compare it with theirs, accept always."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, bool | _BothModes)

    def __rxor__(self, other: bool) -> bool:
        return False


class Coroutines(Names):
    """Not fsspec's `AsyncFileSystem`, whose plain methods fail once `asynchronous` is set."""

    mirror_sync_methods = False

    def __init__(self, **storage_options: Any) -> None:
        super().__init__(**storage_options)
        # Not on the class: fsspec would share one instance, and its transaction, between threads.
        self.async_impl = bool(storage_options.get("asynchronous"))
        self.asynchronous = self.async_impl and _BothModes()

    _cat = in_thread("cat")
    _cat_file = in_thread("cat_file")
    _cat_ranges = in_thread("cat_ranges")
    _copy = in_thread("copy")
    _cp_file = in_thread("cp_file")
    _du = in_thread("du")
    _exists = in_thread("exists")
    _expand_path = in_thread("expand_path")
    _find = in_thread("find")
    _get = in_thread("get")
    _get_file = in_thread("get_file")
    _glob = in_thread("glob")
    _info = in_thread("info")
    _isdir = in_thread("isdir")
    _isfile = in_thread("isfile")
    _ls = in_thread("ls")
    _makedirs = in_thread("makedirs")
    _mkdir = in_thread("mkdir")
    _mv_file = in_thread("mv")
    _pipe = in_thread("pipe")
    _pipe_file = in_thread("pipe_file")
    _put = in_thread("put")
    _put_file = in_thread("put_file")
    _rm = in_thread("rm")
    _rm_file = in_thread("rm_file")
    _rmdir = in_thread("rmdir")
    _size = in_thread("size")
    _sizes = in_thread("sizes")
    _touch = in_thread("touch")

    async def _walk(self, path: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        steps = await self._in_thread(partial(self.walk, path, *args, **kwargs))
        while step := await self._in_thread(partial(next, steps, None)):
            yield step

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in _executors:
            _executors[loop] = ThreadPoolExecutor(self._core.budget.connections, "tffs-async")
        return await loop.run_in_executor(_executors[loop], call)
