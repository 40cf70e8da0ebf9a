import fsspec
import pytest
from fsspec.registry import _registry

from tffs.core import filesystem
from tffs.integrations.fsspec import TffsFileSystem


@pytest.fixture(autouse=True)
def _fresh_fsspec():
    registered, shared = dict(_registry), set(filesystem._shared)
    yield
    for cls in {TffsFileSystem, *TffsFileSystem.__subclasses__()}:
        cls.clear_instance_cache()
    _registry.clear()
    _registry.update(registered)
    for key in set(filesystem._shared) - shared:
        filesystem._shared.pop(key).close()


@pytest.fixture
def fs():
    return fsspec.filesystem("tffs")


@pytest.fixture
def top(spy):
    """The name of a spied-on folder."""
    return f"spy/{spy.name}"
