"""Every fault gives the right bytes or one typed error, on both transports, over HTTP and TLS.

tests/interop runs these again in front of MinIO.
"""

import gzip
import re
import time
from types import SimpleNamespace

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.wire import HASTY, raises_naming
from tffs import FileChangedError

DATA = noise(600_000)
TWO_PARTS = noise((5 << 20) + 100)
OFFSET = 256 << 10  # The start of the second block.


def survives(proxy, scripted, action, expected, *, on=None, costs_a_request=True):
    """`action` gives `expected` under each fault, and each fault is really met."""
    for name, fault in scripted.items():
        proxy.reset()
        proxy.script(fault, on=on)
        assert action() == expected, name
        assert proxy.injected == 1, name
        assert len(proxy.requests) > 1 or not costs_a_request, name


def test_server_errors_and_throttling_are_retried(bucket, proxy, connect):
    fs, path = connect(proxy), f"{bucket.url}/f"
    refusals = {
        "500": faults.refuse(500, "InternalError"),
        "502 from a gateway": faults.answer(502, b"<html><body>Bad gateway<br></body></html>"),
        "503": faults.refuse(503, "SlowDown"),
        "bare 429": faults.answer(429),
    }
    survives(proxy, refusals, lambda: fs.write_bytes(path, b"abc").size, 3)
    survives(proxy, refusals, lambda: fs.read_bytes(path), b"abc")
    proxy.reset()
    proxy.script(refusals["500"], times=None)
    with raises_naming(OSError, path, "500 InternalError"):
        fs.read_bytes(path)
    assert len(proxy.requests) == 8


def test_a_cut_body_resumes_at_its_offset_and_version(bucket, proxy, connect):
    fs, path = connect(proxy), bucket.put("f", DATA)
    for after in (0, 1, 70_001, len(DATA) - 1):
        proxy.reset()
        proxy.script(faults.cut(after))
        assert fs.read_bytes(path) == DATA
        _, resumed = proxy.requests
        assert resumed.headers["range"].startswith(f"bytes={after}-")
        assert "if-match" in resumed.headers


def test_a_cut_head_is_never_taken_for_a_whole_one(bucket, proxy, connect):
    fs, path = connect(proxy), bucket.put("f", DATA)
    half = b'HTTP/1.1 200 OK\r\netag: "abc"\r\ncontent-length: 600'

    def half_a_size(exchange):
        exchange.write(half)
        exchange.drop()

    def no_http(exchange):
        exchange.write(b"SSH-2.0\r\n\r\n")

    cuts = {"size": half_a_size, "status": faults.cut(10, in_head=True), "other": no_http}
    survives(proxy, cuts, lambda: fs.stat(path).size, len(DATA))


def test_a_stall_or_trickle_is_given_up_and_retried(bucket, proxy, connect):
    fs, path = connect(proxy, HASTY), bucket.put("f", DATA)
    stalls = {
        "before the head": faults.stall,
        "inside the body": faults.cut(1000, hang=True),
        "trickling head": faults.trickle(1, 0.06, in_head=True),
        "trickling body": faults.trickle(1, 0.06),
    }
    survives(proxy, stalls, lambda: fs.read_bytes(path), DATA)


def test_a_connection_closed_while_idle_is_replaced(bucket, proxy, connect):
    fs, path = connect(proxy), bucket.put("f", b"abc")
    assert [fs.read_bytes(path) for _ in range(3)] == [b"abc"] * 3
    assert proxy.connections == 1
    proxy.close_connections()
    assert fs.read_bytes(path) == b"abc"
    proxy.close_connections()
    fs.write_bytes(path, DATA)
    assert bucket.get("f") == DATA
    assert proxy.connections == 3


def test_an_ignored_range_or_a_chunked_reply_gives_the_right_bytes(bucket, proxy, connect):
    fs, path = connect(proxy), bucket.put("f", DATA)
    oddities = {
        "ignored": faults.alter(asking={"range": None}),
        "wider": faults.alter(asking={"range": "bytes=5-"}),
        "shorter": faults.alter(asking={"range": f"bytes={OFFSET}-{OFFSET + 9}"}),
        "no total": faults.alter(headers={"content-range": f"bytes {OFFSET}-{2 * OFFSET - 1}/*"}),
        "chunked": faults.chunked(7001),
        "chunked and ignored": faults.chunked(7001, asking={"range": None}),
        "chunked and cut": faults.chunked(7001, whole=False),
    }
    read = lambda: fs.read_bytes(path, OFFSET, OFFSET)  # noqa: E731
    survives(proxy, oddities, read, DATA[OFFSET : 2 * OFFSET], costs_a_request=False)


def test_a_wrong_range_is_never_served(bucket, proxy, connect):
    fs, path = connect(proxy), bucket.put("f", DATA)
    wrong = {
        "later": faults.alter(asking={"range": f"bytes={OFFSET + 1}-"}),
        "earlier": faults.alter(asking={"range": "bytes=0-99"}),
        "longer than its body": faults.alter(body=lambda body: body[1:]),
        "past the total": faults.alter(
            headers={"content-range": f"bytes {OFFSET}-{2 * OFFSET - 1}/{OFFSET + 5}"}
        ),
        "unstated": faults.alter(headers={"content-range": None}),
        "passed off as the whole": faults.alter(status=200, headers={"content-range": None}),
        "unknown status": faults.alter(status=240),
        "416": faults.refuse(416, "InvalidRange"),
        "error in a 200": faults.refuse(200, "InternalError"),
    }
    survives(proxy, wrong, lambda: fs.read_bytes(path, OFFSET, 100), DATA[OFFSET : OFFSET + 100])
    proxy.reset()
    proxy.script(wrong["later"], times=None)
    with raises_naming(OSError, path, "another range"):
        fs.read_bytes(path, OFFSET, 100)


def test_encoded_and_empty_objects_read_as_stored(bucket, proxy, connect):
    fs, packed = connect(proxy), gzip.compress(bytes(5000))
    assert fs.read_bytes(bucket.put("z", packed, ContentEncoding="gzip")) == packed
    assert fs.read_bytes(bucket.put("empty")) == b""
    assert fs.read_bytes(f"{bucket.url}/z", 1 << 70, 10) == b""


def page(token):
    token = f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
    document = f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>"
    return faults.answer(200, document.encode())


def without_token(exchange):
    request = exchange.request
    request.target = re.sub(r"continuation-token=\w+&?", "", request.target).rstrip("&")
    exchange.send(exchange.forward(changing={"user-agent": "proxy"}))


def test_a_listing_is_whole_or_an_error(bucket, proxy, connect):
    fs, folder = connect(proxy), f"{bucket.url}/d"
    bucket.put("d/f")
    garbled = {
        "error in a 200": faults.refuse(200, "InternalError"),
        "half a document": faults.alter(body=lambda body: body[: len(body) // 2]),
        "no document": faults.answer(200),
        "bad size": faults.alter(body=lambda body: body.replace(b"<Size>", b"<Size>x")),
        "no time": faults.alter(body=lambda body: body.replace(b"LastModified", b"Other")),
        "no token": page(None),
    }
    survives(proxy, garbled, lambda: fs.listdir(folder), ["f"])
    for action, expected in ((fs.listdir, ["f"]), (fs.isdir, True)):
        proxy.reset()
        proxy.script(page("next"), on="ListObjectsV2")
        proxy.script(without_token, on="ListObjectsV2")
        assert action(folder) == expected
        assert proxy.injected == 2
        proxy.script(page("again"), on="ListObjectsV2", times=None)
        with raises_naming(OSError, folder, "repeats"):
            action(folder)


def test_a_write_whose_reply_is_lost_knows_its_own_object(bucket, proxy, connect):
    fs, path = connect(proxy), f"{bucket.url}/f"
    proxy.script(faults.lose_reply, on="PutObject")
    first = fs.write_bytes(path, b"one", overwrite=False)
    proxy.script(faults.lose_reply, on="PutObject")
    second = fs.write_bytes(path, b"two", if_version=first.version)
    assert (bucket.get("f"), second.version) == (b"two", fs.stat(path).version)
    proxy.script(faults.lose_reply, on="CopyObject")
    fs.copy(path, f"{path}2")
    assert bucket.get("f2") == b"two"
    proxy.script(faults.lose_reply, on="PutObject")
    proxy.script(faults.answer(404), on="HeadObject")  # As if the file came just after this look.
    with raises_naming(FileExistsError, path):  # The same bytes do not make it ours.
        fs.write_bytes(path, b"two", overwrite=False)
    assert proxy.injected == 5


def test_a_multipart_upload_survives_a_fault_at_each_step(bucket, proxy, connect):
    fs = connect(proxy)
    proxy.script(faults.refuse(503, "SlowDown"), on="CreateMultipartUpload")
    proxy.script(faults.lose_reply, on=lambda request: "partNumber=2" in request.target)
    proxy.script(faults.refuse(200, "InternalError"), on="CompleteMultipartUpload")
    proxy.script(faults.lose_reply, on="CompleteMultipartUpload")
    with fs.open(f"{bucket.url}/f", "xb") as file:
        file.write(TWO_PARTS)
    proxy.script(faults.lose_reply, on="CompleteMultipartUpload")
    proxy.script(faults.refuse(404, "NoSuchUpload"), on="CompleteMultipartUpload")
    fs.write_bytes(f"{bucket.url}/g", TWO_PARTS)
    assert proxy.injected == 6
    assert bucket.get("f") == bucket.get("g") == TWO_PARTS
    assert bucket.open_uploads() == []


def test_a_part_in_many_pieces_is_sent_whole_again(bucket, proxy, connect):
    proxy.script(faults.refuse(500, "InternalError"), on="UploadPart")
    with connect(proxy).open(f"{bucket.url}/f", "wb") as file:
        for start in range(0, len(TWO_PARTS), 700_001):
            file.write(TWO_PARTS[start : start + 700_000])
            file.write(TWO_PARTS[start + 700_000 : start + 700_001])
    assert (bucket.get("f"), proxy.injected) == (TWO_PARTS, 1)


def test_an_upload_replaced_while_its_reply_was_lost_is_a_conflict(bucket, proxy, connect):
    def complete_and_replace(exchange):
        exchange.forward()
        bucket.put("f", b"theirs")
        exchange.drop()

    fs, path = connect(proxy), f"{bucket.url}/f"
    proxy.script(complete_and_replace, on="CompleteMultipartUpload")
    proxy.script(faults.refuse(404, "NoSuchUpload"), on="CompleteMultipartUpload", times=None)
    with raises_naming(FileChangedError, path, "changed since"):
        fs.write_bytes(path, TWO_PARTS)
    assert bucket.get("f") == b"theirs"


def test_blanks_while_an_upload_is_completed_are_no_stall(
    bucket, proxy, connect, clock, monkeypatch
):
    def work_for_800_seconds(exchange):
        response = exchange.forward()
        document = response.body.rpartition(b"?>")[2]
        response.body = b" " * 4 + document
        exchange.write(exchange.head_of(response))
        for _ in range(4):
            time.sleep(0.02)  # So that each blank arrives alone.
            exchange.write(b" ")
            clock.tick(200)
        exchange.write(document)

    monkeypatch.setattr("tffs_s3.http.sockets.time", SimpleNamespace(monotonic=clock))
    proxy.script(work_for_800_seconds, on="CompleteMultipartUpload")
    fs = connect(proxy)
    fs.write_bytes(f"{bucket.url}/f", TWO_PARTS)
    assert (bucket.get("f"), fs.metrics()["retries"]) == (TWO_PARTS, 0)


def test_half_a_reply_neither_starts_nor_completes_an_upload(bucket, proxy, connect):
    half = faults.answer(200, b"<Result><UploadId>u</UploadId><ETag>e</ETag>")
    proxy.script(half, on="CreateMultipartUpload")
    proxy.script(half, on="CompleteMultipartUpload")
    connect(proxy).write_bytes(f"{bucket.url}/f", TWO_PARTS)
    assert (bucket.get("f"), proxy.injected) == (TWO_PARTS, 2)


def test_an_error_inside_a_200_is_no_success(bucket, proxy, connect):
    fs, source, path = connect(proxy), bucket.put("source", b"abc"), f"{bucket.url}/f"
    error = faults.refuse(200, "InternalError", headers={"etag": '"abc"'})
    proxy.script(error, on=lambda request: request.method in ("PUT", "DELETE"), times=None)
    with raises_naming(OSError, path, "InternalError"):
        fs.write_bytes(path, b"abc")
    with raises_naming(OSError, path, "InternalError"):
        fs.copy(source, path)
    with raises_naming(OSError, source, "InternalError"):
        fs.remove(source)


def test_credentials_that_expire_mid_upload_are_replaced(bucket, proxy, connect, monkeypatch):
    keys = bucket.server.environment
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, keys[name])
    monkeypatch.setenv("AWS_SESSION_TOKEN", "old")

    def check_token(exchange):
        if exchange.request.headers["x-amz-security-token"] == "old" and proxy.seen("UploadPart"):
            monkeypatch.setenv("AWS_SESSION_TOKEN", "new")
            return faults.refuse(400, "ExpiredToken")(exchange)
        exchange.send(exchange.forward(changing={"x-amz-security-token": None}))

    proxy.script(check_token, times=None)
    fs = connect(proxy, aws_access_key_id=None, aws_secret_access_key=None)
    fs.write_bytes(f"{bucket.url}/f", TWO_PARTS)
    assert bucket.get("f") == TWO_PARTS
    assert len(proxy.seen("CreateMultipartUpload")) == 1
    assert proxy.requests[-1].headers["x-amz-security-token"] == "new"


def test_a_skewed_clock_is_named(bucket, proxy, connect):
    fs, path = connect(proxy), f"{bucket.url}/f"
    proxy.script(faults.refuse(403, "RequestTimeTooSkewed"), times=None)
    for action in (fs.read_bytes, fs.exists):
        with raises_naming(PermissionError, path, "clock is wrong"):
            action(path)


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_to_a_foreign_host_is_not_followed(bucket, proxy, plain_proxy, connect, status):
    fs, path, foreign = connect(proxy), f"{bucket.url}/f", plain_proxy
    document = f"<Error><Code>Redirect</Code><Endpoint>127.0.0.1:{foreign.port}</Endpoint></Error>"
    headers = {"location": f"{foreign.endpoint}/{bucket.name}/f"}
    if status == 301:
        headers["x-amz-bucket-region"] = f"x@127.0.0.1:{foreign.port}/"
    proxy.script(faults.answer(status, document.encode(), headers), times=None)
    with raises_naming(OSError, path, "follows no redirect"):
        fs.read_bytes(path)
    assert foreign.connections == 0
    assert len(proxy.requests) <= 2
