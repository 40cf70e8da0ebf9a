"""Text mode gives what built-in `open` gives, with characters and line ends across block edges."""

import pathlib

import pytest

from tests.support.places import Place

NEWLINES = [None, "", "\n", "\r", "\r\n"]
ENCODINGS = [
    *(None, "locale", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-7"),
    *("latin-1", "ascii", "shift_jis", "iso2022_jp", "gb18030"),
]
BLOCK = 4096

# Repeating a line of odd length puts each character, and "\r\n", across some edge.
TEXT = "é日本\r\n🙂x\rab\n\n\x85z" * 700 + "no end\r"


@pytest.fixture(params=["local", "memory"])
def place(request, make_fs):
    return Place(make_fs(block_size=BLOCK), request.getfixturevalue(request.param).root)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_writing_and_appending_match_builtin_open(place, tmp_path, encoding):
    for newline in NEWLINES:
        arguments = {"encoding": encoding, "errors": "replace", "newline": newline}
        for mode, text in (("w", ""), ("a", TEXT), ("a", "é\n"), ("a", ""), ("w", "日\r\n")):
            results = []
            for opener, path in ((open, tmp_path / "f"), (place.fs.open, place / "f")):
                with opener(path, mode, **arguments) as file:
                    count = file.write(text[:5])
                    file.writelines([text[5:9], text[9:]])
                    results.append((count, file.tell(), file.mode, file.encoding))
            assert results[0] == results[1]
            assert place.fs.read_bytes(place / "f") == (tmp_path / "f").read_bytes()


def read_in_every_way(file):
    results = [file.read(3), file.readline(), file.readline(2), file.read(BLOCK - 7)]
    position = file.tell()
    results += [list(file), file.newlines, file.read()]
    file.seek(position)
    results.append(file.read())
    file.seek(0)
    return [*results, file.readlines()]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_reading_matches_builtin_open(place, tmp_path, encoding):
    (tmp_path / "f").write_text(TEXT, encoding, errors="replace", newline="")
    place.fs.write_bytes(place / "f", (tmp_path / "f").read_bytes())
    for newline in NEWLINES:
        with (
            open(tmp_path / "f", encoding=encoding, newline=newline) as expected,
            place.fs.open(place / "f", encoding=encoding, newline=newline) as actual,
        ):
            assert read_in_every_way(actual) == read_in_every_way(expected)


@pytest.mark.parametrize("before_edge", [1, 2, 3, 4, 5])
def test_a_character_or_line_end_may_be_cut_by_a_block_edge(place, before_edge):
    start = "x" * (2 * BLOCK - before_edge)
    place.fs.write_bytes(place / "f", f"{start}🙂\r\ny".encode())
    with place.fs.open(place / "f", encoding="utf-8") as file:
        assert list(file) == [f"{start}🙂\n", "y"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_appending_on_s3_leaves_one_byte_order_mark(s3, bucket, encoding):
    for text in ("é", "日"):
        with s3.fs.open(s3 / "f", "a", encoding=encoding) as file:
            file.write(text)
    assert bucket.get("f") == "é日".encode(encoding)


def test_errors_are_handled_as_asked(place):
    with place.fs.open(place / "f", "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write("a\udcff")
    with place.fs.open(place / "f", encoding="utf-8", errors="replace") as file:
        assert file.read() == "a\ufffd"
    with pytest.raises(UnicodeDecodeError), place.fs.open(place / "f", encoding="utf-8") as file:
        file.read()
    with pytest.raises(UnicodeEncodeError), place.fs.open(place / "f", "w", encoding="ascii") as f:
        f.writelines(["fine", "é"])
    assert place.files() == {"f": b"a\xff"}


def test_text_that_waits_in_the_wrapper_is_published(local):
    with local.fs.open(pathlib.Path(local / "f"), "w") as file:
        file.reconfigure(write_through=False)
        file.write("waiting")
    assert local.files() == {"f": b"waiting"}
