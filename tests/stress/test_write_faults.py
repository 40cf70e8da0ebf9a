"""Writers that are stopped at random moments, and very many writers at once."""

import os
import random
import signal
import time

import pytest

from tests.support.programs import program

SIZE = 20 << 20

# Every version is one byte repeated, so that a mix or a part of one shows.
REWRITE_FOR_EVER = f"""
    try:
        for version in range(1, 1_000_000):
            with tffs.open(path, "wb") as file:
                for piece in range(20):
                    file.write(bytes([version % 256]) * {SIZE // 20})
                    if (version, piece) == (1, 10):
                        print("under way")
    except KeyboardInterrupt:
        print("interrupted")
"""


def stop_at_random(path, environment, how, chance):
    with program(REWRITE_FOR_EVER, path, environment) as process:
        assert process.stdout.readline() == "under way\n"
        time.sleep(chance.uniform(0, 0.6))
        process.send_signal(how)
        output, errors = process.communicate(timeout=30)
    if how == signal.SIGINT:
        assert (process.returncode, output) == (0, "interrupted\n"), errors


def is_one_version(data):
    return data == data[:1] * SIZE and len(data) == SIZE


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_local_file_is_whole_whenever_its_writer_is_stopped(tmp_path, how):
    chance, path = random.Random(how), tmp_path / "f"
    path.write_bytes(bytes(SIZE))
    for _ in range(20):
        stop_at_random(path, None, how, chance)
        assert is_one_version(path.read_bytes())
    assert path.read_bytes() != bytes(SIZE)
    assert how == signal.SIGKILL or os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_object_is_whole_whenever_its_writer_is_stopped(bucket, how):
    chance, path = random.Random(how), bucket.put("f", bytes(SIZE))
    for _ in range(10):
        stop_at_random(path, bucket.server.environment, how, chance)
        assert is_one_version(bucket.get("f"))
    assert how == signal.SIGKILL or bucket.open_uploads() == []
