"""Stores that decompress, buffer, misread an ETag, or give an upload up."""

import gzip
import time

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.wire import HASTY, raises_naming
from tffs import FileChangedError, UnsupportedError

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
