"""The shared cases run on MinIO too, in tests/interop."""

import pickle

import fsspec
import pytest

import tffs
from tests.support.s3fs_features import S3fsFeatures, connect
from tffs.integrations.fsspec.s3 import versions
from tffs.integrations.fsspec.s3_filesystem import TffsS3FileSystem
from tffs_s3.protocol.replies import Refusal
from tffs_s3.session.client import Client
from tffs_s3.session.sessions import Session
from tffs_s3.transport import lean


class TestOnMoto(S3fsFeatures):
    pass


@pytest.mark.parametrize(
    "given",
    [
        {"ContentType": "a\r\nb: c"},
        {"Metadata": {"a b": "c"}},
        {"Metadata": {"a": 1}},
        {"Metadata": "text"},
        {"SSECustomerKey": "k"},
        {"MetadataDirective": "MERGE"},
    ],
)
def test_a_bad_argument_is_refused_by_name_before_anything_is_written(bucket, given):
    with pytest.raises(ValueError, match=next(iter(given))) as refusal:
        connect(bucket).open(f"{bucket.url}/f", "wb", **given)
    assert f"{bucket.url}/f" in str(refusal.value) and bucket.keys() == []


def test_an_acl_and_a_region_reach_the_store(bucket):
    s3, name = connect(bucket), f"{bucket.name}-eu"
    s3.mkdir(name, region_name="eu-central-1")
    assert bucket.client.get_bucket_location(Bucket=name)["LocationConstraint"] == "eu-central-1"
    s3.pipe(f"{name}/f", b"", acl="public-read")
    grants = bucket.client.get_object_acl(Bucket=name, Key="f")["Grants"]
    assert "READ" in [grant["Permission"] for grant in grants]


@pytest.mark.parametrize("key", ["f", "d/f"])
def test_no_write_makes_a_bucket(bucket, key):
    s3, wrong = connect(bucket), f"{bucket.name}-typo"
    s3.mkdir(f"{wrong}/d")  # As pyarrow does.
    s3.makedirs(f"{wrong}/d")
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        s3.get_mapper(wrong)[key] = b""
    with (
        pytest.raises(FileNotFoundError, match="bucket does not exist"),
        fsspec.open(f"s3://{wrong}/{key}", "wb", **s3.storage_options),
    ):
        pass
    assert wrong not in s3.ls("") and not s3.exists(wrong)


def test_a_new_bucket_is_announced_and_only_such_a_one_is_removed(bucket, caplog):
    s3 = connect(bucket)
    s3.mkdir(bucket.name)
    assert not caplog.text
    with pytest.raises(tffs.UnsupportedError, match="aws s3 rb"):
        s3.rmdir(bucket.name)
    assert bucket.name in s3.ls("")
    s3.mkdir(f"{bucket.name}-new")
    assert f"Made the bucket s3://{bucket.name}-new" in caplog.text


def test_what_identifies_a_file_is_the_same_after_a_listing_and_changes_with_it(bucket):
    s3, url = connect(bucket), bucket.put("d/f", b"data")
    info = s3.info(url)
    key, checksum = s3.ukey(url), s3.checksum(url)
    s3.invalidate_cache()
    s3.ls(f"{bucket.url}/d")
    assert info == s3.info(url) and (info != s3.info(url)) is False
    assert (s3.ukey(url), s3.checksum(url)) == (key, checksum)
    s3.pipe(url, b"else")
    s3.ls(f"{bucket.url}/d")
    assert info != s3.info(url)
    assert s3.ukey(url) != key and s3.checksum(url) != checksum


def test_only_a_write_at_the_top_looks_for_the_bucket(bucket):
    s3 = connect(bucket)
    for name in ("a/f", "b/f", "f"):
        with fsspec.open(f"{bucket.url}/{name}", "wb", **s3.storage_options):
            pass
    metrics = s3._filesystem.metrics()
    assert metrics["requests"] - metrics["hedges"] == 4


def test_a_store_that_ignores_the_version_is_found_out(bucket, monkeypatch):
    s3 = connect(bucket)
    s3.make_bucket_versioned(bucket.name)
    old, _ = (s3.pipe_file(f"{bucket.url}/f", data)["VersionId"] for data in (b"old", b"new"))
    monkeypatch.setitem(lean._QUERY_NAMES, "VersionId", "ignored")
    with pytest.raises(tffs.UnsupportedError, match="ignores the version"):
        s3.cat_file(f"{bucket.url}/f", version_id=old)


def test_without_version_aware_a_name_is_literal(bucket):
    s3, url = connect(bucket), bucket.put("f?versionId=1", b"data")
    assert s3.cat(url) == b"data"
    with fsspec.open(url, **s3.storage_options) as file:
        assert file.read() == b"data"
    for call in (s3.open, s3.info):
        with pytest.raises(ValueError, match="version_aware"):
            call(url, version_id="1")


def test_a_url_that_is_no_key_opens_its_version(bucket):
    s3, url = connect(bucket), f"{bucket.url}/f"
    s3.make_bucket_versioned(bucket.name)
    old, _ = (s3.pipe_file(url, data)["VersionId"] for data in (b"old", b"new"))
    with s3.open(f"{url}?versionId={old}") as file:
        assert pickle.loads(pickle.dumps(file)).read() == b"old"


def test_versions_are_listed_past_the_first_page(bucket):
    s3 = connect(bucket, version_aware=True)
    s3.make_bucket_versioned(bucket.name)
    ids = [s3.pipe_file(f"{bucket.url}/f", b"")["VersionId"] for _ in range(3)]
    pages = list(versions.pages(s3._locate(bucket.name), MaxKeys=2))
    assert [[each["VersionId"] for each in page["Versions"]] for page in pages] == [
        ids[:0:-1],
        ids[:1],
    ]


def test_unfinished_uploads_are_listed(bucket):
    s3 = connect(bucket)
    bucket.client.create_multipart_upload(Bucket=bucket.name, Key="g")
    assert [upload["Key"] for upload in s3.list_multipart_uploads(bucket.name)] == ["g"]


@pytest.mark.parametrize("given", [{"expires": 8 * 86400}, {"client_method": "fly"}, {"Colour": 1}])
def test_a_url_that_could_not_work_is_refused(bucket, given):
    with pytest.raises(ValueError, match=bucket.name):
        connect(bucket).url(f"{bucket.url}/f", **given)


def test_on_aws_a_url_is_signed_for_the_region_that_a_refusal_names(bucket, monkeypatch):
    asked = []

    def send(session, region, operation, address, parameters):
        asked.append(region)
        raise Refusal(403 if region else 301, "", "", "eu-west-1")

    monkeypatch.setattr(Client, "is_aws", lambda client: True)
    monkeypatch.setattr(Session, "send", send)
    s3 = connect(bucket)
    assert all("%2Feu-west-1%2Fs3%2F" in s3.sign(f"{bucket.url}/{name}") for name in "fg")
    assert asked == [None, "eu-west-1"]


def test_no_pattern_or_tree_spans_the_buckets(bucket):
    s3 = connect(bucket)
    bucket.put("f")
    for call in (s3.find, s3.walk, s3.rmdir, lambda top: s3.rm(f"{top}*", recursive=True)):
        with pytest.raises(ValueError, match="bucket"):
            call("s3://")
    with pytest.raises(ValueError, match="bucket"):
        s3.rm("s3://", recursive=True)
    assert bucket.keys() == ["f"]


def test_a_url_in_a_directory_bucket_is_signed_for_s3express(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(Session, "send", lambda *arguments: None)  # Nothing reaches AWS.
    monkeypatch.setattr("tffs_s3.http.sockets.connect", None)
    s3 = TffsS3FileSystem(key="directory", secret="bucket", skip_instance_cache=True)
    url = s3.url("s3://data--use1-az4--x-s3/f", expires=3600)
    assert url.startswith("https://data--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com")
    assert "%2Fus-east-1%2Fs3express%2Faws4_request" in url and "Expires=3600" in url
