"""Fixtures for all tests. No test can see real credentials or reach real AWS."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.buckets import Server, moto_server
from tests.support.filesystems import Clock, new_filesystem
from tests.support.spy import Spy
from tffs._interpreter import shutdown
from tffs.core import default
from tffs_s3.http import sockets

for _name in [name for name in os.environ if name.startswith(("AWS_", "TFFS_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="http://127.0.0.1:1",  # A test that names no endpoint is refused at once.
    GCSFS_NO_TELEMETRY="true",  # Or gcsfs asks a metadata server where it runs.
)

# Tests drop writers and fail saves on purpose, which must not decide pytest's own exit status.
shutdown._fail_after_interpreter = lambda: None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _private_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("user-cache"))


@pytest.fixture(autouse=True)
def _fresh_process_state():
    yield
    sockets._recent_answers.clear()  # Some tests point host names at servers of their own.
    default._current.clear()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def make_fs(clock):
    """Makes FileSystems on the test's `clock`, from FileSystem's arguments and `retry=`."""
    made = []

    def make(**arguments):
        made.append(new_filesystem(clock, **arguments))
        return made[-1]

    yield make
    for filesystem in made:
        filesystem.close()


@pytest.fixture
def spy():
    store = Spy()
    yield store
    store.close()


@pytest.fixture(scope="session")
def moto():
    with moto_server() as endpoint:
        yield Server(endpoint)


@pytest.fixture
def bucket(moto):
    return moto.new_bucket()
