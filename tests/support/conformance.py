"""The conformance suite on a bucket. Where a test lies decides if that is moto's or MinIO's."""

import pytest

from tffs.testing import ConformanceSuite


class S3Suite(ConformanceSuite):
    transport: str

    @pytest.fixture
    def root(self, bucket):
        return f"{bucket.url}/suite"

    @pytest.fixture
    def options(self, bucket):
        return bucket.options(transport=self.transport)
