"""Cleans up at interpreter exit, once every `atexit` hook has had its chance to use tffs.

A hook of tffs's own would run before those that were registered earlier, such as
`logging.shutdown`, and not at all if another hook were the first to use tffs. But `atexit` releases
all its hooks after it has run the last, while threads are still alive. So a finalizer does it.

A child that multiprocessing has forked runs no such hook. It cleans up in its call of `os._exit`.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from tffs._interpreter.frames import callers, has_returned

_cleanups = contextlib.ExitStack()
_failed_processes: set[int] = set()  # A forked child does not inherit its parent's failure.
_succeeded_children: set[int] = set()

_main_frame = list(callers(sys._current_frames().get(threading.main_thread().ident or 0)))[-1:]
_cleanups.callback(_main_frame.clear)  # It holds the program's globals.


def after_exit_hooks(cleanup: Callable[[], None]) -> Callable[[], None]:
    """Like `atexit.register`, but later, and in multiprocessing's children too."""
    return _cleanups.callback(cleanup)


def fail_at_exit() -> None:
    """Make this process end with status 1, once it has cleaned up and flushed its streams.

    Any thread may call it, up to and in the cleanups of `after_exit_hooks`.
    """
    _failed_processes.add(os.getpid())


def main_has_returned() -> bool:
    """Whether the program ran to its last line, with no exception and no `sys.exit`."""
    return os.getpid() in _succeeded_children or any(map(has_returned, _main_frame))


class _LastHook:
    def __init__(self) -> None:
        self._process = os.getpid()

    def __call__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        # multiprocessing releases the hooks without calling them, as a forked child starts.
        if self._process == os.getpid():
            try:
                _cleanups.close()
            finally:
                if self._process in _failed_processes:
                    _fail_after_interpreter()


def _fail_after_interpreter() -> None:
    """Have C call `fflush(NULL)` and `_exit(1)`. `os._exit` here would lose other files' data."""
    libc = ctypes.pythonapi
    for function, argument in (("_exit", 1), ("fflush", 0)):  # The last runs first.
        libc["__cxa_atexit"](libc[function], ctypes.c_void_p(argument), None)


def _hook_exit_of_child() -> None:
    """Runs once a process's main function has ended, before its threads are joined."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return
    process, leave = os.getpid(), os._exit

    def clean_up_and_leave(status: int) -> NoReturn:
        try:
            if os.getpid() == process and threading.current_thread() is threading.main_thread():
                if not status:
                    _succeeded_children.add(process)
                _cleanups.close()
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
        finally:
            leave(status or int(os.getpid() in _failed_processes))

    os._exit = clean_up_and_leave


atexit.register(_LastHook())
with contextlib.suppress(RuntimeError):  # The process is already exiting.
    threading._register_atexit(_hook_exit_of_child)  # type: ignore[attr-defined]
