"""What only a real process shows: signals, pipes, terminals and the cost of starting."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest

import tffs
from tests.support.waiting import until

COMMAND = [sys.executable, "-m", "tffs"]


@contextlib.contextmanager
def started(*arguments, **options):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A child inherits an ignored Ctrl-C, as background jobs have it, but not a handled one.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*COMMAND, *map(str, arguments)], **streams | options) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            yield process
        finally:
            process.kill()


def test_help_and_version(run):
    assert run("--version").lines == [f"tffs {tffs.__version__}"]
    assert run().output == run("--help").output == run("-h").output
    assert b"--recursive" in run("cp", "--help").output


@pytest.mark.parametrize(
    "arguments", [["copy"], ["cp", "one"], ["ls", "--nope"], ["cat", "--length", "x", "f"]]
)
def test_wrong_usage_is_one_line(run, arguments):
    [line] = run(*arguments, status=2).errors.splitlines()
    assert line.endswith("--help'.")


def test_even_a_bug_is_one_line(run, spy):
    def fail(operation, path):
        raise RuntimeError("two\nlines")

    spy.before = fail
    assert run("stat", spy.url, status=1).errors == "tffs: RuntimeError: two\\nlines\n"


def test_starting_loads_no_heavy_library(tmp_path):
    script = (
        "import sys; from tffs.cli import main; main(['ls', sys.argv[1]]);"
        "print(sorted({'boto3', 'fsspec', 'numpy', 'torch', 'tqdm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"[]\n"


def test_a_closed_pipe_is_quiet(tmp_path):
    (tmp_path / "f").write_bytes(bytes(8 << 20))
    with started("cat", tmp_path / "f") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_ctrl_c_leaves_no_open_upload(bucket):
    environment = os.environ | bucket.server.environment
    with started("cp", "-", f"{bucket.url}/f", env=environment) as process:
        process.stdin.write(bytes(10 << 20))
        process.stdin.flush()
        until(bucket.open_uploads, seconds=60)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert bucket.keys() == bucket.open_uploads() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_file_and_no_other(tmp_path, number):
    (tmp_path / "f").write_bytes(b"old")
    with started("cp", "-", tmp_path / "f") as process:
        process.stdin.write(bytes(4 << 20))
        process.stdin.flush()
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": b"old"}


def test_slow_work_shows_a_bar_on_a_terminal(tmp_path):
    (tmp_path / "f").write_bytes(bytes(8 << 20))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with started("cp", tmp_path / "f", "-", stderr=terminal) as process:
        os.close(terminal)
        process.stdout.read(2 << 20)
        shown = b""
        while b"B/s]" not in shown:
            shown += os.read(screen, 4096)
        assert b"/8.00M [" in shown
        assert len(process.stdout.read()) == 6 << 20
    os.close(screen)
