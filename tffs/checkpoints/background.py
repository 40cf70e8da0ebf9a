"""A save that goes on while training does, and whose failure is never lost."""

import atexit
import logging
import os
import threading
from collections.abc import Callable

from tffs._exit import after_exit_hooks

_unreported: set["BackgroundSave"] = set()


class BackgroundSave:
    """Its thread is no daemon, so the interpreter waits for it. A forked child does not."""

    def __init__(self, description: str, work: Callable[[], None]) -> None:
        self._description = description
        self._process = os.getpid()
        self._error: BaseException | None = None
        self._done = threading.Event()
        _unreported.add(self)
        try:
            threading.Thread(target=self._run, args=(work,), name="tffs-save", daemon=False).start()
        except RuntimeError:  # Out of threads, or exiting.
            self._run(work)

    def wait(self) -> None:
        """Takes as long as the upload's own deadlines allow."""
        while self._process == os.getpid() and not self._done.wait(1.0):
            pass

    def raise_failure(self) -> None:
        if error := self._take_failure():
            raise error

    def log_failure(self) -> None:
        if error := self._take_failure():
            logging.getLogger("tffs").error("The save of %s failed: %s", self._description, error)

    def _take_failure(self) -> BaseException | None:
        _unreported.discard(self)
        return self._error if self._process == os.getpid() else None

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            _unreported.discard(self)
        except BaseException as error:
            error.add_note(f"This is from the background save of {self._description}")
            self._error = error
        finally:
            self._done.set()


@atexit.register  # Before `logging.shutdown` closes the handlers.
@after_exit_hooks  # For a save that a later hook starts.
def _report_at_exit() -> None:
    for save in _unreported.copy():
        save.wait()
        save.log_failure()
