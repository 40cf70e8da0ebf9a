"""Cleans up at interpreter exit, once every `atexit` hook has had its chance to use tffs.

A hook of tffs's own would run before those that were registered earlier, such as
`logging.shutdown`, and not at all if another hook were the first to use tffs. But `atexit` releases
all its hooks after it has run the last, while threads are still alive. So a finalizer does it.
"""

import atexit
import contextlib
import os
from collections.abc import Callable


class _LastHook:
    def __init__(self) -> None:
        self._process = os.getpid()

    def __call__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        # multiprocessing releases the hooks without calling them, as a forked child starts.
        if self._process == os.getpid():
            _cleanups.close()


_cleanups = contextlib.ExitStack()
atexit.register(_LastHook())


def after_exit_hooks(cleanup: Callable[[], None]) -> Callable[[], None]:
    """Like `atexit.register`, but later."""
    return _cleanups.callback(cleanup)
