"""fsspec's async methods, each of which runs the plain method in a thread.

The filesystems do not extend `AsyncFileSystem`, whose plain methods fail once `asynchronous` is
set. A call runs to its end even if its task is cancelled.
"""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

# asyncio's own executor has few threads, which would limit the requests in flight. Each loop has
# its own here, so that a forked child does not wait on its parent's threads.
_executors: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, ThreadPoolExecutor]
_executors = weakref.WeakKeyDictionary()


class BothModes:
    """A true `asynchronous` that also passes for false when fsspec's wrappers compare it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, bool | BothModes)

    def __rxor__(self, other: bool) -> bool:
        return False


def in_thread(name: str) -> Callable[..., Awaitable[Any]]:
    """An async method that calls the filesystem's plain method `name`."""

    async def method(fs: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await _run(fs, partial(getattr(fs, name), *args, **kwargs))

    return method


def with_async(*names: str) -> Callable[[Any], Any]:
    """A class decorator that adds the async method `_name` for each plain method `name`."""

    def add(cls: Any) -> Any:
        for name in names:
            setattr(cls, f"_{name}", in_thread(name))
        return cls

    return add


async def walk(fs: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    steps = await _run(fs, partial(fs.walk, *args, **kwargs))
    while step := await _run(fs, partial(next, steps, None)):
        yield step


async def _run(fs: Any, call: Callable[[], Any]) -> Any:
    loop = asyncio.get_running_loop()
    if loop not in _executors:
        _executors[loop] = ThreadPoolExecutor(fs._core.budget.connections, "tffs-async")
    return await loop.run_in_executor(_executors[loop], call)
