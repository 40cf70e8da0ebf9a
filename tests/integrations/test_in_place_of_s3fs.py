import pickle
import sys

import botocore
import fsspec
import pytest

import tffs
from tffs.integrations.fsspec import options

KEYS = {"aws_access_key_id": "k", "aws_secret_access_key": "s"}
ENDPOINT = {"endpoint_url": "http://127.0.0.1:1"}


def test_registering_serves_s3_urls_with_s3fs_absent(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    tffs.register_fsspec("s3")
    tffs.register_fsspec("s3")
    given = {"key": "testing", "secret": "testing", "endpoint_url": bucket.server.endpoint}
    with fsspec.open(f"{bucket.url}/d/f", "wt", **given) as file:
        file.write("text")
    assert bucket.keys() == ["d/f"]

    fs = pickle.loads(pickle.dumps(fsspec.filesystem("s3", **given)))
    assert fs.ls(f"{bucket.url}/d") == fs.glob(f"s3a://{bucket.name}/*/f") == [f"{bucket.name}/d/f"]
    head = bucket.client.head_object(Bucket=bucket.name, Key="d/f")
    info = fs.info(f"{bucket.name}/d/f")
    assert (info["ETag"], info["LastModified"]) == (head["ETag"], head["LastModified"])
    for _ in range(2):
        fs.rm(f"{bucket.url}/d/f")
    assert bucket.keys() == []


@pytest.mark.parametrize("protocol", ["s3", "tffs"])
def test_rm_in_a_misspelt_bucket_is_an_error(bucket, protocol):
    tffs.register_fsspec("s3")
    fs, kept = fsspec.filesystem(protocol, options=bucket.options()), bucket.put("f")
    wrong = f"{bucket.url}-typo"
    for remove, path in [
        (fs.rm, f"{wrong}/f"),
        (fs.rm, f"{wrong}/*"),
        (fs.rm, [kept, f"{wrong}/f"]),
        (fs.rm_file, f"{wrong}/f"),
    ]:
        with pytest.raises(FileNotFoundError, match=r"bucket does not exist.*-typo"):
            remove(path)
    assert bucket.keys() == ["f"]


def test_only_s3_can_be_taken_over():
    with pytest.raises(ValueError, match="not 'gs'"):
        tffs.register_fsspec("gs")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"key": "k", "secret": "s", "token": "t"}, {**KEYS, "aws_session_token": "t"}),
        ({"username": "k", "password": "s", "anon": False, "token": None}, KEYS),
        ({"anon": True, "key": "k", "secret": "s"}, {"anonymous": True}),
        ({"profile": "p", "requester_pays": True}, {"profile_name": "p", "requester_pays": True}),
        ({**ENDPOINT, "use_ssl": False, "client_kwargs": ENDPOINT}, ENDPOINT),
        ({"client_kwargs": {**KEYS, "verify": False}}, {**KEYS, "verify": False}),
        ({"s3_additional_kwargs": {"ACL": "private"}}, {"extra_args": {"ACL": "private"}}),
        ({"config_kwargs": {"signature_version": botocore.UNSIGNED}}, {"anonymous": True}),
        ({"config_kwargs": {"region_name": "eu-west-1"}}, {"region_name": "eu-west-1"}),
        (
            {"config_kwargs": {"max_pool_connections": 64, "proxies": {"http": "p"}}},
            {"config": {"proxies": {"http": "p"}}},
        ),
        ({"config_kwargs": {"signature_version": "s3v4", "retries": {"max_attempts": 9}}}, {}),
        ({"default_block_size": 1, "use_listings_cache": False, "version_aware": False}, {}),
    ],
)
def test_s3fs_options_become_ours(given, expected):
    assert options._s3_options(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fixed_upload_size": True}, "fixed_upload_size"),
        ({"session": object()}, "session"),
        ({"endpoint": "secret"}, "endpoint"),
        ({"client_kwargs": {"api_version": "secret"}}, r"client_kwargs\['api_version'\]"),
        ({"use_ssl": False}, "use_ssl"),
        ({"config_kwargs": {"no_such_setting": "secret"}}, "no_such_setting"),
        ({"key": "secret", "username": "other"}, "two different values for aws_access_key_id"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(given, message, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    tffs.register_fsspec("s3")
    with pytest.raises(ValueError, match=message) as refusal:
        fsspec.filesystem("s3", **given)
    assert "secret" not in str(refusal.value)
