"""Azure through adlfs, against Azurite."""

import uuid

import pytest
from azure.storage.blob import BlobServiceClient

from tests.support.azurite import azurite, connection_string
from tffs.testing import ConformanceSuite


@pytest.fixture(scope="module")
def endpoint():
    with azurite() as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def service(endpoint):
    with BlobServiceClient.from_connection_string(connection_string(endpoint)) as service:
        yield service


@pytest.fixture
def container(service):
    return service.create_container(uuid.uuid4().hex)


@pytest.fixture
def options(endpoint):
    return {"az": {"connection_string": connection_string(endpoint)}}


class TestAzure(ConformanceSuite):
    @pytest.fixture
    def root(self, container):
        return f"az://{container.container_name}/suite"

    @pytest.fixture
    def options(self, options):
        return options
