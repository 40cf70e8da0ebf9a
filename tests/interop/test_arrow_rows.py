"""IndexedDataset on Arrow, as Hugging Face and pyarrow write it."""

import datasets
import pyarrow
import pyarrow.parquet
import pytest

import tffs
from tffs.datasets import IndexedDataset, Loader

ROWS = [
    {"n": n, "text": f"{n:03}é" * 200, "ids": [n] * (n % 3), "image": {"bytes": b"x", "path": None}}
    for n in range(2500)
]


@pytest.fixture(autouse=True)
def _own_index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def saved(table, new=pyarrow.ipc.new_stream, rows=None, **options):
    sink = pyarrow.BufferOutputStream()
    with new(sink, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return sink.getvalue().to_pybytes()


def test_a_folder_of_save_to_disk_gives_what_load_from_disk_does(spy, tmp_path):
    theirs = datasets.Dataset.from_list(ROWS).shuffle(0)
    folder = tmp_path / "saved"
    datasets.DatasetDict(train=theirs).save_to_disk(folder, num_shards={"train": 2})
    (folder / "train" / "cache-0123.arrow").write_bytes(saved(pyarrow.table({"other": [1]})))
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        spy.put(str(path.relative_to(tmp_path)), path.read_bytes())
    expected = list(datasets.load_from_disk(folder / "train"))
    for paths in folder / "train", [f"{spy.url}/saved/train/"], f"{spy.url}/saved/train/data-*":
        assert list(IndexedDataset(paths)) == expected
    with pytest.raises(IsADirectoryError, match=r"splits \['train'\].*saved/train"):
        IndexedDataset(folder)
    (folder / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00001"):
        IndexedDataset(folder / "train")


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("dictionary", [False, True])
def test_streams_and_files_give_their_rows(spy, new, compression, dictionary):
    table = pyarrow.Table.from_pylist(ROWS)
    if dictionary:
        table = table.set_column(1, "text", table["text"].dictionary_encode())
    path = spy.put("k=1/a", saved(table, new, 300, compression=compression))
    dataset = IndexedDataset(path)
    assert list(dataset) == [row | {"k": 1} for row in ROWS] and dataset[-1]["n"] == 2499
    assert IndexedDataset(path, columns=["ids", "n"])[1301] == {"ids": [1301] * 2, "n": 1301}
    assert list(IndexedDataset(path, columns=["k"])) == [{"k": 1}] * 2500


def test_a_shuffled_epoch_fetches_each_batch_once_and_joins_small_ones(spy):
    data = saved(pyarrow.Table.from_pylist(ROWS), rows=10)
    dataset = IndexedDataset(spy.put("a.arrow", data))
    spy.reads.clear()
    batches = list(Loader(dataset, batch_size=100, shuffle=True))
    assert sorted(row["n"] for batch in batches for row in batch) == list(range(2500))
    assert len({row["n"] // 250 for row in batches[0]}) == 10
    assert len(spy.reads) <= 13 and sum(length for _, _, length in spy.reads) <= len(data)


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_second_epoch_comes_from_memory(spy, new):
    path = spy.put("a.arrow", saved(pyarrow.Table.from_pylist(ROWS), new, 300))
    loader = Loader(IndexedDataset(path), batch_size=100, shuffle=True)
    list(loader)
    spy.reads.clear()
    assert len(list(loader)) == 25 and not spy.reads


def test_a_split_decodes_each_row_group_of_parquet_once(spy, tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "a", row_group_size=500, compression="none")
    dataset = IndexedDataset(spy.put("a", (tmp_path / "a").read_bytes()))
    for part in dataset.split(0.01):
        spy.reads.clear()
        batches = Loader(part, batch_size=10, shuffle=True)
        assert sum(map(len, batches)) == len(part) and len(spy.reads) <= 5 + 2


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_damage_is_an_error(spy, new):
    data = saved(pyarrow.table({"text": ["first", "second"]}), new)
    with pytest.raises(tffs.CorruptFileError, match=r"cut short.*offset.*cut"):
        IndexedDataset(spy.put("cut", data[:-20]))
    offsets = b"\5\0\0\0\x0b\0\0\0"
    dataset = IndexedDataset(spy.put("bad", data.replace(offsets, b"\5\0\0\x7f\x0b\0\0\0")))
    with pytest.raises(tffs.CorruptFileError, match=r"damaged.*bad"):
        dataset[0]


def test_rows_that_would_be_lost_or_differ_are_refused(spy):
    numbers = saved(pyarrow.table({"a": [1]}))
    with pytest.raises(tffs.CorruptFileError, match="More follows"):
        IndexedDataset(spy.put("joined", numbers * 2))
    with pytest.raises(ValueError, match="2 columns named 'a'"):
        IndexedDataset(spy.put("twice", saved(pyarrow.table([[1], [2]], ["a", "a"]))))
    with pytest.raises(ValueError, match=r"'a' is number in .*x', but string in .*y'"):
        IndexedDataset([spy.put("x", numbers), spy.put("y", saved(pyarrow.table({"a": ["1"]})))])
    with pytest.raises(tffs.UnsupportedError, match="is Arrow"):
        tffs.datasets.TokenDataset(spy.put("a.bin", numbers), length=1, dtype="uint8")
