import gzip
import tarfile
import tracemalloc

import pytest

import tffs
from tests.support.shards import tar_of, tfrecord_of
from tffs.datasets import LineDataset, TarDataset, TFRecordDataset, TFRecordWriter
from tffs.datasets.formats import lines, tar, tfrecord

MIB = 1 << 20
ZEROS = gzip.compress(bytes(MIB))


def header(name, size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def assert_refused(kind, path, cause, offset):
    with pytest.raises(tffs.CorruptFileError, match=rf"{cause}.*offset {offset}\b") as caught:
        list(kind(path))
    assert caught.value.filename == path


@pytest.mark.parametrize(
    ("start", "cause", "offset"),
    [
        (header("a.bin", 3 << 30), "'a' is over the limit of 2147483648 bytes", 0),
        (header("a.x", 512) + bytes(512) + header("a.y", (2 << 30) - 511), "'a' is over", 1024),
        (header("pax", 17 * MIB, tarfile.XHDTYPE), "PAX headers or long names are over", 0),
        (header("name", 17 * MIB, tarfile.GNUTYPE_LONGNAME), "long names are over", 0),
    ],
    ids=["member", "sample", "pax", "long name"],
)
def test_a_tar_bomb_is_refused_on_its_header(spy, start, cause, offset):
    assert_refused(TarDataset, spy.put("bomb", gzip.compress(start) + ZEROS), cause, offset)


def test_the_extensions_of_one_member_add_up(spy, monkeypatch):
    monkeypatch.setattr(tar, "MAX_EXTENSIONS", 1024)
    name = header("name", 512, tarfile.GNUTYPE_LONGNAME) + b"a.txt".ljust(512, b"\0")
    folder, file = header("d", 0, tarfile.DIRTYPE), header("f", 0)
    path = spy.put("fine", name * 2 + folder + name * 2 + file + bytes(1024))
    assert list(TarDataset(path)) == [{"__key__": "a", "txt": b""}]
    assert_refused(TarDataset, spy.put("bomb", name * 3 + file), "1024 bytes", 2048)


def test_a_sample_has_a_limited_number_of_files(spy, monkeypatch):
    monkeypatch.setattr(tar, "MAX_FILES_IN_SAMPLE", 3)
    members = [(f"{key}.{number}", b"") for key in "ab" for number in range(3)] + [("b.3", b"")]
    assert_refused(TarDataset, spy.put("bomb", tar_of(members)), "'b' .* 3 files", 6 * 512)


def test_a_file_that_is_no_part_of_a_sample_is_never_held(spy):
    start, rest = header("README", 32 * MIB), tar_of([("a.txt", b"a")])
    dataset = TarDataset(spy.put("a", gzip.compress(start) + ZEROS * 32 + gzip.compress(rest)))
    tracemalloc.start()
    try:
        assert list(dataset) == [{"__key__": "a", "txt": b"a"}]
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_a_record_over_the_limit_is_neither_read_nor_written(spy, monkeypatch):
    path = spy.put("bomb", gzip.compress(tfrecord_of([bytes(10), bytes(11)])))
    monkeypatch.setattr(tfrecord, "MAX_SAMPLE", 10)
    assert_refused(TFRecordDataset, path, "11 bytes, over the limit of 10", 26)
    with TFRecordWriter(path) as writer:
        writer.write(bytes(10))
        with pytest.raises(ValueError, match="over the limit"):
            writer.write(bytes(11))
    assert list(TFRecordDataset(path)) == [bytes(10)]


@pytest.mark.parametrize("end", [b"x", b"x\n"])
def test_a_line_may_reach_the_limit_but_not_pass_it(spy, monkeypatch, end):
    monkeypatch.setattr(lines, "MAX_LINE", MIB)
    full, newline = gzip.compress(b"x" * MIB), gzip.compress(b"\n")
    assert list(LineDataset(spy.put("fine", full + newline + full))) == ["x" * MIB] * 2
    assert_refused(LineDataset, spy.put("bomb", full + gzip.compress(end)), "A line runs over", MIB)
