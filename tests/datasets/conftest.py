import sys
import tempfile
from types import SimpleNamespace

import pytest


@pytest.fixture
def become_worker(monkeypatch):
    """`become_worker(index, count)` makes this process look like a DataLoader's worker."""

    def become(index, count):
        info = SimpleNamespace(id=index, num_workers=count) if count else None
        module = SimpleNamespace(get_worker_info=lambda: info)
        monkeypatch.setitem(sys.modules, "torch.utils.data", module)

    return become


@pytest.fixture
def put(tmp_path):
    """Writes a local file."""
    return lambda name, data: (tmp_path / name).write_bytes(data)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    """For the default `index_dir`, and the mapped copy of a large index."""
    folder = str(tmp_path_factory.mktemp("cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)
