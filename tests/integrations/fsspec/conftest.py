import fsspec
import pytest
from fsspec.registry import _registry

from tests.support.object_store import objects
from tffs.core import filesystem
from tffs.integrations.fsspec import TffsFileSystem
from tffs.integrations.fsspec.s3_filesystem import TffsS3FileSystem

__all__ = ["objects"]


@pytest.fixture(autouse=True)
def _fresh_fsspec():
    registered, shared = dict(_registry), set(filesystem._shared)
    yield
    for cls in (TffsFileSystem, TffsS3FileSystem):
        cls.clear_instance_cache()
    _registry.clear()
    _registry.update(registered)
    for key, instance in list(filesystem._shared.items()):
        if key not in shared:
            del filesystem._shared[key]
            instance.close()


@pytest.fixture
def fs():
    return fsspec.filesystem("tffs")


@pytest.fixture
def top(spy):
    """The name of a spied-on folder."""
    return f"spy/{spy.name}"
