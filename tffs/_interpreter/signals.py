"""Puts off signal handlers during work that they could not re-enter, and knows their errors."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each answer, slowly.
import contextlib
import ctypes
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import cast

from tffs._interpreter.frames import callers

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(_signal.valid_signals())
_SIGACTION_BYTES = 256  # More than the structure takes on any system.


def hold_signals() -> contextlib.AbstractContextManager[None]:
    """Run the handlers of the signals that come during this block once it has ended.

    Python's own handler for Ctrl-C only raises, so it still runs at once.
    """
    is_main = threading.get_ident() == threading.main_thread().ident  # Handlers run only there.
    return _holding() if is_main else contextlib.nullcontext()


@contextlib.contextmanager
def _holding() -> Iterator[None]:
    arrived: dict[int, Callable[[], object]] = {}
    is_holding = True

    def note(handler: Handler, number: int, frame: FrameType | None) -> None:
        if is_holding:
            arrived[number] = partial(handler, number, frame)
        else:
            handler(number, frame)

    with contextlib.ExitStack() as ending:  # It goes on if a handler raises.
        try:
            for number in _NUMBERS:
                handler = _signal.getsignal(number)
                if callable(handler) and handler is not _signal.default_int_handler:
                    stand_in = partial(note, handler)
                    ending.callback(_replace, number, stand_in, handler)
                    _replace(number, handler, stand_in)
            yield
        finally:
            is_holding = False
            restoring = ending.pop_all()
            for run in reversed(arrived.values()):
                ending.callback(run)
            ending.push(restoring)


def _replace(number: int, old: Handler, new: Handler) -> None:
    """Change Python's handler alone, and keep what a C library or `siginterrupt` has set since."""
    if _signal.getsignal(number) is old:
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        sigaction = ctypes.pythonapi["sigaction"]
        sigaction(number, None, action)
        with contextlib.suppress(ValueError):  # An embedding program has another main thread.
            _signal.signal(number, new)
        sigaction(number, action, None)


def raised_by_handler(error: BaseException) -> BaseException | None:
    """The exception of a signal handler, if `error` is one or was raised in place of one."""
    if threading.get_ident() != threading.main_thread().ident:
        return None
    outer, link = set(callers(sys._getframe(1))), cast(BaseException | None, error)
    seen, found = set(), None
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if link is not error and frames and frames[0] in outer:
            break  # A caller was already handling this one.
        if any(_is_handler(frame) for frame in frames if frame not in outer):
            found = link  # urllib3 gives its own error the traceback of the cause.
        link = link.__cause__ or link.__context__
    return found


def _is_handler(frame: FrameType) -> bool:
    """A handler is known by its argument, the frame that it interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *values.get(rest or "", ())]
    return any(type(argument) is FrameType for argument in arguments)
