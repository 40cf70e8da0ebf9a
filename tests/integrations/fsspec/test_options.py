import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import botocore
import fsspec
import pytest

import tffs
from tffs.core import components_of
from tffs.integrations.fsspec import options

KEYS = {"aws_access_key_id": "k", "aws_secret_access_key": "s"}
ENDPOINT = {"endpoint_url": "http://127.0.0.1:1"}


def test_instances_with_equal_options_share_one_cache(spy, top):
    spy.put("f", b"data")
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(fsspec.filesystem, "tffs", stat_ttl=600).result()
    mine = fsspec.filesystem("tffs", stat_ttl="600", asynchronous=True)
    assert mine is not other
    for instance in (mine, other, pickle.loads(pickle.dumps(other))):
        assert instance.cat_file(f"{top}/f") == b"data"
    assert len(spy.requests) == 1


def test_the_caches_of_unused_options_are_freed(spy, top):
    spy.put("f", b"data")
    held = fsspec.filesystem("tffs", stat_ttl=600)
    held.cat_file(f"{top}/f")
    caches = []
    for token in range(10):
        for _ in range(2):
            fs = fsspec.filesystem("tffs", key="k", secret="s", token=f"t{token}", stat_ttl=600)
            assert fs.cat_file(f"{top}/f") == b"data"
            cache = weakref.ref(fs._core.blocks)
            del fs
        caches.append(cache)
    assert [cache() is not None for cache in caches] == [False] * 7 + [True] * 3
    assert fsspec.filesystem("tffs", stat_ttl=600) is held
    assert held.cat_file(f"{top}/f") and len(spy.requests) == 11


def test_an_instance_in_a_transaction_is_kept(top):
    fsspec.filesystem("tffs").start_transaction()
    fsspec.filesystem("tffs").pipe(f"{top}/f", b"data")
    gc.collect()
    fsspec.filesystem("tffs").end_transaction()
    assert fsspec.filesystem("tffs").cat(f"{top}/f") == b"data"


def test_with_no_options_it_follows_configure(fs):
    configured = tffs.configure(stat_ttl=0)
    assert fs._core is components_of(configured)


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
