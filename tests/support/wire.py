"""Fixtures that put a `HostileProxy` between tffs and the test's `bucket`."""

import contextlib

import pytest

from tests.support.hostile import HostileProxy
from tffs.core.store import RetryPolicy

TRANSPORTS = {"lean": "auto", "boto3": "boto3"}

# For tests with no stall in them. A busy machine must not add a timeout, and so a request.
PATIENT = RetryPolicy(first_timeout=30, sleep=lambda seconds: None)
HASTY = RetryPolicy(first_timeout=0.15, sleep=lambda seconds: None)


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return TRANSPORTS[request.param]


@pytest.fixture(params=["http", "tls"])
def proxy(request, bucket):
    with HostileProxy(bucket.server, tls=request.param == "tls") as made:
        yield made


@pytest.fixture
def plain_proxy(bucket):
    with HostileProxy(bucket.server) as made:
        yield made


@pytest.fixture
def connect(make_fs, transport):
    """Makes a FileSystem that reaches the store through a proxy, and keeps nothing in memory."""

    def make(proxy, retry=PATIENT, **options):
        options = proxy.options(transport=transport, part_size=5 << 20, **options)
        return make_fs(options=options, retry=retry, memory_cache_size=0, stat_ttl=0)

    return make


@contextlib.contextmanager
def raises_naming(kind, path, match=None):
    """The error is exactly of `kind`, and names `path`."""
    with pytest.raises(OSError, match=match) as caught:
        yield caught
    assert type(caught.value) is kind
    assert caught.value.filename == path
