"""What a copy inside the store keeps, and what an append sends. tests/interop runs these too."""

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.wire import raises_naming
from tffs import FileChangedError

PART = 5 << 20
TWO_PARTS = noise(PART + 1)
TAGS = {"owner": "a b+c", "stage": "x=1"}
UNUSUAL_HEADERS = {
    "usual": {"Expires": "Thu, 01 Jan 2037 00:00:00 GMT", "x-amz-meta-by": "me"},
    "not ASCII": {"Content-Disposition": 'inline; filename="résumé"', "x-amz-meta-by": "José à"},
    "no room for a mark": {"x-amz-meta-notes": "n" * 2010},
}


@pytest.fixture(autouse=True)
def small_copy_parts(monkeypatch):
    monkeypatch.setattr("tffs_s3.operations.copies._COPY_PART", PART)


def put_with_headers(bucket, key, data, headers):
    """boto3 refuses some of them as arguments."""

    def add(request, **_):
        for name, value in headers.items():
            request.headers[name] = value

    bucket.client.meta.events.register("before-sign.s3.PutObject", add)
    try:
        return bucket.put(key, data, ContentType="text/csv", Tagging="owner=a%20b%2Bc&stage=x%3D1")
    finally:
        bucket.client.meta.events.unregister("before-sign.s3.PutObject", add)


def description(bucket, key):
    where = {"Bucket": bucket.name, "Key": key}
    headers = bucket.client.head_object(**where)["ResponseMetadata"]["HTTPHeaders"]
    headers.pop("x-amz-meta-tffs-write", None)
    kept = ("content-", "expires", "x-amz-meta-")
    tags = {tag["Key"]: tag["Value"] for tag in bucket.client.get_object_tagging(**where)["TagSet"]}
    return {k: v for k, v in headers.items() if k.startswith(kept) and k != "content-md5"}, tags


@pytest.mark.parametrize("data", [b"abc", TWO_PARTS], ids=["whole", "in parts"])
def test_a_rename_keeps_headers_metadata_and_tags(bucket, plain_proxy, connect, data):
    fs = connect(plain_proxy)
    for name, headers in UNUSUAL_HEADERS.items():
        source = put_with_headers(bucket, "source", data, headers)
        before = description(bucket, "source")
        assert before[1] == TAGS and before[0].keys() >= set(map(str.lower, headers))
        fs.rename(source, f"{bucket.url}/{name}")
        assert description(bucket, name) == before
    for request in plain_proxy.requests:  # moto has no limit of its own.
        sizes = [len(k + v) for k, v in request.headers.items() if k.startswith("x-amz-meta-")]
        assert sum(sizes) <= 2048


def test_a_copy_with_no_mark_knows_its_object_only_after_a_lost_reply(bucket, plain_proxy, connect):
    def lose_the_race(exchange):
        bucket.put("taken", b"abc")
        faults.refuse(412, "PreconditionFailed")(exchange)

    fs = connect(plain_proxy)
    source = put_with_headers(bucket, "source", b"abc", UNUSUAL_HEADERS["not ASCII"])
    plain_proxy.script(lose_the_race, on="CopyObject")
    with raises_naming(FileExistsError, f"{bucket.url}/taken"):
        fs.rename(source, f"{bucket.url}/taken")
    plain_proxy.script(faults.lose_reply, on="CopyObject")
    fs.rename(source, f"{bucket.url}/free")
    assert bucket.keys() == ["free", "taken"]


@pytest.mark.parametrize("data", [b"abc", TWO_PARTS], ids=["whole", "in parts"])
def test_an_append_keeps_headers_metadata_and_tags(bucket, plain_proxy, connect, data):
    path = put_with_headers(bucket, "f", data, UNUSUAL_HEADERS["not ASCII"])
    before = description(bucket, "f")
    connect(plain_proxy).open(path, "ab").close()
    assert description(bucket, "f") == before


def test_tags_that_cannot_be_read_are_kept_by_the_store_or_are_an_error(
    bucket, plain_proxy, connect
):
    fs, source = connect(plain_proxy), put_with_headers(bucket, "source", TWO_PARTS, {})
    plain_proxy.script(faults.refuse(403, "AccessDenied"), on="GetObjectTagging", times=None)
    fs.copy(source, f"{bucket.url}/copy")
    with raises_naming(PermissionError, source, "s3:GetObjectTagging"):
        fs.open(source, "ab").close()
    assert description(bucket, "copy")[1] == description(bucket, "source")[1] == TAGS
    fs.open(bucket.put("untagged", b"abc"), "ab").close()


def test_metadata_that_no_header_shows_is_kept_by_the_store_or_is_an_error(
    bucket, plain_proxy, connect
):
    fs, source = connect(plain_proxy), bucket.put("source", TWO_PARTS)
    hide = faults.alter(headers={"x-amz-missing-meta": "1"})
    plain_proxy.script(hide, on="HeadObject", times=None)
    fs.copy(source, f"{bucket.url}/copy")
    assert "x-amz-metadata-directive" not in plain_proxy.seen("CopyObject")[0].headers
    with raises_naming(OSError, source, "would be lost"):
        fs.open(source, "ab").close()


@pytest.mark.parametrize(("old", "new"), [(PART, 0), ((16 << 20) + 1, 10), (PART + 7, PART + 20)])
def test_an_append_copies_the_old_bytes_inside_the_store(bucket, plain_proxy, connect, old, new):
    fs, data = connect(plain_proxy), noise(old + new)
    plain_proxy.script(faults.lose_reply, on="CompleteMultipartUpload")
    with fs.open(bucket.put("f", data[:old]), "ab") as file:
        assert file.tell() == old
        file.write(data[old:])
    assert bucket.get("f") == data
    assert fs.metrics()["bytes_fetched"] < 300_000
    parts = plain_proxy.seen("UploadPartCopy") + plain_proxy.seen("UploadPart")
    assert sum(len(part.body) for part in parts) < new + 3
    sizes = []
    for part in sorted(parts, key=lambda part: part.target.partition("partNumber=")[2]):
        first, _, last = part.headers.get("x-amz-copy-source-range", "")[6:].partition("-")
        sizes.append(len(part.body) or int(last) + 1 - int(first))
    assert set(sizes[:-1]) <= {max(sizes)}  # As R2 demands.


@pytest.mark.parametrize(
    "refusal",
    [faults.refuse(501, "NotImplemented"), faults.answer(200, headers={"etag": '"empty"'})],
    ids=["refused", "taken for an empty part"],
)
def test_a_store_that_copies_no_parts_is_sent_the_bytes(bucket, plain_proxy, connect, refusal):
    plain_proxy.script(refusal, on="UploadPartCopy", times=None)
    fs, path = connect(plain_proxy), put_with_headers(bucket, "f", TWO_PARTS, {"x-amz-meta-a": "b"})
    with fs.open(path, "ab") as file:
        file.write(b"+")
    fs.copy(path, f"{path}2")
    headers, tags = description(bucket, "f2")
    assert (headers["content-type"], headers["x-amz-meta-a"], tags) == ("text/csv", "b", TAGS)
    assert (bucket.get("f2"), bucket.open_uploads()) == (TWO_PARTS + b"+", [])


def test_a_large_append_never_undoes_another_write(bucket, plain_proxy, connect):
    def replace_first(exchange):
        bucket.put("f", TWO_PARTS + b"theirs")
        faults.refuse(412, "PreconditionFailed")(exchange)

    plain_proxy.script(replace_first, on="UploadPartCopy")
    fs, path = connect(plain_proxy), bucket.put("f", TWO_PARTS)
    first, second = fs.open(path, "ab"), fs.open(path, "ab")
    first.write(b"+")
    first.close()
    with raises_naming(FileChangedError, path):
        second.close()
    assert (bucket.get("f"), bucket.open_uploads()) == (TWO_PARTS + b"theirs+", [])
