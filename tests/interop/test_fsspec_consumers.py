"""Libraries that speak fsspec write to MinIO and read back, through tffs:// and through s3://."""

import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

import fsspec
import numpy
import pandas
import pytest
from fsspec.registry import _registry
from pandas.testing import assert_frame_equal

import tffs
from tests.support.waiting import until


class Place(NamedTuple):
    url: str
    options: dict


@pytest.fixture(params=["tffs", "s3"])
def place(request, bucket):
    if request.param == "tffs":
        yield Place(f"tffs://s3/{bucket.name}", {"options": bucket.options()})
    else:
        tffs.register_fsspec("s3")
        yield Place(bucket.url, {"client_kwargs": bucket.server.options})
        del _registry["s3"]
    assert not [key for key in bucket.keys() if key.endswith("/")]  # noqa: SIM118 (no dict)
    assert bucket.open_uploads() == []


@pytest.fixture
def frame():
    numbers = numpy.arange(3000)
    return pandas.DataFrame({"id": numbers, "group": numbers % 3, "value": numbers / 8})


def in_order(frame):
    frame = frame.astype({"group": "int64"})[["id", "group", "value"]]
    return frame.sort_values("id", ignore_index=True)


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz", "table.csv.zip"])
def test_pandas_csv(place, frame, name):
    frame.to_csv(f"{place.url}/{name}", index=False, storage_options=place.options)
    assert_frame_equal(pandas.read_csv(f"{place.url}/{name}", storage_options=place.options), frame)


def test_pandas_parquet(place, frame, bucket):
    url = f"{place.url}/table.parquet"
    frame.to_parquet(url, storage_options=place.options)
    assert bucket.get("table.parquet").endswith(b"PAR1")
    read = pandas.read_parquet(url, columns=["value"], storage_options=place.options)
    assert_frame_equal(read, frame[["value"]])


def test_partitioned_pyarrow_dataset(place, frame, bucket):
    import pyarrow
    import pyarrow.dataset

    fs, top = fsspec.url_to_fs(f"{place.url}/table", **place.options)
    for written in (frame.assign(value=0.0), frame):
        pyarrow.dataset.write_dataset(
            pyarrow.Table.from_pandas(written),
            top,
            filesystem=fs,
            format="parquet",
            partitioning=["group"],
            partitioning_flavor="hive",
            existing_data_behavior="delete_matching",
        )
    assert bucket.keys() == [f"table/group={group}/part-0.parquet" for group in range(3)]
    dataset = pyarrow.dataset.dataset(top, filesystem=fs, partitioning="hive")
    assert_frame_equal(in_order(dataset.to_table().to_pandas()), frame)
    assert dataset.count_rows(filter=pyarrow.dataset.field("group") == 1) == 1000


def test_sharded_zarr(place, bucket):
    import zarr

    values = numpy.arange(64 * 64, dtype="int32").reshape(64, 64)
    url = f"{place.url}/store.zarr"
    for _ in range(2):
        group = zarr.open_group(url, mode="w", storage_options=place.options)
        array = group.create_array(
            "a", shape=(64, 96), dtype="int32", chunks=(8, 8), shards=(32, 32)
        )
        array[:, :64] = values
    assert len([key for key in bucket.keys() if "/c/" in key]) == 4  # noqa: SIM118 (no dict)
    group = zarr.open_group(url, mode="r", storage_options=place.options)
    assert list(group.array_keys()) == ["a"]
    numpy.testing.assert_equal(group["a"][5:20, 30:40], values[5:20, 30:40])
    numpy.testing.assert_equal(group["a"][:], numpy.pad(values, ((0, 0), (0, 32))))


def test_zarr_on_a_filesystem_that_the_user_made(place):
    import fsspec
    import zarr

    fs, path = fsspec.url_to_fs(f"{place.url}/a", asynchronous=True, **place.options)
    store = zarr.storage.FsspecStore(fs, path=path)
    zarr.create_array(store, shape=(8,), chunks=(2,), dtype="int32")[:] = numpy.arange(8)
    assert zarr.open_array(store, mode="r")[:].tolist() == list(range(8))
    assert len(fs.ls(f"{path}/c")) == 4


def test_dask_dataframe(place, frame):
    import dask.dataframe

    given = {"storage_options": place.options}
    table = dask.dataframe.from_pandas(frame, npartitions=3)
    table.to_parquet(f"{place.url}/parquet", partition_on=["group"], write_index=False, **given)
    table.to_csv(f"{place.url}/csv/*.csv", index=False, **given)
    for read in (
        dask.dataframe.read_parquet(f"{place.url}/parquet", **given),
        dask.dataframe.read_csv(f"{place.url}/csv/*.csv", blocksize=5000, **given),
    ):
        assert_frame_equal(in_order(read.compute()), frame)


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_hugging_face_datasets_streaming(place, frame, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # If it was imported earlier.
    for index in range(2):
        part = datasets.Dataset.from_pandas(frame[index * 1500 :][:1500], preserve_index=False)
        write = getattr(part, f"to_{kind}")
        write(f"{place.url}/data/{index}.{kind}", storage_options=place.options)
    stream = datasets.load_dataset(
        kind,
        data_files=f"{place.url}/data/*.{kind}",
        split="train",
        streaming=True,
        storage_options=place.options,
        cache_dir=str(tmp_path),
    )
    assert list(stream) == frame.to_dict("records")


SAVE = """
import gc, json, os, sys
import torch, torch.distributed, torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

rank, meeting, url, options = sys.argv[1:]
del os.sync  # So that a fall back to it fails.
torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
weight = torch.arange(4096.0).reshape(64, 64)
state = {"weight": distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)]), "step": 7}
checkpoint.save(state, storage_writer=FsspecWriter(url, sync_files=False, **json.loads(options)))
# The mesh keeps gloo's threads alive, and torch aborts if one frees a tensor during exit.
del state
gc.collect()
torch.distributed.destroy_process_group()
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_saved_by_two_ranks_and_loaded_by_one(bucket, tmp_path):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    url, options = f"tffs://s3/{bucket.name}/step-7", {"options": bucket.options()}
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SAVE, str(rank), tmp_path / "meeting", url, json.dumps(options)],
            env=os.environ | loopback,
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=110) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert bucket.keys() == [
        f"step-7/{name}" for name in (".metadata", "__0_0.distcp", "__1_0.distcp")
    ]
    state = {"weight": torch.zeros(64, 64), "step": 0}
    checkpoint.load(state, storage_reader=FsspecReader(url, **options))
    assert state["step"] == 7
    assert torch.equal(state["weight"], torch.arange(4096.0).reshape(64, 64))


@pytest.mark.parametrize("dictionary", [False, True])
def test_a_parquet_columns_later_chunks_are_fetched_with_its_first(make_fs, spy, dictionary):
    import pyarrow.parquet

    values = numpy.random.default_rng(0).random((10, 40_000))
    table, file = pyarrow.table(dict(zip("abcdefghij", values, strict=True))), io.BytesIO()
    pyarrow.parquet.write_table(table, file, row_group_size=10_000, use_dictionary=dictionary)
    spy.put("t.parquet", file.getvalue())
    fs = fsspec.filesystem("tffs", block_size=4096, stat_ttl=600)
    with fs.open(f"spy/{spy.name}/t.parquet") as source:
        reader = pyarrow.parquet.ParquetFile(source)
        spy.reads.clear()
        assert reader.read_row_group(0, ["c"]) == table.select(["c"])[:10_000]
        until(lambda: len(spy.reads) == 4)
        assert reader.read(["c"]) == table.select(["c"])
    assert len(spy.reads) == 4


def test_a_file_that_is_only_named_parquet_reads_as_it_is(spy):
    import pyarrow.parquet  # noqa: F401 (it turns the prefetching on)

    data = bytes(range(100)) + (50).to_bytes(4, "little") + b"PAR1"
    spy.put("t.parquet", data)
    with fsspec.filesystem("tffs").open(f"spy/{spy.name}/t.parquet") as source:
        assert source.read(10) + source.read(10) + source.read() == data
