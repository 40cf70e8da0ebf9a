import uuid

import pytest

from tests.support.conformance import S3Suite
from tffs.testing import ConformanceSuite


class TestLocal(ConformanceSuite):
    @pytest.fixture
    def root(self, tmp_path):
        return str(tmp_path)


class TestLocalBehindCaches(ConformanceSuite):
    @pytest.fixture
    def root(self, tmp_path):
        return f"file://{tmp_path}/suite"

    @pytest.fixture
    def options(self):
        return {"file": {"cache": True}}


class TestMemory(ConformanceSuite):
    @pytest.fixture
    def root(self):
        return f"memory://{uuid.uuid4().hex}"


class TestS3Lean(S3Suite):
    transport = "auto"


class TestS3Boto3(S3Suite):
    transport = "boto3"
