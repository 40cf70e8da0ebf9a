"""Tells whether the program had finished a file that it drops, leaves open, or has a library close.

None of those says whether an exception cut the writing short, so the stack has to.
"""

import enum
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

from tffs._interpreter import frames
from tffs._interpreter.holders import Holders
from tffs._interpreter.shutdown import main_has_returned
from tffs._interpreter.signals import raised_by_handler


class Ending(enum.Enum):
    FINISHED = enum.auto()
    INTERRUPTED = enum.auto()
    UNKNOWN = enum.auto()


class Opening:
    """The thread that opened a file, and the exceptions that came too early to interrupt it."""

    def __init__(self) -> None:
        self.was_written = False
        self.successor: Opening | None = None  # If the file was opened again, to be written anew.
        self._thread = threading.get_ident()
        handled = sys.exception()
        self._in_handler = handled is not None
        self._in_finalizer = frames.is_freeing_exception()
        self._earlier = {None, _mark(_uncaught())}
        while handled is not None and self._is_later(handled):
            self._earlier.add(_mark(handled))
            handled = handled.__context__

    def at_close(self) -> Ending:
        error = sys.exception()
        if error is None or not self._is_later(error) or not frames.is_unwinding(error):
            return self._if_freed_with_exception() or Ending.FINISHED
        if _is_clean_exit(error):
            # An exit from an `except` block may hide a failure.
            return Ending.FINISHED if error.__context__ is None else Ending.UNKNOWN
        return Ending.UNKNOWN if isinstance(error, GeneratorExit) else Ending.INTERRUPTED

    def at_drop(self, frame: FrameType | None, end: Callable[[Ending], None]) -> None:
        """`frame` has dropped the last reference. `end` is called before it goes on."""
        if self.successor and self.successor.was_written:  # As when a retry kept the last error.
            end(Ending.INTERRUPTED)
        elif ending := self._if_program_failed() or self._if_freed_with_exception():
            end(ending)
        elif threading.get_ident() != self._thread:  # A future may have held its exception.
            end(Ending.UNKNOWN)
        elif frame is not None:
            frames.after_instruction(
                frame, lambda raised: end(Ending.INTERRUPTED if raised else Ending.FINISHED)
            )
        elif self._thread == threading.main_thread().ident:  # The traceback of `sys.exit` held it.
            end(Ending.UNKNOWN)
        else:  # A thread of a C library.
            end(Ending.FINISHED)

    def at_collection(self, file: object, holders: Holders) -> Ending:
        """For a file that was dropped at some earlier time, and that a cycle has kept since."""
        if self.successor:
            return Ending.INTERRUPTED
        if holders.is_in_failed_call(file):
            return self._interruption()
        if holders.is_in_failed_call(file, indirectly=True):
            return Ending.UNKNOWN
        return self._if_program_failed() or Ending.FINISHED

    def at_exit(self, file: object, holders: Holders) -> Ending:
        if self._thread != threading.get_ident() and self._thread in sys._current_frames():
            return Ending.INTERRUPTED  # A daemon thread is still writing.
        if self.successor or main_has_returned():
            return self.at_collection(file, holders)
        if _uncaught() is not None:
            return self._if_program_failed() or Ending.FINISHED
        return Ending.UNKNOWN  # Python does not tell the status that `sys.exit` was given.

    def _if_program_failed(self) -> Ending | None:
        return self._interruption() if self._is_later(_uncaught()) else None

    def _if_freed_with_exception(self) -> Ending | None:
        is_freed = not self._in_finalizer and frames.is_freeing_exception()
        return self._interruption() if is_freed else None

    def _interruption(self) -> Ending:
        # A handler may have written a whole crash dump before it raised.
        return Ending.UNKNOWN if self._in_handler else Ending.INTERRUPTED

    def _is_later(self, error: BaseException | None) -> bool:
        return _mark(error) not in self._earlier


def is_closed_by_failed_block(module: str) -> bool:
    """Whether code of `module` is running because a `with` block has ended in an exception."""
    error, is_in_module = sys.exception(), False
    if error is None or _is_clean_exit(error):
        return False
    for frame in frames.callers(sys._getframe(1)):
        is_in_module |= frame.f_globals.get("__name__") == module
        if frame.f_code.co_name == "__exit__":
            values = frame.f_locals.values()
            given = (each for v in values for each in (v if type(v) is tuple else [v]))
            return is_in_module and any(each is error for each in given)
    return False


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code and not raised_by_handler(error)


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def _mark(error: BaseException | None) -> bytes | None:
    """Stands for an exception. A reference would keep its frames alive, and an `id` is reused."""
    return None if error is None else vars(error).setdefault("_tffs_mark", os.urandom(8))
