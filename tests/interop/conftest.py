"""Here `bucket` is on a real MinIO."""

import contextlib

import pytest

from benchmarks.minio import Minio
from tests.support.buckets import Server


@contextlib.contextmanager
def _serve(*, tls):
    with Minio(tls=tls) as server:
        yield Server(server.endpoint, server.access_key, server.secret_key, server.ca_file)


@pytest.fixture(scope="session")
def minio():
    with _serve(tls=False) as server:
        yield server


@pytest.fixture(scope="session")
def minio_tls():
    with _serve(tls=True) as server:
        yield server


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()
