import logging
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tffs
from tests.support import faults
from tests.support.wire import connect, plain_proxy, transport
from tffs.core.runtime import log, metrics

__all__ = ["connect", "plain_proxy", "transport"]


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "tffs")
    return lambda start="": [line for line in caplog.messages if line.startswith(start)]


def test_each_request_has_a_line(connect, plain_proxy, bucket, lines):
    fs, path = connect(plain_proxy), bucket.put("f", b"data")
    plain_proxy.script(faults.alter(headers={"x-amz-request-id": "ABC123"}))
    fs.read_bytes(path)
    fs.exists(path + "x")
    read, head, listing = lines(("read", "stat"))
    assert re.fullmatch(
        rf"read bytes 0-\d+ {path}: GetObject 206 in [\d.]+ ms, request id \w+", read
    )
    assert "HeadObject 404" in head and "ListObjectsV2 200" in listing


def test_a_retry_says_why(connect, plain_proxy, bucket, lines):
    plain_proxy.script(faults.refuse(503, "SlowDown"))
    plain_proxy.script(faults.cut(3, in_head=True))
    connect(plain_proxy).read_bytes(bucket.put("f", b"data"))
    throttled, broken = lines("retry")
    assert "(throttled): S3 answered 503 SlowDown" in throttled and "(connection)" in broken
    assert len(lines("read")) == 3


def test_a_restart_says_why(make_fs, spy, lines):
    fs, path = make_fs(), spy.put("f", b"old")
    fs.stat(path)
    assert fs.read_bytes(spy.put("f", b"new")) == b"new"
    assert lines("restart") == [f"restart on {path}: The file was replaced while open"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "lean"),
        ({"transport": "boto3"}, "boto3, because the S3 option transport"),
        ({"config": {"user_agent": "x"}}, "boto3, because the S3 option config"),
    ],
)
def test_the_choice_of_transport_is_logged_once(make_fs, bucket, lines, options, expected):
    fs = make_fs(options=bucket.options(**options))
    for name in "ab":
        fs.read_bytes(bucket.put(name, b"data"))
    [line] = lines("transport")
    assert line.startswith(f"transport for {bucket.url}: {expected}")


def test_no_line_shows_a_key(connect, plain_proxy, bucket, lines):
    secrets = {"aws_secret_access_key": "SECRET-KEY-1", "aws_session_token": "SECRET-TOKEN"}
    plain_proxy.script(faults.refuse(500, "InternalError", "You sent SECRET-TOKEN"))
    connect(plain_proxy, **secrets).read_bytes(bucket.put("f", b"data"))
    assert lines("retry") and "SECRET" not in "".join(lines())


@pytest.mark.parametrize(
    "url",
    [
        "https://host/a b.bin?name=a b&X-Amz-Signature=SECRET",
        "https://user:SECRET@host/a",
        "https://user:SECRET@SECRET@host/a",
        OSError(5, "Failed", "https://host/a?sig=SECRET"),
    ],
)
def test_no_line_shows_the_secrets_of_a_url(lines, url):
    log.warning("%s, %r and %d", url, url, 1)
    [line] = lines()
    assert "host/a" in line and line.endswith("and 1") and "SECRET" not in line


@pytest.mark.parametrize(("level", "is_shown"), [("debug", True), ("", False)])
def test_the_variable_turns_on_logging_to_stderr(monkeypatch, level, is_shown):
    monkeypatch.setenv("TFFS_LOG", level)
    program = "import tffs; tffs.exists('memory://a/b')"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr
    assert (b"stat memory://a/b: FileNotFoundError in" in errors) == is_shown


def test_a_level_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("TFFS_LOG", "loud")
    with pytest.raises(ValueError, match=r"TFFS_LOG.*'loud'"):
        tffs.FileSystem()


def test_requests_are_counted_by_operation(connect, plain_proxy, bucket):
    fs, path = connect(plain_proxy), f"{bucket.url}/d/f"
    fs.write_bytes(path, b"data")
    fs.read_bytes(path), fs.read_bytes(path), fs.listdir(f"{bucket.url}/d"), fs.remove(path)
    counts = {key[9:]: count for key, count in fs.metrics().items() if key.startswith("requests_")}
    assert counts == {"write": 1, "read": 2, "list": 1, "stat": 1, "delete": 1, "copy": 0}
    assert fs.metrics()["requests"] == len(plain_proxy.requests) == 6


def test_only_the_callers_waiting_is_counted(make_fs, spy, monkeypatch):
    ticks = iter(range(0, 10**15, 7000))
    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter_ns=lambda: next(ticks)))
    fs, path = make_fs(memory_cache_size=0, stat_ttl=600), spy.put("f", bytes(8 << 20))
    fs.stat(path)
    before = fs.metrics()["wait_microseconds"]
    fs.read_bytes(path)
    assert (len(spy.reads), fs.metrics()["wait_microseconds"] - before) == (8, 7)
