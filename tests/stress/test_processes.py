"""Forks, kills and exits at random moments, under load."""

import contextlib
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.invariants import bytes_on_disk
from tests.support.waiting import Child

MIB = 1 << 20
DATA = noise(6 * MIB)


@contextlib.contextmanager
def in_the_background(work, threads):
    stop = threading.Event()

    def repeat(seed):
        generator = random.Random(seed)
        while not stop.is_set():
            work(generator)

    with ThreadPoolExecutor(threads) as executor:
        running = [executor.submit(repeat, seed) for seed in range(threads)]
        try:
            yield
        finally:
            stop.set()
        for future in running:
            future.result()


@pytest.mark.parametrize("transport", ["auto", "boto3"])
@pytest.mark.parametrize("server", ["minio", "minio_tls"])
def test_hundreds_of_forks_under_load(request, tmp_path, server, transport):
    bucket = request.getfixturevalue(server).new_bucket()
    paths = [bucket.put(str(n), DATA) for n in range(4)]
    settings = {"options": bucket.options(transport=transport), "stat_ttl": 0.05}
    settings |= {"memory_cache_size": "4MiB", "block_size": "64KiB"}
    fs = tffs.FileSystem(disk_cache_dir=tmp_path, disk_cache_size="8MiB", **settings)
    inherited = fs.open(paths[0], "rb")

    def work(generator):
        offset, path = generator.randrange(len(DATA)), generator.choice(paths)
        kind = generator.randrange(4)
        if kind == 0:
            with fs.open(path, "rb") as file:
                file.seek(offset)
                received = b"".join(file.read(50_000) for _ in range(8))
            assert received == DATA[offset : offset + 400_000]
        elif kind == 1:
            assert fs.read_bytes(path, offset, 2 * MIB) == DATA[offset : offset + 2 * MIB]
        elif kind == 2:
            with tffs.FileSystem(**settings) as new:  # A new session, and a new handshake.
                assert new.listdir(bucket.url)
        else:
            fs.write_bytes(f"{bucket.url}/written-{os.getpid()}", DATA[:offset])

    def in_the_child(seed):
        generator = random.Random(seed)
        position = inherited.tell()
        assert inherited.read(100_000) == DATA[position : position + 100_000]
        for _ in range(3):
            work(generator)
        return True

    generator = random.Random(0)
    with fs, in_the_background(work, threads=6):
        for seed in range(100):
            time.sleep(generator.random() * 0.02)
            inherited.read(40_000)
            assert Child(lambda seed=seed: in_the_child(seed)).result()


def test_processes_killed_while_filling_the_disk_tier_leave_it_right(bucket, tmp_path, caplog):
    paths = [bucket.put(str(n), DATA) for n in range(8)]
    settings = {"disk_cache_dir": tmp_path, "disk_cache_size": 16 * MIB, "block_size": "64KiB"}
    fs = tffs.FileSystem(options=bucket.options(), memory_cache_size=0, **settings)
    fs.stat(paths[0])

    def fill(seed):
        for path in random.Random(seed).choices(paths, k=1000):
            fs.prefetch([path])

    generator = random.Random(0)
    for turn in range(60):
        children = [Child(lambda seed=(turn, n): fill(str(seed))) for n in range(2)]
        time.sleep(0.1 + generator.random() * 0.2)
        for child in children:
            child.kill()
        assert bytes_on_disk(tmp_path) <= fs._core.disk.usage().size <= 16 * MIB
        assert fs.read_bytes(generator.choice(paths)) == DATA
    assert fs.metrics()["bytes_from_disk"] and not caplog.records


@pytest.mark.parametrize("server", ["minio", "minio_tls"])
def test_exit_with_reads_in_flight_is_clean(request, tmp_path, server):
    bucket = request.getfixturevalue(server).new_bucket()
    path = bucket.put("f", DATA * 20)
    program = f"""
import tffs
file = tffs.open({path!r}, "rb")
files = tffs.read_many([{path!r}] * 5)
for _ in range(20):
    file.read(256 << 10)
next(files)
"""
    for turn in range(12):
        environment = {**os.environ, **bucket.server.environment}
        environment["TFFS_DISK_CACHE_DIR"] = str(tmp_path / str(turn)) if turn % 2 else ""
        command = [sys.executable, "-c", program]
        ended = subprocess.run(command, env=environment, capture_output=True, timeout=60)
        assert (ended.returncode, ended.stderr) == (0, b"")
