"""Knows a `sys.exit` that means success. Python tells no exit hook what the status is."""

import functools
import sys
import threading

from tffs._interpreter.shutdown import note_success
from tffs._interpreter.signals import is_handling_signal, raised_by_handler


def means_success(error: BaseException) -> bool:
    """Whether it is an exit with status 0 that answers no signal and no other exception."""
    if not isinstance(error, SystemExit) or error.code or raised_by_handler(error):
        return False
    # click ends every command from the handler of an exception that carries the status.
    return error.__context__ is None or getattr(error.__context__, "exit_code", None) == 0


@functools.cache
def watch_sys_exit() -> None:
    """From here on, a program that ends by `sys.exit(0)` counts as having run to its end."""
    leave = sys.exit

    @functools.wraps(leave)
    def marked_exit(*status: str | int | None) -> None:
        is_stopped = is_handling_signal()  # It copies the variables, so `error` must not be one.
        try:
            leave(*status)
        except SystemExit as error:
            if means_success(error) and not is_stopped:
                vars(error)["_tffs_success"] = _Success()
            raise

    sys.exit = marked_exit  # type: ignore[assignment]


class _Success:
    """Is freed with its exception. If no Python code is running then, nothing has caught that."""

    def __del__(self) -> None:
        if (
            sys._getframe().f_back is None
            and threading.get_ident() == threading.main_thread().ident
        ):
            note_success()
