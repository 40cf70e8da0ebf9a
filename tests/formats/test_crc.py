import pytest

from tests.support.filesystems import noise
from tffs.formats import crc


def test_the_standard_check_value():
    assert crc.crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("size", [0, 9, 300_001])
def test_a_view_has_the_crc_of_its_bytes(size):
    data = b"start" + noise(size)
    view = memoryview(bytearray(data))[5:]
    assert crc.crc32c(view, crc.crc32c(b"start")) == crc.crc32c(data)


@pytest.mark.parametrize(
    ("function", "size", "releases"),
    [
        (crc.crc32c, 1000, False),
        (crc.crc32c, 300_000, True),
        (crc.masked_crc32c, 300_000, False),
        (crc.masked_crc32c, 2 << 20, True),
    ],
)
def test_only_large_inputs_release_the_gil(monkeypatch, function, size, releases):
    modes = []
    monkeypatch.setattr(crc, "_crc32c", lambda data, running, mode: modes.append(mode) or 0)
    function(bytes(size))
    assert modes == [releases]
