"""Small programs that use tffs in a process of their own."""

import contextlib
import os
import subprocess
import sys
import textwrap

# Ctrl-C must work even if the tests were started with it ignored, as background jobs are.
_START = """
import signal, sys, time, tffs
signal.signal(signal.SIGINT, signal.default_int_handler)
path = sys.argv[1]
"""


@contextlib.contextmanager
def program(source, path, environment=None):
    """Yields the running process. In `source`, `tffs` is imported and `path` is set."""
    with subprocess.Popen(
        [sys.executable, "-u", "-c", _START + textwrap.dedent(source), str(path)],
        env={**os.environ, **(environment or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(source, path, environment=None, *, status=0):
    """Run a program that must end with `status`, and no traceback. Returns what it printed."""
    with program(source, path, environment) as process:
        output, errors = process.communicate(timeout=100)
    assert process.returncode == status and "Traceback" not in errors, errors
    return output
