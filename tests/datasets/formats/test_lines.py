import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shards import in_chunks
from tffs.datasets.formats.lines import read_lines
from tffs.formats.errors import DamagedAt


def read(data, chunk=1 << 18, encoding=None):
    return list(read_lines(in_chunks(data, chunk), encoding))


@given(
    st.text("ab é😀\r\n\u2028\x0c\x85"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from([bytes, gzip.compress]),
    st.integers(1, 9),
)
def test_lines_are_those_of_pythons_own_text_files(text, encoding, compress, chunk):
    text = "x" * 600 + text  # Past the start, which is read in one piece.
    expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert read(compress(text.encode(encoding)), chunk) == expected


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"", []),
        (b"\xef\xbb\xbf", []),
        (b"\n", [""]),
        (b"a\r\n\r\nb", ["a", "", "b"]),
        (b"a\r", ["a"]),
        (b"x^ looks like zlib\n", ["x^ looks like zlib"]),
        ("\ufeffa\nb".encode("utf-16-be"), ["a", "b"]),
    ],
)
def test_the_edges_of_a_file(data, lines):
    assert read(data) == lines


def test_a_named_encoding_applies_and_its_mark_is_dropped():
    assert read(b"caf\xe9\n", encoding="cp1252") == ["café"]
    assert read(b"\xef\xbb\xbfa\n", encoding="utf-8") == ["a"]


@pytest.mark.parametrize("chunk", [1, 601, 1000])
@pytest.mark.parametrize("bad", [b"\xe9 au lait\n", b"\xe2\x82"])
def test_bytes_of_another_encoding_name_their_offset_and_the_fix(chunk, bad):
    with pytest.raises(DamagedAt, match="encoding=") as caught:
        read(b"a\n" * 300 + bad, chunk)
    assert caught.value.offset == 600


@pytest.mark.parametrize("encoding", [None, "utf-16"])
def test_utf_16_with_no_mark_is_not_misread(encoding):
    with pytest.raises(DamagedAt, match="utf-16"):
        read("ab\n".encode("utf-16-le"), encoding=encoding)


def test_bytes_after_the_last_line_ending_are_a_line_or_an_error():
    assert read(b"abc\n\0\x1a") == ["abc", "\0\x1a"]
    with pytest.raises(DamagedAt):
        read("a\n".encode("utf-16") + b"b")
