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
        IndexedDataset(f"{tmp_path}/data/*", index_dir=tmp_path)


def test_a_value_that_python_cannot_hold_is_not_skipped_as_damage(tmp_path):
    times = pyarrow.array([0, 2**62], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.table({"time": times}), tmp_path / "a")
    dataset = IndexedDataset(tmp_path / "a", index_dir=tmp_path)
    with pytest.raises(tffs.UnsupportedError, match="out of range") as raised:
        list(Loader(dataset, batch_size=1, skip_damaged=True))
    assert raised.value.filename == str(tmp_path / "a")
