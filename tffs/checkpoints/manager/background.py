"""A save that goes on while training does, and whose failure is never lost."""

import atexit
import os
import threading
from collections.abc import Callable

from tffs._interpreter.shutdown import after_exit_hooks, fail_at_exit
from tffs.core.runtime import log

_running: set["BackgroundSave"] = set()

# Failures that no call has raised yet, each with its process. An error would keep its state alive.
_unraised: dict[object, int] = {}


class BackgroundSave:
    """The interpreter waits for it, and exits with status 1 if it failed and no call raised that.

    A forked child does neither.
    """

    def __init__(self, description: str, work: Callable[[], None]) -> None:
        self._description = description
        self._process = os.getpid()
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._token = object()
        _running.add(self)
        self._starting = threading.Lock()
        thread = threading.Thread(target=self._run, args=(work,), name="tffs-save", daemon=False)
        try:
            with self._starting:
                thread.start()
        except RuntimeError:  # Out of threads, or exiting.
            self._run(work)

    def wait(self) -> None:
        """Takes as long as the upload's own deadlines allow."""
        while self._process == os.getpid() and not self._done.wait(1.0):
            pass

    def raise_failure(self, note: str | None = None) -> None:
        """Raises it only once."""
        error, self._error = self._error, None
        _unraised.pop(self._token, None)
        if error is not None and self._process == os.getpid():
            if note:
                error.add_note(note)
            raise error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with self._starting:  # Or `start` would return only once it wins a core from the work.
                pass
            work()
        except BaseException as error:
            error.add_note(f"This is from the background save of {self._description}")
            self._error, _unraised[self._token] = error, self._process
            # At once, because the next call that could raise it may be hours away.
            log.error("The save of %s failed: %s", self._description, error)
        finally:
            _running.discard(self)
            self._done.set()


@atexit.register  # Before `logging.shutdown` closes the handlers.
@after_exit_hooks  # For a save that a later hook starts.
def _wait_at_exit() -> None:
    for save in _running.copy():
        save.wait()
    if os.getpid() in _unraised.values():
        fail_at_exit()
