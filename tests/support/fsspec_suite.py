"""fsspec's own abstract tests, for a subclass that provides `fs` and `fs_path`."""

import pytest
from fsspec.tests import abstract


class FsspecSuite(
    abstract.AbstractFixtures,
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
):
    pass


class ObjectStoreSuite(FsspecSuite):
    @pytest.fixture
    def supports_empty_directories(self):
        return False
