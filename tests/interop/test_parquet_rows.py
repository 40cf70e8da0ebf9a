"""IndexedDataset on Parquet files that need care."""

import pyarrow
import pyarrow.parquet
import pytest

import tffs
from tffs.datasets import IndexedDataset, Loader


def test_the_columns_of_a_wide_table_share_requests(spy, tmp_path):
    table = pyarrow.table({f"c{n}": range(n, n + 6000) for n in range(100)})
    pyarrow.parquet.write_table(table, tmp_path / "a", compression="none")
    dataset = IndexedDataset(spy.put("a", (tmp_path / "a").read_bytes()), index_dir=tmp_path)
    spy.reads.clear()
    assert dataset[5] == table.slice(5, 1).to_pylist()[0]
    assert len(spy.reads) < 12


def test_a_summary_of_other_files_is_refused(tmp_path):
    footers = []
    table = pyarrow.table({"a": [1, 2]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "data", metadata_collector=footers)
    pyarrow.parquet.write_metadata(table.schema, tmp_path / "data" / "_metadata", footers)
    with pytest.raises(tffs.UnsupportedError, match=r"describes other.*_metadata"):
        IndexedDataset(f"{tmp_path}/data/_metadata", index_dir=tmp_path)


def test_a_value_that_python_cannot_hold_is_not_skipped_as_damage(tmp_path):
    times = pyarrow.array([0, 2**62], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.table({"time": times}), tmp_path / "a")
    dataset = IndexedDataset(tmp_path / "a", index_dir=tmp_path)
    with pytest.raises(tffs.UnsupportedError, match="out of range") as raised:
        list(Loader(dataset, batch_size=1, skip_damaged=True))
    assert raised.value.filename == str(tmp_path / "a")


def test_partition_folders_give_the_rows_that_were_written(tmp_path):
    rows = [
        {"id": 0, "label": "a cat/1", "year": 2024, "zip": "01234"},
        {"id": 1, "label": None, "year": -1, "zip": "99999"},
        {"id": 2, "label": "dog", "year": None, "zip": "01234"},
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_to_dataset(table, tmp_path / "data", ["label", "year", "zip"])

    def read(columns):
        dataset = IndexedDataset(f"{tmp_path}/data/**", columns=columns, index_dir=tmp_path)
        return sorted(dataset, key=repr)

    assert read(None) == rows
    assert read(["id", "year"]) == [{"id": row["id"], "year": row["year"]} for row in rows]
    assert read(["zip"]) == [{"zip": "01234"}, {"zip": "01234"}, {"zip": "99999"}]


def dataset_of(folder, tables, **options):
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.table(table), folder / name)
    return IndexedDataset([folder / name for name in tables], index_dir=folder, **options)


def test_a_stored_column_outranks_its_folder(tmp_path):
    assert list(dataset_of(tmp_path, {"a=1/x": {"a": [1.5]}})) == [{"a": 1.5}]


def test_only_folders_inside_the_table_are_partitions(tmp_path):
    assert list(dataset_of(tmp_path, {"lr=1/data/k=2/x": {"a": [1]}})) == [{"a": 1, "k": 2}]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("y", {}),
        ("y", {"box": [{"x": 1}], "more": [1]}),
        ("y", {"box": ["text"]}),
        ("y", {"box": [{"y": 1}]}),
        ("y", {"box": [{"x": [1]}]}),
        ("k=1/y", {"box": [{"x": 1}]}),
    ],
)
def test_rows_of_two_shapes_are_refused_unless_shared_columns_are_chosen(tmp_path, name, other):
    tables = {"x": {"id": [0], "box": [{"x": 1}]}, name: {"id": [1], **other}}
    with pytest.raises(ValueError, match=r"The column .*/x', but .*/y'. Pass the columns="):
        dataset_of(tmp_path, tables)
    assert list(dataset_of(tmp_path, tables, columns=["id"])) == [{"id": 0}, {"id": 1}]


def test_types_that_differ_only_in_storage_or_nulls_are_one_shape(tmp_path):
    narrow = {"n": pyarrow.array([1], "int8"), "s": pyarrow.array(["a"]).dictionary_encode()}
    tables = {
        "x": {"n": [None], "s": [None], "tags": [[]]},
        "y": {**narrow, "tags": [["a"]]},
        "z": {"tags": [None], "s": pyarrow.array(["b"], pyarrow.large_string()), "n": [0.5]},
    }
    assert [row["n"] for row in dataset_of(tmp_path, tables)] == [None, 1, 0.5]
