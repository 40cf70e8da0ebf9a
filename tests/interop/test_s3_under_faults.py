"""The S3 backend against a server that checks signatures, checksums and conditions."""

import hashlib
import itertools
import json
import signal
import subprocess
import sys
import threading
import time

import numpy
import pytest
import safetensors.numpy

from benchmarks.minio import Minio
from tests.plugins.s3.test_hostile_network import *  # noqa: F403 (here, in front of MinIO)
from tests.support import faults
from tests.support.buckets import Server
from tests.support.filesystems import noise
from tests.support.waiting import until
from tests.support.wire import connect, plain_proxy, proxy, raises_naming, transport
from tffs.core.store import RetryPolicy

__all__ = ["connect", "plain_proxy", "proxy", "transport"]

LARGE = noise(11 << 20)


@pytest.mark.parametrize(
    ("operation", "data"), [("PutObject", b"abc"), ("UploadPart", LARGE)], ids=["put", "part"]
)
def test_a_flipped_bit_is_rejected_and_sent_again(bucket, proxy, connect, operation, data):
    fs, path = connect(proxy), bucket.put("f", b"old")
    proxy.script(faults.flip_a_bit, on=operation, times=None)
    with raises_naming(OSError, path, "Mismatch|BadDigest"):
        fs.write_bytes(path, data)
    assert (bucket.get("f"), bucket.open_uploads()) == (b"old", [])
    proxy.reset()
    proxy.script(faults.flip_a_bit, on=operation)
    fs.write_bytes(path, data)
    assert (bucket.get("f"), proxy.injected) == (data, 1)


@pytest.mark.parametrize("server", ["minio", "minio_tls"])
def test_a_large_put_that_is_refused_early_says_why(request, server, make_fs, transport):
    bucket = request.getfixturevalue(server).new_bucket()
    fs = make_fs(options=bucket.options(transport=transport, aws_access_key_id="unknown"))
    with raises_naming(PermissionError, f"{bucket.url}/f", "InvalidAccessKeyId"):
        fs.write_bytes(f"{bucket.url}/f", LARGE[: 8 << 20])


def test_anonymous_access_follows_the_bucket_policy(bucket, make_fs, transport):
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{bucket.name}/public/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)
    fs = make_fs(options=bucket.options(transport=transport, anonymous=True))
    assert fs.read_bytes(bucket.put("public/f", LARGE)) == LARGE
    with raises_naming(PermissionError, f"{bucket.url}/private"):
        fs.exists(bucket.put("private"))


def test_a_customer_key_encrypts(minio_tls, make_fs, transport):
    bucket = minio_tls.new_bucket()
    extra = {"SSECustomerKey": bytes(range(32))}
    fs = make_fs(options=bucket.options(transport=transport, extra_args=extra))
    for data in (b"abc", LARGE):
        fs.write_bytes(f"{bucket.url}/f", data)
        fs.copy(f"{bucket.url}/f", f"{bucket.url}/g", overwrite=True)
        assert fs.read_bytes(f"{bucket.url}/g") == data
    with raises_naming(OSError, f"{bucket.url}/g", "Server Side Encryption"):
        make_fs(options=bucket.options(transport=transport)).read_bytes(f"{bucket.url}/g")


def test_a_copy_in_parts_is_whole(bucket, plain_proxy, connect, monkeypatch):
    monkeypatch.setattr("tffs_s3.operations.copies._COPY_PART", 5 << 20)
    connect(plain_proxy).copy(bucket.put("a b+é", LARGE), f"{bucket.url}/g")
    assert bucket.get("g") == LARGE
    assert (len(plain_proxy.seen("UploadPartCopy")), plain_proxy.seen("GetObject")) == (3, [])


def test_a_slow_but_moving_reply_is_not_retried(bucket, proxy, connect):
    fs, path = connect(proxy, RetryPolicy(first_timeout=3)), bucket.put("f", LARGE[:30_000])
    proxy.script(faults.trickle(1000, 0.12))
    assert fs.read_bytes(path) == LARGE[:30_000]
    assert len(proxy.requests) == 1


def test_a_trickling_listing_is_given_up(bucket, proxy, connect):
    bucket.put("f")
    proxy.script(faults.trickle(1, 0.1))
    assert connect(proxy, RetryPolicy(first_timeout=0.3)).listdir(bucket.url) == ["f"]
    assert len(proxy.requests) > 1


@pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])
def test_a_read_outlasts_a_restart_of_the_server(make_fs, tls):
    data = noise(48 << 20)
    with Minio(tls=tls) as minio:
        bucket = Server(
            minio.endpoint, minio.access_key, minio.secret_key, minio.ca_file
        ).new_bucket()
        path = bucket.put("f", data)
        for name in ("auto", "boto3"):
            retry = RetryPolicy(tries=1)  # So that only `retry_time` can carry it through.
            fs = make_fs(options=bucket.options(transport=name), retry=retry, retry_time=60)
            with fs.open(path, "rb") as file:
                start = file.read(2 << 20)
                minio.stop()
                restart = threading.Timer(0.3, minio.start)
                restart.start()
                try:
                    assert start + file.read() == data
                finally:
                    restart.join()
            assert fs.metrics()["retries"] > 0


def test_a_save_outlasts_a_restart_of_the_server_with_one_warning(make_fs, caplog):
    with Minio() as minio:
        bucket = Server(minio.endpoint, minio.access_key, minio.secret_key).new_bucket()
        options = bucket.options(part_size=5 << 20)
        fs = make_fs(options=options, retry=RetryPolicy(tries=1), retry_time=60)
        restart = threading.Timer(0.3, minio.start)
        with fs.open(f"{bucket.url}/f", "wb") as file:
            file.write(LARGE)
            until(lambda: fs.metrics()["bytes_written"] == 10 << 20)
            minio.stop()
            restart.start()
            file.write(LARGE)
        restart.join()
        assert bucket.get("f") == LARGE * 2
    assert len([message for message in caplog.messages if "is unavailable" in message]) == 1


FEW_DESCRIPTORS = """
import hashlib, json, resource, sys, tffs
resource.setrlimit(resource.RLIMIT_NOFILE, (12, 12))
fs = tffs.FileSystem(options=json.loads(sys.argv[1]), max_connections=64)  # Too many.
print(hashlib.sha256(b"".join(fs.read_many(sys.argv[2:]))).hexdigest(), fs.metrics()["retries"])
"""


def test_few_descriptors_only_slow_reads_down(bucket, proxy, transport):
    contents = [noise(1000, n) for n in range(60)]
    paths = [bucket.put(f"{n}", content) for n, content in enumerate(contents)]
    proxy.script(faults.trickle(1000, 0.1), times=None)
    options = json.dumps(proxy.options(transport=transport))
    output = subprocess.check_output([sys.executable, "-c", FEW_DESCRIPTORS, options, *paths])
    digest, retries = output.decode().split()
    assert digest == hashlib.sha256(b"".join(contents)).hexdigest()
    assert int(retries) > 0


# Under the 5 s that a stall takes to end by itself. The stress tests ask for one second.
CTRL_C_SECONDS = 4

INTERRUPTED_LOAD = """
import json, signal, sys, tffs
signal.signal(signal.SIGINT, signal.default_int_handler)
fs = tffs.FileSystem(options=json.loads(sys.argv[1]), disk_cache_dir=sys.argv[3] or None)
try:
    tffs.load_tensors(sys.argv[2], fs=fs)
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


@pytest.mark.parametrize("has_disk_tier", [False, True])
def test_ctrl_c_ends_a_large_load_at_once(bucket, proxy, transport, has_disk_tier, tmp_path):
    tensors = {f"{n}": numpy.zeros(4 << 20, numpy.uint8) for n in range(16)}
    path = bucket.put("model.safetensors", safetensors.numpy.save(tensors))
    moving, turns, trickle = threading.Semaphore(0), itertools.count(), faults.trickle(32_000, 0.25)

    def slow_after_the_header(exchange):
        if next(turns):
            moving.release()
            trickle(exchange)
        else:
            faults.none(exchange)

    proxy.script(slow_after_the_header, on="GetObject", times=None)
    options, tier = json.dumps(proxy.options(transport=transport)), tmp_path / "tier"
    command = [sys.executable, "-c", INTERRUPTED_LOAD, options, path, tier if has_disk_tier else ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert all(moving.acquire(timeout=60) for _ in range(24))
        sent = time.monotonic()
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted\n"
        assert time.monotonic() - sent < CTRL_C_SECONDS
    assert child.returncode == 0


INTERRUPTED = """
import json, signal, sys, tffs
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
fs = tffs.FileSystem(memory_cache_size=0, options=json.loads(sys.argv[1]))
buffer = bytearray(fs.stat(sys.argv[2]).size)
try:
    fs.read_into(sys.argv[2], buffer)
except KeyboardInterrupt:
    print("interrupted", flush=True)
buffer[:] = bytes(len(buffer))
print("cleared", flush=True)
input()
print("untouched" if buffer.count(0) == len(buffer) else "written", flush=True)
"""


def test_ctrl_c_ends_a_stalled_read_at_once_and_for_good(bucket, proxy, transport):
    path, stalled, go_on = (
        bucket.put("f", noise(32 << 20)),
        threading.Semaphore(0),
        threading.Event(),
    )
    turns = itertools.count()

    def stall_then_finish(exchange):
        response = exchange.forward()
        reply = exchange.head_of(response) + response.body
        pause_at = 100_000 if next(turns) % 2 else 0  # Inside the body, or before the head.
        exchange.write(reply[:pause_at])
        stalled.release()
        go_on.wait(60)
        exchange.write(reply[pause_at:])

    proxy.script(stall_then_finish, on="GetObject", times=None)
    command = [
        sys.executable,
        "-c",
        INTERRUPTED,
        json.dumps(proxy.options(transport=transport)),
        path,
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert all(stalled.acquire(timeout=60) for _ in range(4))
        time.sleep(0.2)
        sent = time.monotonic()
        child.send_signal(signal.SIGINT)
        assert child.stdout.readline() == "interrupted\n"
        assert time.monotonic() - sent < CTRL_C_SECONDS
        assert child.stdout.readline() == "cleared\n"
        go_on.set()
        time.sleep(0.5)
        assert child.communicate("\n")[0] == "untouched\n"
