"""fsspec's async methods, each of which runs the plain method in a thread.

The filesystems do not extend `AsyncFileSystem`, whose plain methods fail once `asynchronous` is
set. The threads are tffs's own: asyncio's are too few, and the exit of a program waits for them.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from tffs.core import Components


class _Running(threading.local):
    core: Components | None = None


_running = _Running()


def core_for_call(core: Components) -> Components:
    """In the thread of an async call, the view of `core` that is cancelled with that call."""
    view = _running.core
    return view if view is not None and view.tasks.pool is core.tasks.pool else core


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
    """A cancelled call starts no further write, which could replace a newer one."""
    core = fs._core.cancellable()
    outcome: Future[Any] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            _running.core = core
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                _running.core = None

    task = core.tasks.pool.submit(work)
    if core.tasks.pool.is_closed:
        task.run()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        core.tasks.cancel()
        raise
