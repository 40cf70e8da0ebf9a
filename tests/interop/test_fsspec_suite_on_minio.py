"""fsspec's abstract tests on S3, under both of its names."""

import fsspec
import pytest

from tests.support import fsspec_suite
from tffs.integrations.fsspec.s3_filesystem import TffsS3FileSystem


@pytest.fixture(scope="module")
def shared_bucket(minio):
    return minio.new_bucket()


@pytest.fixture
def folder(shared_bucket, tmp_path):
    return f"{shared_bucket.name}/{tmp_path.name}"


class TestUnderTffs(fsspec_suite.ObjectStoreSuite):
    @pytest.fixture
    def fs(self, shared_bucket):
        return fsspec.filesystem("tffs", options=shared_bucket.options())

    @pytest.fixture
    def fs_path(self, folder):
        return f"s3/{folder}"


class TestInPlaceOfS3fs(fsspec_suite.ObjectStoreSuite):
    @pytest.fixture
    def fs(self, minio):
        return TffsS3FileSystem(client_kwargs=minio.options)

    @pytest.fixture
    def fs_path(self, folder):
        return folder
