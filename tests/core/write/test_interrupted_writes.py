"""A process that is killed, interrupted, out of room or exiting leaves the old file."""

import errno
import os
import signal
import threading

from tests.support import faults
from tests.support.hostile import HostileProxy
from tests.support.programs import output_of, program

WRITE_AND_WAIT = """
    with tffs.open(path, "wb") as file:
        file.write(bytes(9 << 20))
        print("written")
        sys.stdin.read()
"""


def test_sigkill_during_a_local_write(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with program(WRITE_AND_WAIT, tmp_path / "f") as process:
        assert process.stdout.readline() == "written\n"
    assert (tmp_path / "f").read_bytes() == b"old"
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".tffs-")] == ["f"]


def test_exit_publishes_no_open_file(tmp_path):
    source = """
        import os
        vars(os).pop("O_TMPFILE", None)  # So that a leftover would show.
        binary, text = tffs.open(path + "/binary", "wb"), tffs.open(path + "/text", "w")
        binary.write(bytes(1 << 20))
        text.write("text")
        if not os.fork():
            sys.exit()  # The child's exit must leave its parent's files alone.
        os.wait()
        print(len(os.listdir(path)))
    """
    assert output_of(source, tmp_path, status=1) == "2\n"
    assert os.listdir(tmp_path) == []


def test_running_out_of_room_keeps_the_old_file(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for size in (200_000, 2_000_000):  # One fails in close(), and the other in write().
            try:
                with tffs.open(path, "wb") as file:
                    file.write(bytes(size))
            except OSError as error:
                print(error.errno, error.filename == path)
    """
    assert output_of(source, tmp_path / "f") == f"{errno.EFBIG} True\n" * 2
    assert (os.listdir(tmp_path), (tmp_path / "f").read_bytes()) == (["f"], b"old")


def test_ctrl_c_while_a_part_is_stalled_aborts_the_upload_by_exit(bucket):
    path, stalled = bucket.put("f", b"old"), threading.Event()

    def stall(exchange):
        stalled.set()
        faults.stall(exchange)

    with HostileProxy(bucket.server) as proxy:
        proxy.script(stall, on="UploadPart", times=None)
        environment = bucket.server.environment | {"AWS_ENDPOINT_URL": proxy.endpoint}
        with program("tffs.write_bytes(path, bytes(9 << 20))", path, environment) as process:
            assert stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
    assert (bucket.get("f"), bucket.open_uploads()) == (b"old", [])
