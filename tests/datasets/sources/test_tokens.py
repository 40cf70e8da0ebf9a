import io
import struct

import numpy
import pytest

import tffs
from tffs.datasets import TokenDataset


def npy_of(array):
    data = io.BytesIO()
    numpy.save(data, array)
    return data.getvalue()


def llmc_of(tokens, magic=20240520):
    return numpy.array([magic, 1, len(tokens), *[0] * 253], "<i4").tobytes() + tokens.tobytes()


SHORT, LONG = numpy.arange(4, dtype="<u2"), numpy.arange(4, dtype="<u4")


@pytest.mark.parametrize(
    ("name", "data", "dtype"),
    [
        ("gpt2.bin", llmc_of(SHORT), None),
        ("gpt2.bin", llmc_of(SHORT), "uint16"),
        ("llama.bin", llmc_of(LONG, 20240801), None),
        ("fork.bin", llmc_of(LONG), "uint32"),
        ("saved-by-numpy.bin", npy_of(SHORT), "uint16"),
        ("no-header.npy", LONG.tobytes(), "uint32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_told_from_the_content_and_gives_no_tokens(spy, name, data, dtype):
    dataset = TokenDataset(spy.put(name, data), length=2, dtype=dtype)
    assert [window.tolist() for window in dataset] == [[0, 1], [2, 3]]


def test_windows_do_not_overlap_or_span_files(spy):
    paths = [
        spy.put("c.bin", numpy.arange(10, dtype="<u2").tobytes()),
        spy.put("short.bin", bytes(2)),
        spy.put("b.npy", npy_of(numpy.arange(100, 108, dtype=">u2"))),
        spy.put("a.npy", npy_of(numpy.arange(200, 206, dtype="<u2").reshape(2, 3))),
    ]
    dataset = TokenDataset(paths, length=4, dtype="uint16")
    expected = [list(range(first, first + 4)) for first in (0, 4, 100, 104, 200)]
    assert [window.tolist() for window in dataset] == expected
    assert [window.tolist() for window in dataset.__getitems__([-1, 2])] == expected[:1:-2]
    assert dataset[2].dtype == numpy.uint16 and dataset[2].flags.writeable
    assert len(TokenDataset(paths[2:], length=2)) == 7


@pytest.mark.parametrize(
    ("name", "data", "dtype", "error", "message"),
    [
        ("a.bin", bytes(8), None, ValueError, "Pass the tokens' dtype"),
        ("a.bin", bytes(9), "u2", tffs.CorruptFileError, "no whole number"),
        ("a.bin", bytes(2), "u2", ValueError, "No file has a window"),
        ("a.bin.zst", bytes(8), "u2", tffs.UnsupportedError, "unpacked"),
        ("a.idx", bytes(8), "u2", tffs.UnsupportedError, "no flat array"),
        ("a.bin", llmc_of(SHORT)[:-2], None, tffs.CorruptFileError, "4 uint16 tokens"),
        ("a.npy", npy_of(numpy.zeros(8, "i4")), "u2", ValueError, "holds int32"),
        ("a.npy", npy_of(numpy.zeros(8, "i4"))[:-1], None, tffs.CorruptFileError, "truncated"),
        ("a.npy", npy_of(numpy.array(["a", "b"])), None, tffs.UnsupportedError, "not tokens"),
        ("a.npy", npy_of(numpy.zeros((2, 4), "i4").T), None, tffs.UnsupportedError, "Fortran"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_give_wrong_tokens_is_refused(spy, name, data, dtype, error, message):
    with pytest.raises(error, match=message) as raised:
        TokenDataset(spy.put(name, data), length=2, dtype=dtype)
    assert name in str(raised.value)


def test_files_of_different_types_are_refused(spy):
    paths = [spy.put(f"{code}.npy", npy_of(numpy.zeros(4, code))) for code in ("u2", "i4")]
    with pytest.raises(ValueError, match=r"i4\.npy' holds int32"):
        TokenDataset(paths, length=2)


def test_files_that_are_mostly_too_short_are_refused(spy):
    paths = [spy.put(f"{number}.bin", bytes(size)) for number, size in enumerate([4, 3, 3])]
    with pytest.raises(ValueError, match=r"too short.*1\.bin"):
        TokenDataset(paths, length=4, dtype="uint8")


def index_of(lengths, *, fairseq=False):
    """For int32 tokens."""
    head = struct.pack("<9sQBQ", b"MMIDIDX", 1, 4, len(lengths))
    offsets = (4 * (numpy.cumsum(lengths) - lengths)).astype("<i8")
    body = numpy.array(lengths, "<i4").tobytes() + offsets.tobytes()
    return head + body if fairseq else head + struct.pack("<Q", 1) + body + bytes(8)


@pytest.mark.parametrize("fairseq", [False, True])
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_an_index_beside_the_tokens_decides_their_type_and_number(spy, fairseq, dtype):
    data = numpy.arange(70_000, 70_004, dtype="<i4").tobytes()
    spy.put("a.idx", index := index_of([3, 1], fairseq=fairseq))
    dataset = TokenDataset(spy.put("a.bin", data), length=4, dtype=dtype)
    assert dataset[0].tolist() == [70_000, 70_001, 70_002, 70_003]
    with pytest.raises(tffs.CorruptFileError, match=r"describes 16 bytes, but it has 8.*a\.bin"):
        TokenDataset(spy.put("a.bin", data[:8]), length=1, dtype=dtype)
    spy.put("a.idx", index[:30])
    with pytest.raises(tffs.CorruptFileError, match=r"cut short.*a\.idx"):
        TokenDataset(spy.put("a.bin", data), length=1, dtype=dtype)


def test_another_kind_of_index_is_ignored(spy):
    spy.put("a.idx", b"0\n2\n")
    assert len(TokenDataset(spy.put("a.bin", bytes(4)), length=1, dtype="uint16")) == 2
