"""An object keeps its KMS key and its ACL. moto records both, and enforces neither."""

import pytest

from tests.support import faults, s3fs_features
from tests.support.wire import raises_naming
from tffs import gfile
from tffs.core import default

PART = 5 << 20
KMS = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "own-key"}


def key_of(bucket, name):
    return bucket.client.head_object(Bucket=bucket.name, Key=name).get("SSEKMSKeyId")


@pytest.mark.parametrize("size", [3, PART + 1])
def test_appends_copies_and_renames_keep_the_key(bucket, plain_proxy, connect, monkeypatch, size):
    monkeypatch.setattr("tffs_s3.operations.copies._COPY_PART", PART)
    fs, path = connect(plain_proxy), bucket.put("f", bytes(size), **KMS)
    with fs.open(path, "ab") as file:
        file.write(b"+")
    fs.copy(path, f"{path}2", overwrite=True)
    fs.rename(f"{path}2", f"{path}3")
    assert key_of(bucket, "f") == key_of(bucket, "f3") == "own-key"


def test_gfile_and_fsspec_keep_the_key_and_the_tags(bucket, make_fs):
    path = bucket.put("f", b"a", Tagging="t=1", Metadata={"m": "2"}, **KMS)
    default._current[None] = make_fs(options=bucket.options())
    s3 = s3fs_features.connect(bucket)
    for opener in (gfile.GFile, s3.open):
        with opener(path, "ab") as file:
            file.write(b"+")
    s3.setxattr(path, n="3")
    s3.setxattr(path, {"MetadataDirective": "REPLACE"}, o="4")
    assert (key_of(bucket, "f"), s3.get_tags(path)) == ("own-key", {"t": "1"})
    assert (s3.metadata(path), bucket.get("f")) == ({"m": "2", "n": "3", "o": "4"}, b"a++")


def test_a_public_file_stays_public_after_an_append_and_its_copy_is_private(
    bucket, plain_proxy, connect
):
    def readers(name):
        grants = bucket.client.get_object_acl(Bucket=bucket.name, Key=name)["Grants"]
        return [grant["Grantee"]["URI"] for grant in grants if grant["Permission"] == "READ"]

    fs, path = connect(plain_proxy), bucket.put("f", b"a", ACL="public-read")
    fs.open(path, "ab").close()
    fs.copy(path, f"{path}2")
    assert readers("f") == ["http://acs.amazonaws.com/groups/global/AllUsers"]
    assert readers("f2") == []


def test_the_options_or_another_buckets_own_key_win(bucket, plain_proxy, connect):
    fs, path, other = connect(plain_proxy), bucket.put("f", b"a", **KMS), bucket.server.new_bucket()
    connect(plain_proxy, extra_args={**KMS, "SSEKMSKeyId": "given"}).copy(path, f"{path}2")
    fs.copy(path, f"{other.url}/kept")
    assert (key_of(bucket, "f2"), key_of(other, "kept")) == ("given", "own-key")
    rule = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms"}}
    other.client.put_bucket_encryption(
        Bucket=other.name, ServerSideEncryptionConfiguration={"Rules": [rule]}
    )
    fs.copy(path, f"{other.url}/theirs")
    assert "own-key" not in plain_proxy.seen("CopyObject")[-1].headers.values()


def test_a_key_that_is_refused_is_an_error_that_names_the_way_out(bucket, plain_proxy, connect):
    path = bucket.put("f", b"a", **KMS)
    plain_proxy.script(faults.refuse(400, "KMS.NotFoundException"), on="CopyObject")
    with raises_naming(OSError, f"{path}2", "SSEKMSKeyId in the S3 option extra_args"):
        connect(plain_proxy).rename(path, f"{path}2")
    assert bucket.keys() == ["f"]
