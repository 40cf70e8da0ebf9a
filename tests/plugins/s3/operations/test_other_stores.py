"""Stores that decompress, buffer, misread an ETag, or give an upload up."""

import contextlib
import gzip
import socket
import threading
import time

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.wire import HASTY, PATIENT, raises_naming
from tffs import FileChangedError, UnsupportedError
from tffs.core.store import RetryPolicy
from tffs_s3.http.sockets import timeout_for_body

TWO_PARTS = noise((5 << 20) + 1)
TEXT = b"".join(b"line %d\n" % number for number in range(20_000))


@pytest.mark.parametrize("head_tells", [True, False], ids=["told by HEAD", "untold"])
def test_a_store_that_decompresses_never_gives_half_a_file(
    bucket, plain_proxy, connect, tmp_path, head_tells
):
    def decompress(exchange):
        real = exchange.forward(changing={"range": None})
        chunks = b"%x\r\n%b\r\n0\r\n\r\n" % (len(TEXT), gzip.decompress(real.body))
        headers = {"etag": f"W/{real.headers['etag']}", "transfer-encoding": "chunked"}
        exchange.send(faults.Response(200, headers, chunks))

    plain_proxy.script(decompress, on="GetObject", times=None)
    if not head_tells:
        plain_proxy.script(faults.alter(headers={"content-encoding": None}), times=None)
    fs, path = connect(plain_proxy), bucket.put("f", gzip.compress(TEXT), ContentEncoding="gzip")
    for read in (
        lambda: fs.read_bytes(path),
        lambda: fs.open(path, "rb").read(),
        lambda: list(fs.read_many([path])),
        lambda: fs.copy(path, tmp_path / "copy"),
        lambda: fs.open(path, "ab"),
    ):
        with raises_naming(UnsupportedError, path, "Content-Encoding"):
            read()
    assert list(tmp_path.iterdir()) == []


def has_quoted_etag(request):
    return request.method in ("PUT", "POST") and '"' in request.headers.get("if-match", "")


@pytest.mark.parametrize("data", [b"new", TWO_PARTS], ids=["put", "parts"])
def test_a_store_that_refuses_a_quoted_etag_gets_a_bare_one(bucket, plain_proxy, connect, data):
    plain_proxy.script(faults.refuse(412, "PreconditionFailed"), on=has_quoted_etag, times=None)
    fs, path = connect(plain_proxy), bucket.put("f", b"old")
    old = fs.stat(path).version
    new = fs.write_bytes(path, data, if_version=old).version
    with fs.open(path, "ab") as file:
        file.write(b"+")
    assert (plain_proxy.requests[-1].headers["if-match"], plain_proxy.injected) == (new, 1)
    with raises_naming(FileChangedError, path):
        fs.write_bytes(path, b"late", if_version=old)
    assert bucket.get("f") == data + b"+"


def test_a_true_conflict_is_not_tried_again_without_quotes(bucket, plain_proxy, connect):
    def lose_the_race(exchange):
        bucket.put("f", b"theirs")
        faults.refuse(412, "PreconditionFailed")(exchange)

    fs, path = connect(plain_proxy), bucket.put("f", b"old")
    plain_proxy.script(lose_the_race, on="PutObject")
    with raises_naming(FileChangedError, path):
        fs.write_bytes(path, b"new", if_version=fs.stat(path).version)
    assert (bucket.get("f"), len(plain_proxy.seen("PutObject"))) == (b"theirs", 1)


def test_an_upload_that_met_a_409_starts_again_if_its_bytes_are_at_hand(
    bucket, plain_proxy, connect, tmp_path
):
    fs, conflict = connect(plain_proxy), faults.refuse(409, "ConditionalRequestConflict")
    (tmp_path / "f").write_bytes(TWO_PARTS)
    plain_proxy.script(conflict, on="CompleteMultipartUpload")
    fs.write_bytes(f"{bucket.url}/written", TWO_PARTS, overwrite=False)
    plain_proxy.script(conflict, on="CompleteMultipartUpload")
    fs.copy(tmp_path / "f", f"{bucket.url}/copied")
    plain_proxy.script(conflict, on="CompleteMultipartUpload")
    path = f"{bucket.url}/streamed"
    with raises_naming(FileChangedError, path, "Write the file again"), fs.open(path, "xb") as file:
        file.write(TWO_PARTS)
    completed = [request.target for request in plain_proxy.seen("CompleteMultipartUpload")]
    assert len(completed) == len(set(completed)) == 5
    assert (bucket.keys(), bucket.open_uploads()) == (["copied", "written"], [])
    assert bucket.get("copied") == bucket.get("written") == TWO_PARTS


def test_a_put_that_met_a_409_is_sent_again(bucket, plain_proxy, connect):
    plain_proxy.script(faults.refuse(409, "ConditionalRequestConflict"), on="PutObject")
    connect(plain_proxy).write_bytes(f"{bucket.url}/f", b"abc", overwrite=False)
    assert bucket.get("f") == b"abc"


def test_a_lasting_error_inside_a_200_is_raised_at_once(bucket, plain_proxy, connect):
    fs, source, path = connect(plain_proxy), bucket.put("source", b"abc"), f"{bucket.url}/f"
    for code, kind, operation, write in (
        ("AccessDenied", PermissionError, "CopyObject", lambda: fs.copy(source, path)),
        ("AccessDenied", PermissionError, "CompleteMultipartUpload", None),
        ("EntityTooSmall", OSError, "CompleteMultipartUpload", None),
    ):
        plain_proxy.reset()
        plain_proxy.script(faults.refuse(200, code), on=operation, times=None)
        with raises_naming(kind, path, code):
            write() if write else fs.write_bytes(path, TWO_PARTS)
        assert plain_proxy.injected == 1


def test_a_proxy_that_buffers_a_large_body_gets_time_to_pass_it_on(plain_proxy, connect):
    def pass_on_slowly(exchange):
        time.sleep(HASTY.first_timeout * 2)
        faults.answer(200, headers={"etag": '"1"'})(exchange)

    plain_proxy.script(pass_on_slowly)
    assert connect(plain_proxy, HASTY).write_bytes("s3://data/f", bytes(5 << 20)).version == "1"
    assert len(plain_proxy.requests) == 1


def is_conditional(request):
    return request.method == "PUT" and "if-none-match" in request.headers


def test_a_store_that_ignores_conditions_replaces_no_file(bucket, plain_proxy, connect):
    plain_proxy.script(faults.alter(asking={"if-none-match": None}), on=is_conditional)
    path = bucket.put("f", b"old")
    with raises_naming(FileExistsError, path):
        connect(plain_proxy).write_bytes(path, b"new", overwrite=False)
    assert bucket.get("f") == b"old"


def test_on_a_store_that_refuses_conditions_one_of_two_writers_wins(
    bucket, plain_proxy, connect, monkeypatch
):
    fs, rival = connect(plain_proxy), connect(plain_proxy, PATIENT._replace(tries=2))
    path, outcomes = f"{bucket.url}/f", []

    def let_the_rival_try(exchange):
        try:
            outcomes.append(rival.write_bytes(path, b"rival", overwrite=False))
        except OSError as error:
            outcomes.append(error)
        faults.none(exchange)

    plain_proxy.script(faults.refuse(501, "NotImplemented"), on=is_conditional, times=None)
    plain_proxy.script(let_the_rival_try, on=lambda request: request.body == b"first")
    fs.write_bytes(path, b"first", overwrite=False)
    assert "Another writer" in str(outcomes[0])
    assert (bucket.keys(), bucket.get("f")) == (["f"], b"first")

    plain_proxy.script(faults.refuse(500, "InternalError"), on="DeleteObject")
    fs.write_bytes(f"{path}2", b"leaves its claim", overwrite=False)
    fs.remove(f"{path}2")
    monkeypatch.setattr("tffs_s3.operations.claims._STALE_SECONDS", 0)
    rival.write_bytes(f"{path}2", b"", overwrite=False)
    assert bucket.keys() == ["f", "f2"]


@pytest.mark.parametrize("is_discarded", [False, True])
def test_a_lost_reply_leaves_no_empty_upload(bucket, plain_proxy, connect, is_discarded):
    plain_proxy.script(faults.lose_reply, on="CreateMultipartUpload")
    if is_discarded:
        plain_proxy.script(faults.refuse(403, "AccessDenied"), on="UploadPart", times=None)
    with contextlib.suppress(PermissionError):
        connect(plain_proxy).write_bytes(f"{bucket.url}/f", TWO_PARTS)
    assert (bucket.open_uploads(), bucket.keys()) == ([], [] if is_discarded else ["f"])


def test_an_upload_that_may_be_another_writers_is_left_alone(bucket, plain_proxy, connect):
    theirs = bucket.client.create_multipart_upload(Bucket=bucket.name, Key="f")["UploadId"]
    plain_proxy.script(faults.lose_reply, on="CreateMultipartUpload")
    connect(plain_proxy).write_bytes(f"{bucket.url}/f", TWO_PARTS)
    assert theirs in [upload["UploadId"] for upload in bucket.open_uploads()]


def test_a_body_that_waits_in_buffers_is_sent_once(make_fs, transport):
    """The server goes on only once several of the first timeouts have passed."""

    def serve():
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            while request.readline().strip():
                pass
            threading.Event().wait(0.3)
            request.read(8_000_000)
            connection.sendall(b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\n\r\n')

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        retry = HASTY._replace(tries=1, first_timeout=0.1)
        fs = make_fs(options={"s3": {**options, "transport": transport}}, retry=retry)
        assert fs.write_bytes("s3://data/f", bytes(8_000_000)).version == "1"


def test_the_first_try_of_an_upload_is_long_enough_at_a_tenth_of_a_megabyte_a_second():
    for size in (1_000_000, 8_000_000, 8 << 20):
        assert timeout_for_body(RetryPolicy().first_timeout, size) > size / 100_000
