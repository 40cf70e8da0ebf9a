"""CSV and TSV give each row as it was written, or an error."""

import csv
import gzip
import io
import pickle
import random

import pytest

import tffs
from tffs.datasets import IndexedDataset, LineDataset, Loader

ROWS = [
    {"zip": "01234", "text": 'süß, "so"\r\n\nthey; say\t', "n": "1.50"},
    {"zip": "", "text": " NA ", "n": "1e3"},
]


def written(rows=ROWS, **dialect):
    file = io.StringIO(newline="")
    writer = csv.DictWriter(file, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


PADDED = ',,,,\r\nzip,text,n,,\r\n01234,"{}",1.50,,\r\n\r\n, NA ,1e3\r\n,,,,\r\n'
SAVED = {
    "plain.csv": written(lineterminator="\n").encode(),
    "excel.CSV": written().encode("utf-8-sig"),
    "mac.csv": written(lineterminator="\r").encode(),
    "no-ending.csv": written().rstrip().encode(),
    "quoted.csv": written(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "german.csv": written(delimiter=";").encode(),
    "stated.csv": ("sep=:\r\n" + written(delimiter=":")).encode(),
    "unicode.csv": written(delimiter="\t").encode("utf-16"),
    "padded.csv": PADDED.format(ROWS[0]["text"].replace('"', '""')).encode(),
    "a.tsv": written(delimiter="\t").encode(),
    "commas.tsv": written().encode(),
    "a.csv-00000-of-00001.gz": gzip.compress(written().encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_are_the_same_however_they_were_saved(spy, name):
    dataset = IndexedDataset(spy.put(name, SAVED[name]))
    assert list(dataset) == [dataset[0], dataset[1]] == ROWS
    assert list(dataset[0]) == list(ROWS[0])


def test_any_values_come_back_across_chunks_and_from_the_stored_index(put, tmp_path):
    draw = random.Random(0)
    texts = ["".join(draw.choices('a€😀,"\r\n \u2028', k=draw.randrange(30))) for _ in range(300)]
    rows = [{"a\nb": text, "n": str(n)} for n, text in enumerate([*texts, "é" * 300_000])]
    put("a.csv", written(rows, delimiter=";").encode())
    IndexedDataset(tmp_path / "a.csv")
    assert list(pickle.loads(pickle.dumps(IndexedDataset(tmp_path / "a.csv")))) == rows


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (b"", []),
        (b"a,b\n", []),
        (b'text\n""\na; b\n \n', [{"text": ""}, {"text": "a; b"}, {"text": " "}]),
        (b",a,\n0,x,\n", [{"": "0", "a": "x"}]),
    ],
    ids=["empty", "header", "one column", "pandas's index"],
)
def test_narrow_tables(spy, data, rows):
    assert list(IndexedDataset(spy.put("a.csv", data))) == rows


@pytest.mark.parametrize(
    ("data", "error", "match"),
    [
        (b"Report\na,b\n1,2\n", tffs.CorruptFileError, "2 fields, but the header has 1.*title"),
        (b"Report,,\na,b,c\n", tffs.CorruptFileError, "column with no name.*title"),
        (b'a,b\n1,2\n3,"cut\n4,5\n', tffs.CorruptFileError, "line 3.*lines=True.*offset 8"),
        (b'a,b\n"So" he said,2\n', tffs.CorruptFileError, "line 2"),
        (b"a;b, c\n1;2,5\n", tffs.UnsupportedError, "both ',' and ';'.*delimiter="),
        (b"a,b,a\n1,2,3\n", ValueError, "2 columns named 'a'.*columns="),
        ("a\ncafé\n".encode("cp1252"), tffs.CorruptFileError, "encoding=.*offset 5"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(spy, data, error, match):
    with pytest.raises(error, match=match) as raised:
        IndexedDataset(spy.put("a.csv", data))
    assert "a.csv" in str(raised.value)


@pytest.mark.parametrize("row", [b"3", b"3,4,5", b"3,4,"])
def test_a_ragged_row_is_a_damaged_sample(spy, row):
    dataset = IndexedDataset(spy.put("a.csv", b"a,b\n1,2\n%s\n" % row))
    with pytest.raises(tffs.CorruptFileError, match=r"row \['3'.*header has 2.*offset 8.*a\.csv"):
        dataset[1]
    assert list(Loader(dataset, batch_size=2, skip_damaged=True)) == [[{"a": "1", "b": "2"}]]


def test_each_way_out_works_beside_the_others_indexes(spy):
    path = spy.put("a.csv", "a;b, c;a\né;2,5;3\n".encode("cp1252"))
    options = {"encoding": "cp1252"}
    assert list(IndexedDataset(path, delimiter=";", columns=["b, c"], **options)) == [
        {"b, c": "2,5"}
    ]
    assert list(IndexedDataset(path, delimiter=",", **options)) == [{"a;b": "é;2", " c;a": "5;3"}]
    assert list(IndexedDataset(path, lines=True, **options)) == list(LineDataset(path, **options))
    text = spy.put("a.txt", b"a\tb\n1\t2\n")
    assert len(IndexedDataset(text)) == 2
    assert list(IndexedDataset(text, delimiter="\t", encoding="utf-8-sig")) == [
        {"a": "1", "b": "2"}
    ]
    with pytest.raises(ValueError, match="one character"):
        IndexedDataset(text, delimiter="\\t")


def test_a_tsv_file_may_have_commas_in_its_names_or_its_only_column(spy):
    assert list(IndexedDataset(spy.put("a.tsv", b"a, b\tc\n1\t2\n"))) == [{"a, b": "1", "c": "2"}]
    assert list(IndexedDataset(spy.put("b.tsv", b"a\n1,2\n"))) == [{"a": "1,2"}]


def test_an_encoding_whose_bytes_cannot_be_counted_is_refused(spy):
    path = spy.put("a.csv", b"a\n\x1b(B1\n2\n")
    with pytest.raises(tffs.UnsupportedError, match="as UTF-8"):
        IndexedDataset(path, encoding="iso2022_jp")


def test_files_must_share_their_columns_and_folders_add_one(spy):
    paths = [spy.put("k=1/a.csv", b"a,b\n1,2\n"), spy.put("k=2/b.tsv", b"b\ta\n4\t3\n")]
    assert list(IndexedDataset(paths)) == [
        {"a": "1", "b": "2", "k": 1},
        {"a": "3", "b": "4", "k": 2},
    ]
    paths.append(spy.put("k=3/c.csv", b"a\n5\n"))
    with pytest.raises(ValueError, match=r"'b' is string in .*a\.csv.*missing in .*c\.csv"):
        IndexedDataset(paths)
    assert [row["a"] for row in IndexedDataset(paths, columns=["a"])] == ["1", "3", "5"]
