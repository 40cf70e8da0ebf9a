"""What a program writes while the interpreter exits is kept."""

import os
import subprocess
import sys

import pytest

import tffs
from tests.support.programs import output_of

# From Python 3.12.0 to 3.12.2, no thread can start once exit has begun.
NO_THREADS = """
import _thread, threading
def refuse(*arguments, **options):
    raise RuntimeError("can't create new thread at interpreter shutdown")
threading.Thread.start = _thread.start_new_thread = refuse
"""

SAVE = """
import numpy, tffs
tffs.configure(max_block_age=60)
tffs.CheckpointManager(sys.argv[1]).save(1, numpy.ones(3 << 20, "f4"), wait=False)
"""

CHILDREN = """
import multiprocessing, sys, threading
from tffs._interpreter.shutdown import after_exit_hooks, fail_at_exit

def fail_late():
    threading.main_thread().join()
    after_exit_hooks(lambda: (print("cleaned up", end=" "), fail_at_exit()))

def work():
    threading.Thread(target=fail_late).start()

def status_of(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
    return child.exitcode

if __name__ == "__main__":
    statuses = [status_of(method, work) for method in ("fork", "forkserver", "spawn")]
    fail_at_exit()
    print([*statuses, status_of("fork", int)], end=" ")
    sys.unclosed = open("unclosed", "w")
    sys.unclosed.write("kept")
    work()
"""


def restored(fs, path):
    step, state = tffs.CheckpointManager(path, fs=fs).restore()
    return step, state.sum()


@pytest.mark.parametrize("options", ["{}", "{'session': __import__('boto3').Session}"])
def test_a_background_save_may_be_the_first_use_of_s3(make_fs, bucket, options):
    source = f"""
        import threading, numpy
        from tffs_s3 import S3Plugin
        def after_main_thread(*arguments, write=S3Plugin.write):
            threading.main_thread().join()
            return write(*arguments)
        S3Plugin.write = after_main_thread
        tffs.configure(options={{"s3": {options}}})
        tffs.CheckpointManager(path).save(1, numpy.ones(5), wait=False)
    """
    output_of(source, bucket.url, bucket.server.environment)
    assert restored(make_fs(options=bucket.options()), bucket.url) == (1, 5)


@pytest.mark.parametrize(
    ("in_hook", "afterwards"),
    [("", ""), ("", "import tffs.checkpoints"), (NO_THREADS, "import tffs.checkpoints")],
    ids=["imports tffs", "is older than tffs", "can start no thread"],
)
def test_an_exit_hook_saves(make_fs, bucket, in_hook, afterwards):
    source = f"import atexit, sys; atexit.register(exec, {in_hook + SAVE!r}, vars())\n{afterwards}"
    environment = os.environ | bucket.server.environment
    command = [sys.executable, "-c", source, bucket.url]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert restored(make_fs(options=bucket.options()), bucket.url) == (1, 3 << 20)


def test_a_file_that_logging_closes_at_exit_is_published_and_no_other(bucket):
    source = """
        import logging
        class Handler(logging.StreamHandler):
            def close(self):
                self.stream.close()
        logging.root.addHandler(Handler(tffs.open(path + "/log", "w")))
        logging.warning("x" * (9 << 20))
        left_open = tffs.open(path + "/left open", "wb")
        left_open.write(bytes(9 << 20))
    """
    output_of(source, bucket.url, bucket.server.environment, status=1)
    assert (bucket.keys(), bucket.open_uploads()) == (["log"], [])
    assert bucket.get("log") == b"x" * (9 << 20) + b"\n"


def test_a_failure_at_exit_sets_the_status_and_loses_no_other_output(tmp_path):
    (tmp_path / "children.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "children.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert result.stdout == "cleaned up " * 3 + "[1, 1, 1, 0] cleaned up "
    assert (tmp_path / "unclosed").read_text() == "kept"


def test_a_child_that_clears_its_exit_hooks_keeps_its_threads(tmp_path):
    source = """
        import atexit, os
        pool = tffs.configure()._core.tasks.pool
        if not os.fork():
            atexit._clear()  # As multiprocessing does.
            print(pool.submit(int).wait(30))
            os._exit(0)
        os.wait()
    """
    assert output_of(source, tmp_path) == "True\n"
