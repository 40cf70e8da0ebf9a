"""A filesystem that is really full: a tiny tmpfs, mounted in a namespace of the test's own."""

import os
import subprocess
import sys

from tests.support.filesystems import noise

ON_A_SMALL_DISK = 'mount -t tmpfs -o size=2m small "$0" && cd "$0" && exec "$@"'


def run_on_a_small_disk(code, directory, environment=None):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, directory]
    command += [sys.executable, "-c", f"import errno, os, tffs\n{code}"]
    variables = {**os.environ, **(environment or {})}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    return ended


def test_a_write_that_does_not_fit_names_its_path_and_keeps_the_old_file(tmp_path):
    code = """
import numpy

def stream():
    with tffs.open("f", "w") as file:
        for _ in range(40_000):
            file.write("x" * 99 + "\\n")

tffs.write_bytes("f", b"old")
tffs.write_bytes("memory://large", bytes(4 << 20))
for write in (
    stream,
    lambda: tffs.write_bytes("f", bytes(4 << 20)),
    lambda: tffs.copy("memory://large", "f", overwrite=True),
    lambda: tffs.save_tensors("f", {"a": numpy.zeros(1 << 20)}),
):
    try:
        write()
    except OSError as error:
        print(errno.errorcode[error.errno], error.filename, os.listdir(), open("f").read())
"""
    assert run_on_a_small_disk(code, tmp_path).stdout == "ENOSPC f ['f'] old\n" * 4


def test_a_disk_tier_that_does_not_fit_costs_one_warning(bucket, tmp_path):
    path = bucket.put("f", noise(8 << 20))
    code = f"""
import random
fs = tffs.FileSystem(disk_cache_dir=".", disk_cache_size="1GiB", memory_cache_size=0)
for _ in range(3):
    assert fs.read_bytes({path!r}) == random.Random(0).randbytes(8 << 20)
"""
    [warning] = run_on_a_small_disk(code, tmp_path, bucket.server.environment).stderr.splitlines()
    assert "Cannot write to the disk cache" in warning
