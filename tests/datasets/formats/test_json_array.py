"""A .json file that is one array gives its items."""

import gzip
import json

import pytest

import tffs
from tests.support.shards import in_chunks
from tffs.datasets import IndexedDataset
from tffs.datasets.formats import json_array, lines

ITEMS = [{"a": ["],", 'é"😀\n'], "b": {}}, 12345.5e-3, 10**30, "007", None, [], True]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(ITEMS).encode(),
        json.dumps(ITEMS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n {json.dumps(ITEMS, ensure_ascii=False)}\n\n".encode("utf-16"),
        gzip.compress(json.dumps(ITEMS, separators=(",", ":")).encode()),
    ],
    ids=["plain", "windows", "utf-16", "gzip"],
)
def test_items_are_the_same_however_they_were_saved(spy, data):
    dataset = IndexedDataset(spy.put("a.json", data))
    assert list(dataset) == ITEMS and dataset[3] == "007"


@pytest.mark.parametrize("size", [1, 2, 7, 100])
def test_chunks_may_end_anywhere(size):
    items = [*ITEMS * 20, "x" * 3000]
    data = json.dumps(items, ensure_ascii=False).encode()
    spans = json_array.locate_items(lines.Text(in_chunks(data, size), None))
    assert [json.loads(data[offset:][:length]) for offset, length in spans] == items


def test_an_empty_array_has_no_samples(spy):
    assert len(IndexedDataset(spy.put("a.json", b"[ ]\n"))) == 0


def test_json_lines_stay_lines(spy):
    assert list(IndexedDataset(spy.put("a.json", b'{"a": 1}\n\n{}'))) == ['{"a": 1}', "{}"]
    assert list(IndexedDataset(spy.put("a.jsonl", b"[1, 2]\n"))) == ["[1, 2]"]
    assert list(IndexedDataset(spy.put("b.json", b"[1]\n[2]"), lines=True)) == ["[1]", "[2]"]


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        (b"[1, 2", tffs.CorruptFileError, "Item 1.*offset 5"),
        (b'[1, {"a": x}, 3]', tffs.CorruptFileError, "Item 1.*offset 10"),
        (b"[1, ]", tffs.CorruptFileError, "Item 1"),
        (b"[" * 5000, tffs.CorruptFileError, "Item 0"),
        (b"[1]\n[2]\n", tffs.CorruptFileError, "lines=True.*offset 3"),
        (b'{\n  "data": [1]\n}', tffs.UnsupportedError, "as an array"),
        (b"// made today\n[1]", tffs.UnsupportedError, "// made.*as an array"),
    ],
    ids=["cut", "bad item", "comma", "deep", "two arrays", "object", "comment"],
)
def test_anything_else_is_refused(spy, data, error, match):
    with pytest.raises(error, match=rf"{match}.*a\.json"):
        IndexedDataset(spy.put("a.json", data))
