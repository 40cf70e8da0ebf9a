"""32 threads read, write and list through random faults, and nothing leaks."""

import gc
import os
import threading
import time
from collections import Counter

import psutil

import tffs
from tests.stress.test_processes import in_the_background
from tests.support.filesystems import noise
from tests.support.hostile import random_proxy
from tests.support.invariants import bytes_on_disk, check_memory_tier
from tests.support.waiting import until

MIB = 1 << 20
SECONDS = float(os.environ.get("SOAK_SECONDS", 300))
VERSIONS = [noise(size, size) for size in (100, 70_000, MIB, 3 * MIB, 3 * MIB + 1, 9 * MIB)]


def test_a_soak_returns_only_whole_versions_and_leaks_nothing(bucket, tmp_path):
    paths = [bucket.put(f"d/{n}", VERSIONS[n % len(VERSIONS)]) for n in range(24)]
    process, outcomes, resident = psutil.Process(), [], []
    descriptors, threads = process.num_fds(), threading.active_count()

    def work(generator):
        path, kind = generator.choice(paths), generator.randrange(20)
        if kind == 0:
            try:
                with fs.open(path, "wb") as file:
                    file.write(generator.choice(VERSIONS))
            except tffs.FileChangedError:  # Its reply was lost, and another thread wrote next.
                return outcomes.append("overtaken")
        elif kind == 1:
            assert len(fs.listdir(f"{bucket.url}/d")) == len(paths)
        elif kind < 5:
            assert fs.read_bytes(path) in VERSIONS
        elif kind < 12:
            offsets = [generator.randrange(3 * MIB) for _ in range(4)]
            parts = fs.read_ranges(path, [(offset, 999) for offset in offsets])
            assert parts in [[data[at : at + 999] for at in offsets] for data in VERSIONS]
        else:
            try:
                file = fs.open(path, "rb")  # Left for the garbage collector to close.
                data = b"".join(file.read(100_000) for _ in range(generator.randrange(1, 20)))
            except tffs.FileChangedError:
                return outcomes.append("changed")
            assert any(version.startswith(data) for version in VERSIONS)
        outcomes.append("right")

    with random_proxy(bucket.server, seed=1, rate=0.03) as options:
        settings = {"disk_cache_dir": tmp_path, "disk_cache_size": 32 * MIB}
        fs = tffs.FileSystem(
            options=options, hedge=True, memory_cache_size="32MiB", stat_ttl=1, **settings
        )
        with in_the_background(work, threads=32):
            for _ in range(30):
                time.sleep(SECONDS / 30)
                resident.append(process.memory_info().rss)
        pool = fs._core.tasks.pool
        until(lambda: pool._spare == pool._threads, seconds=120)
        check_memory_tier(fs._core.blocks)
        assert bytes_on_disk(tmp_path) <= 32 * MIB
        assert not fs._core.disk.locks._held and not fs._core.stats._computations
        print(Counter(outcomes), fs.metrics(), [size // MIB for size in resident])
        assert fs.metrics()["retries"] > 0
        fs.close()

    gc.collect()
    until(lambda: threading.active_count() <= threads)
    assert process.num_fds() <= descriptors + 1  # The disk tier's lock file stays open.
    assert max(resident[20:]) <= 1.1 * max(resident[:20])
