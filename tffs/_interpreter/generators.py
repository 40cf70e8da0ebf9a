"""Closes the generators that are still open at exit.

Python would do it only as it tears modules down, when their cleanup fails with a traceback.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from tffs._interpreter.shutdown import after_exit_hooks

Arguments = ParamSpec("Arguments")
Opened = TypeVar("Opened", bound=Iterator[Any])

# The process that made each. A forked child must leave its parent's workers alone.
_makers: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def closed_at_exit(function: Callable[Arguments, Opened]) -> Callable[Arguments, Opened]:
    """Decorates a generator function."""

    @functools.wraps(function)
    def start(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Opened:
        generator = function(*args, **kwargs)
        _makers[generator] = os.getpid()
        return generator

    return start


@after_exit_hooks
def _close_all() -> None:
    for reference in _makers.keyrefs():
        if (generator := reference()) is not None and _makers[generator] == os.getpid():
            with contextlib.suppress(ValueError):  # Another thread is running it.
                generator.close()
