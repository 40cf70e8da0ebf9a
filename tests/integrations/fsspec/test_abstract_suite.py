"""The same suite runs on S3 in tests/interop."""

import fsspec
import pytest

from tests.support import fsspec_suite


class TestLocal(fsspec_suite.FsspecSuite):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("tffs")

    @pytest.fixture
    def fs_path(self, tmp_path_factory):
        return f"file{tmp_path_factory.mktemp('store')}"


class TestObjectStore(fsspec_suite.ObjectStoreSuite):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("tffs")

    @pytest.fixture
    def fs_path(self, top):
        return top
