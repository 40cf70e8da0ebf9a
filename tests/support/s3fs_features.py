"""What s3fs has beyond fsspec, tested on whichever server a subclass's `bucket` is on."""

import datetime
import pickle
import urllib.request

import fsspec
import pytest

import tffs
from tffs_s3.operations import copies

PART = 5 << 20
DESCRIPTION = {
    "CacheControl": "no-cache",
    "ContentDisposition": 'attachment; filename="a b.csv"',
    "ContentLanguage": "en",
    "ContentType": "text/csv",
    "Expires": datetime.datetime(2031, 1, 1, tzinfo=datetime.UTC),
    "StorageClass": "REDUCED_REDUNDANCY",
}


def connect(bucket, transport="auto", **more):
    tffs.register_fsspec("s3")
    options = bucket.options(part_size=PART, transport=transport)
    return fsspec.filesystem("s3", options=options, **{"stat_ttl": 600, **more})


def head(bucket, key, *names):
    found = bucket.client.head_object(Bucket=bucket.name, Key=key)
    found["Metadata"] = {name.lower(): value for name, value in found["Metadata"].items()}
    found["Metadata"].pop("tffs-write", None)
    return {name: found.get(name) for name in names}


def fetch(url, **request):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, **request)) as reply:
        return reply.read(), reply.headers


class S3fsFeatures:
    @pytest.fixture
    def s3(self, bucket):
        return connect(bucket)

    @pytest.fixture
    def history(self, s3, bucket):
        """The ids of two versions of `f` that have one size."""
        s3.make_bucket_versioned(bucket.name)
        return [s3.pipe_file(f"{bucket.name}/f", data)["VersionId"] for data in (b"old", b"new")]

    @pytest.mark.parametrize("first", ["ls", "find", "cat", "exists"])
    def test_info_has_the_keys_of_s3fs_whatever_came_before(self, s3, bucket, first):
        url = bucket.put("d/f", b"data", ContentType="a/b", StorageClass="REDUCED_REDUNDANCY")
        getattr(s3, first)(url if first in ("cat", "exists") else f"{bucket.url}/d")
        requests = s3._filesystem.metrics()["requests"]
        info, key = s3.info(url), s3.ukey(url)
        assert (info["Key"], info["Size"]) == (f"{bucket.name}/d/f", 4)
        assert info["StorageClass"] == "REDUCED_REDUNDANCY"
        assert s3._filesystem.metrics()["requests"] == requests
        assert info.get("ContentType") == info["ContentType"] == "a/b"
        assert s3.ukey(url) == key
        [folder] = s3.ls(bucket.url, detail=True)
        assert (folder["Key"], folder["StorageClass"]) == (f"{bucket.name}/d", "DIRECTORY")
        assert s3.find(bucket.url, prefix=None) == [info["name"]]

    def test_put_guesses_the_content_type_unless_one_is_given(self, s3, bucket, tmp_path):
        for name in ("a.json", "b.html"):
            (tmp_path / name).touch()
        s3.put(f"{tmp_path}/", f"{bucket.url}/guessed", recursive=True)
        s3.put_file(tmp_path / "a.json", f"{bucket.url}/given", ContentType="text/css")
        other = connect(bucket, s3_additional_kwargs={"ContentType": "x/y", "Metadata": {"a": "b"}})
        other.put(tmp_path / "a.json", f"{bucket.url}/default")
        other.pipe(f"{bucket.url}/overridden", b"", ContentType="x/z")
        assert {key: s3.info(f"{bucket.url}/{key}")["ContentType"] for key in bucket.keys()} == {  # noqa: SIM118 (no dict)
            "default": "x/y",
            "given": "text/css",
            "guessed/a.json": "application/json",
            "guessed/b.html": "text/html",
            "overridden": "x/z",
        }
        assert s3.metadata(f"{bucket.url}/default") == {"a": "b"}

    @pytest.mark.parametrize(("transport", "size"), [("boto3", 3), ("auto", 3), ("auto", PART + 1)])
    def test_a_file_keeps_its_description_through_appends_and_changes(
        self, bucket, transport, size
    ):
        s3, url = connect(bucket, transport), f"{bucket.url}/f"
        with s3.open(url, "wb", **DESCRIPTION, Metadata={"Step": "1", "by_whom": "me"}) as file:
            file.write(bytes(size))
        assert head(bucket, "f", *DESCRIPTION) == DESCRIPTION
        with s3.open(url, "ab") as file:
            file.write(b"end")
        assert s3.metadata(url) == {"step": "1", "by-whom": "me"}
        s3.setxattr(url, by_whom=None, best_loss="0.5")
        assert s3.metadata(url) == {"step": "1", "best-loss": "0.5"}
        assert (s3.getxattr(url, "best_loss"), s3.getxattr(url, "other")) == ("0.5", None)
        assert head(bucket, "f", *DESCRIPTION) == DESCRIPTION
        with s3.open(url, "ab", ContentType="text/plain"):
            pass
        assert head(bucket, "f", *DESCRIPTION) == {**DESCRIPTION, "ContentType": "text/plain"}
        assert bucket.get("f") == bytes(size) + b"end"

    def test_a_copy_changes_only_what_it_is_given(self, s3, bucket):
        url = bucket.put("f", b"x", ContentType="a/b", Metadata={"k": "v"}, Tagging="t=1")
        s3.copy(url, f"{url}1", ContentType="c/d")
        s3.cp_file(url, f"{url}2", Metadata={"l": "w"}, Tagging="u=2")
        s3.copy(url, f"{url}3", ContentType="e/f", MetadataDirective="REPLACE")
        assert [
            tuple(head(bucket, f"f{n}", "ContentType", "Metadata").values()) for n in "123"
        ] == [
            ("c/d", {"k": "v"}),
            ("a/b", {"l": "w"}),
            ("e/f", {}),
        ]
        s3.put_tags(f"{url}1", {"v": "3"}, mode="m")
        assert [s3.get_tags(f"{url}{n}") for n in "12"] == [{"t": "1", "v": "3"}, {"u": "2"}]

    def test_a_transaction_keeps_the_arguments(self, s3, bucket, tmp_path):
        (tmp_path / "a.json").touch()
        with s3.transaction:
            s3.pipe(f"{bucket.url}/f", b"", s3_additional_kwargs={"ContentType": "a/b"})
            s3.put(tmp_path / "a.json", f"{bucket.url}/g")
        assert [head(bucket, key, "ContentType")["ContentType"] for key in "fg"] == [
            "a/b",
            "application/json",
        ]

    def test_a_signed_url_needs_no_credentials(self, s3, bucket):
        path = f"{bucket.url}/a b+é"
        upload = s3.url(path, client_method="put_object")
        fetch(upload, data=b"data", method="PUT", headers={"Content-Type": "a/b"})
        url = s3.sign(path, expiration=77, ResponseContentType="c/d")
        data, headers = fetch(url)
        assert (data, headers["Content-Type"]) == (b"data", "c/d")
        assert "X-Amz-Expires=77&" in url
        with s3.open(path) as file:
            assert fetch(file.url())[0] == b"data"

    def test_buckets_are_made_listed_and_removed(self, s3, bucket):
        name = f"{bucket.name}-new"
        for make in (s3.makedirs, s3.mkdir, s3.makedirs):
            make(name)
        s3.makedirs(f"{name}/d")
        assert {bucket.name, name} <= set(s3.ls("s3://")) and s3.isdir("")
        s3.pipe(f"{name}/f", b"")
        with pytest.raises(OSError, match="not empty"):
            s3.rmdir(name)
        s3.rm(name, recursive=True)
        s3.rmdir(name)
        assert name not in s3.ls("") and not s3.exists(f"{name}/d")

    @pytest.mark.parametrize("transport", ["auto", "boto3"])
    def test_an_old_version_is_never_taken_for_the_current(
        self, bucket, history, transport, tmp_path
    ):
        s3 = connect(bucket, transport, version_aware=True, disk_cache_dir=tmp_path / "cache")
        path, (old, new) = f"{bucket.name}/f", history
        for _ in range(2):
            assert s3.cat_file(path, version_id=old) == s3.cat(f"{path}?versionId={old}") == b"old"
            assert s3.cat_file(path) == s3._filesystem.read_bytes(f"s3://{path}") == b"new"
            assert s3.cat_file(path, start=-2, version_id=old) == b"ld"
            assert [s3.info(path, version_id=each)["VersionId"] for each in (old, None)] == history
        s3.get(path, tmp_path / "f", version_id=old)
        assert (tmp_path / "f").read_bytes() == b"old"
        assert fetch(s3.url(f"{path}?versionId={old}"))[0] == b"old"
        assert [each["VersionId"] for each in s3.object_version_info(path)] == [new, old]
        named = sorted(f"{path}?versionId={each}" for each in history)
        assert s3.ls(bucket.name, versions=True) == s3.ls(path, versions=True) == named
        assert [each["VersionId"] for each in s3.ls(bucket.name, detail=True)] == [new]

    def test_a_reader_stays_on_its_version(self, bucket, history):
        s3 = connect(bucket, version_aware=True, memory_cache_size=0, block_size=4096)
        path = f"{bucket.name}/f"
        with s3.open(path, "wb") as writer:
            writer.write(bytes(20_000))
        with s3.open(path) as file:
            s3.rm(path)
            assert file.version_id == writer.version_id not in (None, *history)
            assert pickle.loads(pickle.dumps(file)).read() == file.read() == bytes(20_000)

    def test_an_old_version_can_be_restored_but_not_changed(self, bucket, history):
        url, old = f"{bucket.url}/f", f"{bucket.url}/f?versionId={history[0]}"
        with fsspec.open(old, options=bucket.options()) as file:
            assert file.read() == b"old"
        s3 = connect(bucket, version_aware=True)
        for change in (
            lambda: s3.pipe(old, b""),
            lambda: s3.pipe(url, b"", version_id=history[0]),
            lambda: s3.open(old, "ab"),
            lambda: s3.rm(old),
            lambda: s3.rm_file(old),
            lambda: s3.rm(url, version_id=history[0]),
            lambda: s3.mv(old, f"{url}2"),
        ):
            with pytest.raises(tffs.UnsupportedError, match="version"):
                change()
        assert len(s3.object_version_info(bucket.name)) == 2 and s3.cat(url) == b"new"
        s3.copy(old, url)
        assert s3.cat(url) == bucket.get("f") == b"old"

    def test_a_copy_in_parts_takes_a_version_and_arguments(self, s3, bucket, history, monkeypatch):
        monkeypatch.setattr(copies, "_COPY_PART", PART)
        url = f"{bucket.url}/f"
        old = s3.pipe_file(url, b"o" * (PART + 1), Metadata={"k": "v"})["VersionId"]
        s3.pipe(url, b"new")
        fetched = s3._filesystem.metrics()["bytes_fetched"]
        s3.copy(url, f"{url}2", version_id=old, ContentType="a/b")
        assert s3._filesystem.metrics()["bytes_fetched"] == fetched
        assert bucket.get("f2") == b"o" * (PART + 1)
        assert (s3.info(f"{url}2")["ContentType"], s3.metadata(f"{url}2")) == ("a/b", {"k": "v"})

    def test_a_version_that_is_gone_is_missing(self, bucket, history):
        s3, place = connect(bucket, version_aware=True), {"Bucket": bucket.name, "Key": "f"}
        bucket.client.delete_object(**place, VersionId=history[0])
        marker = bucket.client.delete_object(**place)["VersionId"]
        bucket.put("f", b"newest")
        for gone in (history[0], marker):
            assert not s3.exists(f"{bucket.name}/f?versionId={gone}")
            with pytest.raises(FileNotFoundError):
                s3.cat_file(f"{bucket.name}/f", version_id=gone)
