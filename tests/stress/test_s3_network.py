"""The S3 backend with real time, random faults and forks."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tffs
from benchmarks.minio import Minio
from tests.support import faults
from tests.support.buckets import Server
from tests.support.filesystems import EAGER_HEDGING, RestlessController, noise
from tests.support.hostile import random_proxy
from tests.support.waiting import Child
from tests.support.wire import connect, proxy, transport
from tffs.core.store import RetryPolicy

__all__ = ["connect", "proxy", "transport"]

with_and_without_hedges = pytest.mark.parametrize(
    "hedging", [None, EAGER_HEDGING], ids=["plain", "hedged"]
)
over_http_and_tls = pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])


@pytest.fixture(scope="module")
def bucket():
    with Minio() as minio:
        yield Server(minio.endpoint, minio.access_key, minio.secret_key).new_bucket()


def test_a_stall_is_given_up_after_about_five_seconds(bucket, proxy, connect):
    fs, data = connect(proxy, RetryPolicy()), noise(100_000)
    stalls = {
        "head": faults.stall,
        "body": faults.cut(500, hang=True),
        "drip": faults.trickle(1, 0.2),
    }
    for name, fault in stalls.items():
        proxy.script(fault, on=lambda request, name=name: request.target.endswith(name))

    def seconds_to_read(path):
        start = time.monotonic()
        assert fs.read_bytes(path) == data
        return time.monotonic() - start

    paths = [bucket.put(name, data) for name in stalls]
    fs.exists(bucket.url)
    with ThreadPoolExecutor() as pool:
        assert all(5 <= seconds < 7 for seconds in pool.map(seconds_to_read, paths))


@over_http_and_tls
@with_and_without_hedges
def test_random_faults_never_give_a_wrong_byte(bucket, make_fs, transport, tls, hedging):
    with random_proxy(bucket.server, seed=7, rate=0.1, tls=tls) as options:
        options["s3"] |= {"transport": transport, "part_size": 5 << 20}
        fs = make_fs(
            options=options,
            retry=RetryPolicy(first_timeout=1),
            memory_cache_size=0,
            hedging=hedging,
            controller=RestlessController,
        )

        def round_trip(seed):
            folder = f"{bucket.url}/random/{seed}"
            data = noise(int(2 ** random.Random(seed).uniform(0, 23.5)), seed)
            fs.write_bytes(f"{folder}/f", data, overwrite=False)
            fs.rename(f"{folder}/f", f"{folder}/g")
            assert fs.listdir(folder) == ["g"]
            assert fs.read_bytes(f"{folder}/g") == data
            fs.rmtree(folder)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(round_trip, range(80)))
    assert fs.metrics()["retries"] > 20


@over_http_and_tls
@with_and_without_hedges
def test_many_small_files_are_right_under_faults_forks_and_ctrl_c(bucket, make_fs, tls, hedging):
    contents = [noise(int(1.03**number), number) for number in range(400)]
    paths = [bucket.put(f"small/{number}", data) for number, data in enumerate(contents)]
    chance = random.Random(0)
    with random_proxy(bucket.server, seed=3, rate=0.02, tls=tls) as options:
        fs = make_fs(
            options=options,
            retry=RetryPolicy(first_timeout=1),
            memory_cache_size=0,
            hedging=hedging,
            controller=RestlessController,
        )
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(20):
            files = fs.read_many(paths)
            start = list(itertools.islice(files, chance.randrange(1, 400)))
            child = Child(lambda files=files, start=start: [*start, *files] == contents)
            assert [*start, *files] == contents and child.result()
            ctrl_c = threading.Timer(
                chance.uniform(0.01, 0.3), os.kill, (os.getpid(), signal.SIGINT)
            )
            with pytest.raises(KeyboardInterrupt):
                ctrl_c.start()
                for _ in range(20):
                    assert list(fs.read_many(paths)) == contents
        signal.signal(signal.SIGINT, previous)
    assert fs.metrics()["retries"] > 100


@over_http_and_tls
def test_children_forked_amid_new_sessions_and_connections_can_read(bucket, transport, tls):
    path, stop = bucket.put("forked", b"abc"), threading.Event()
    with random_proxy(bucket.server, seed=0, rate=0, tls=tls) as options:
        options["s3"]["transport"] = transport

        def read():
            with tffs.FileSystem(options=options) as fs:
                return fs.read_bytes(path) == b"abc"

        def keep_reading():
            while not stop.is_set():
                assert read()

        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(keep_reading) for _ in range(3)]
            try:
                for _ in range(40):
                    start = time.monotonic()
                    if (child := os.fork()) == 0:
                        try:
                            signal.signal(signal.SIGALRM, signal.SIG_DFL)
                            signal.alarm(20)
                            os._exit(0 if read() else 1)
                        finally:
                            os._exit(2)
                    assert time.monotonic() - start < 5
                    assert os.waitpid(child, 0)[1] == 0
            finally:
                stop.set()
            for reader in readers:
                reader.result()
