"""IndexedDataset gives, by index, what the streaming datasets give."""

import bz2
import contextlib
import gzip
import pickle
import random
import tarfile
import zlib

import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.shards import in_chunks, put_lines, tar_of, tfrecord_of
from tffs.datasets import (
    FileDataset,
    IndexedDataset,
    LineDataset,
    Loader,
    Mixture,
    TarDataset,
    TFRecordDataset,
)
from tffs.datasets.formats import lines


def link(name, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = tarfile.LNKTYPE, target
    return info


MEMBERS = [
    (name, noise(n * 300, n))
    for n in range(12)
    for name in (f"{'long/' * 9 * n}{n}.jpg", f"._{n}.jpg", f"{'long/' * 9 * n}{n}.CLS", "README")
]
RECORDS = tfrecord_of(noise(n * 37, n) for n in range(30))
TEXT = "80\r\n\r\n  \nsüß\rlast\u2028of\x0ball\n\u00a0\nno ending"
FILES = {
    "gnu.tar": (TarDataset, tar_of(MEMBERS)),
    "pax": (TarDataset, tar_of(MEMBERS, tarfile.PAX_FORMAT, pax_headers={"comment": "x"})),
    "joined.tar": (TarDataset, tar_of(MEMBERS[:20]) + tar_of(MEMBERS[20:])),
    "links.tar": (TarDataset, tar_of([*MEMBERS, link("copy.jpg", MEMBERS[4][0])])),
    "links.tgz": (TarDataset, gzip.compress(tar_of([*MEMBERS, link("b.jpg", MEMBERS[4][0])]))),
    "a.tar.bz2": (TarDataset, bz2.compress(tar_of(MEMBERS))),
    "train-0-of-1": (TFRecordDataset, RECORDS),
    "like-gzip": (TFRecordDataset, tfrecord_of([bytes(0x8B1F), b"b"])),
    "gzip-0-of-1": (TFRecordDataset, gzip.compress(RECORDS)),
    "zlib-0-of-1": (TFRecordDataset, zlib.compress(RECORDS)),
    "a.txt": (LineDataset, TEXT.encode()),
    "a.jsonl": (LineDataset, TEXT.encode("utf-8-sig")),
    "a.jsonl.gz": (LineDataset, gzip.compress(TEXT.encode())),
    "wide.jsonl": (LineDataset, TEXT.encode("utf-16")),
    "nul.txt": (LineDataset, b"first\0\nsecond\n"),
    "like-parquet": (LineDataset, b"PAR1\nPAR2\n"),
    "about.tar.txt": (LineDataset, b"a\nb\n"),
    "about.tfrecord.txt": (LineDataset, b"a\nb\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_reading_gives_the_streamed_samples(spy, name):
    streamed, data = FILES[name]
    path = spy.put(name, data)
    expected = list(streamed(path))
    dataset = IndexedDataset(path)
    assert len(dataset) == len(expected) > 1
    assert list(dataset) == expected
    order = random.Random(0).choices(range(-len(expected), len(expected)), k=20)
    wanted = [expected[index] for index in order]
    assert [dataset[index] for index in order] == wanted
    assert dataset.__getitems__(order) == wanted
    assert pickle.loads(pickle.dumps(dataset)).__getitems__(order) == wanted
    shuffled = [each for batch in Loader(dataset, batch_size=5, shuffle=True) for each in batch]
    assert sorted(shuffled, key=repr) == sorted(expected, key=repr)


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_lines_are_found_wherever_the_chunks_end(size):
    data = ("x" * 600 + TEXT * 3 + "\r").encode("utf-8-sig")
    spans = lines.locate_lines(in_chunks(data, size), skip_blank=False)
    found = [lines.parse_line(data[offset : offset + length]) for offset, length in spans]
    assert found == list(lines.read_lines([data], None))


def test_a_list_keeps_its_order_and_empty_files_add_nothing(spy):
    put_lines(spy.put, [1] * 20)
    empty = [spy.put("_SUCCESS", b""), spy.put("none.tar", tar_of([]))]
    paths = [f"{spy.url}/{n:03}.txt" for n in range(19, 2, -1)]
    dataset = IndexedDataset([paths[0], *empty, f"{spy.url}/00[0-2].txt", *paths])
    assert [int(line[:3]) for line in dataset] == [19, 0, 1, 2, *range(18, 2, -1)]
    assert list(IndexedDataset(empty)) == []


def test_only_the_wanted_bytes_are_fetched_and_neighbours_share_a_request(spy):
    put_lines(spy.put, [1000])
    dataset = IndexedDataset(f"{spy.url}/*")
    spy.reads.clear()
    assert dataset.__getitems__([502, 7, 500]) == ["000-0502", "000-0007", "000-0500"]
    assert sorted(read[1:] for read in spy.reads) == [(63, 9), (4500, 27)]


def test_reading_a_compressed_file_in_order_goes_on_where_it_was(spy):
    path = spy.put("a.gz", gzip.compress(b"".join(b"%d\n" % n for n in range(50))))
    dataset = IndexedDataset(path)
    spy.reads.clear()
    assert [int(dataset[n]) for n in range(50)] == list(range(50))
    assert len(spy.reads) == 1


def test_a_subclass_changes_the_samples_of_batches_and_loops_too(spy, caplog):
    class Lengths(IndexedDataset):
        def __getitem__(self, index):
            return len(super().__getitem__(index))

    dataset = Lengths(spy.put("a.txt", b"a\nbb\n"))
    assert list(dataset) == dataset.__getitems__([0, 1]) == [1, 2]
    assert list(Loader(dataset, batch_size=2)) == [[1, 2]] and "transform=" in caplog.text
    assert list(dataset.select([1]) + dataset) == [2, 1, 2]


def test_a_subclass_changes_the_length_for_a_loader_too(spy):
    path = spy.put("a.txt", b"a\nbb\n")
    dataset = type("Fewer", (IndexedDataset,), {"__len__": lambda self: 1})(path)
    assert list(Loader(dataset, batch_size=2)) == [["a"]]


@pytest.mark.parametrize("kind", [IndexedDataset, FileDataset])
def test_a_subclass_that_runs_would_bypass_is_refused(spy, kind):
    put_lines(spy.put, [1, 1])
    dataset = type("Fewer", (kind,), {"__getitems__": lambda *arguments: 1})(f"{spy.url}/*")
    with pytest.raises(TypeError, match=r"Fewer\.__getitems__"):
        Loader(dataset, batch_size=1)
    with pytest.raises(TypeError, match=r"Fewer\.__getitems__"):
        Mixture([dataset], weights=[1])


@pytest.mark.parametrize(
    ("name", "data", "error", "message"),
    [
        ("a.tar", tar_of(MEMBERS)[:3000], tffs.CorruptFileError, "ends inside|cut short"),
        ("a.tar", b"?" + tar_of(MEMBERS)[1:], tffs.CorruptFileError, "checksum.*offset 0"),
        ("a", RECORDS[:60], tffs.CorruptFileError, "ends inside.*offset 16"),
        ("a.tfrecord", b"?" + RECORDS[1:], tffs.CorruptFileError, "length fails.*offset 0"),
        ("a.gz", gzip.compress(RECORDS)[:-4], tffs.CorruptFileError, "cut short"),
        ("zeroed.jsonl", bytes(4096), tffs.CorruptFileError, "NUL byte.*offset 0"),
        ("a.jpg", b"\xff\xd8\xff\xe0\x00\x10JFIF\n", tffs.UnsupportedError, "FileDataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_whose_samples_cannot_be_counted_is_refused(spy, name, data, error, message):
    path = spy.put(name, data)
    with pytest.raises(error, match=message) as raised:
        IndexedDataset(path)
    assert raised.value.filename == path


def test_bad_arguments_are_refused(spy):
    text, records = spy.put("a.txt", b"a\n"), spy.put("b", RECORDS)
    with pytest.raises(ValueError, match=r"a\.txt' is lines, and .*b' is tfrecord"):
        IndexedDataset([text, records])
    with pytest.raises(ValueError, match=r"only for tables.*a\.txt"):
        IndexedDataset(text, columns=["a"])
    with pytest.raises(TypeError, match="list of names"):
        IndexedDataset(text, columns="a")
    with pytest.raises(IndexError, match="outside a dataset of 1"):
        IndexedDataset(text)[1]


def test_a_file_that_changes_later_is_an_error(spy):
    dataset = IndexedDataset(spy.put("a.txt", b"a\nb\n"))
    spy.put("a.txt", b"cc\n\n")
    with pytest.raises(tffs.FileChangedError):
        list(Loader(dataset, batch_size=1, skip_damaged=True))


def test_an_archive_in_directory_order_is_refused(spy):
    path = spy.put("a.tar", tar_of([("a.x", b""), ("b.x", b""), ("a.y", b"")]))
    with pytest.raises(tffs.UnsupportedError, match=r"not next to each other.*a\.tar"):
        IndexedDataset(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16", "cp500"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_text_is_read_in_the_encoding_that_is_named(spy, encoding, compress):
    path = spy.put("a.txt", compress("café\r\nsüß\n".encode(encoding)))
    with contextlib.suppress(tffs.CorruptFileError):
        IndexedDataset(path)  # Its index must not be taken for the other's.
    dataset = pickle.loads(pickle.dumps(IndexedDataset(path, encoding=encoding)))
    assert list(dataset) == [dataset[0], dataset[1]] == ["café", "süß"]


def test_text_in_another_encoding_names_the_way_out(spy):
    path = spy.put("a.txt", "café\n".encode("cp1252"))
    with pytest.raises(tffs.CorruptFileError, match=r"encoding=.*offset 3"):
        IndexedDataset(path)[0]
    with pytest.raises(LookupError):
        IndexedDataset(path, encoding="hex")
