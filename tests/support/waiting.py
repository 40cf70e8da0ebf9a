"""Waiting for other threads and processes, always with a deadline."""

import os
import pickle
import signal
import time
import traceback
import warnings


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


class Child:
    """Runs `work` in a forked child, which is killed if it hangs."""

    def __init__(self, work, seconds=40):
        self._reader, writer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", DeprecationWarning
            )  # Forking with threads is the point.
            self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                try:
                    outcome = (True, work())
                except BaseException:
                    outcome = (False, traceback.format_exc())
                with open(writer, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writer)

    def result(self):
        with open(self._reader, "rb") as pipe:
            data = pipe.read()
        _, status = os.waitpid(self.pid, 0)
        assert data, f"the child hung or died (status {status})"
        succeeded, value = pickle.loads(data)
        assert succeeded, value
        return value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        os.close(self._reader)
