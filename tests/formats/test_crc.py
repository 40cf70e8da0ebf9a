import runpy

import pytest

from tests.support.filesystems import noise
from tffs.formats import crc


def test_the_standard_check_value():
    assert crc.crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("has_library", [True, False])
@pytest.mark.parametrize("size", [0, 9, 300_001])
def test_a_view_has_the_crc_of_its_bytes(monkeypatch, has_library, size):
    if not has_library:
        monkeypatch.setattr(crc, "_native_extend", lambda: None)
    data = b"start" + noise(size)
    view = memoryview(bytearray(data))[5:]
    assert crc.crc32c_in_parallel(view, crc.crc32c(b"start")) == crc.crc32c(data)


@pytest.mark.parametrize(("implementation", "warnings"), [("c", 0), ("python", 1)])
def test_the_fallback_to_pure_python_is_reported(monkeypatch, caplog, implementation, warnings):
    monkeypatch.setattr(crc.google_crc32c, "implementation", implementation)
    runpy.run_path(crc.__file__)
    assert sum("pure Python" in message for message in caplog.messages) == warnings
