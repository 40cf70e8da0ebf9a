"""The Loader with torch's workers, and Parquet with pyarrow."""

import json
import multiprocessing
import os
import pickle
import threading
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

import tffs
from tests.datasets.loader.test_resuming import SAVED, digest_of_rest
from tests.support.filesystems import noise
from tests.support.shards import tar_of, tfrecord_of
from tffs.datasets import IndexedDataset, Loader, TokenDataset
from tffs.datasets.formats import parquet
from tffs.datasets.order import plan, windows

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_workers_change_no_batch_and_a_state_counts_only_those_received(bucket):
    fs = tffs.FileSystem(options=bucket.options())
    for shard in range(3):
        files = [(f"{shard}-{n}.x", noise(4 ** (n % 10), n)) for n in range(40)]
        bucket.put(f"{shard}.tar", tar_of(files))
    dataset = IndexedDataset(f"{bucket.url}/*.tar", index_dir=f"{bucket.url}/index", fs=fs)

    def make(workers):
        options = {"transform": dict, "collate_fn": lambda samples: (os.getpid(), samples)}
        return Loader(dataset, batch_size=3, shuffle=True, num_workers=workers, **options)

    expected = [samples for _, samples in make(0)]
    before = torch.get_rng_state()
    first = list(islice(loader := make(2), 15))
    assert not multiprocessing.active_children()
    (resumed := make(3)).load_state_dict(loader.state_dict())
    processes, batches = zip(*first, *resumed, strict=True)
    assert list(batches) == expected
    assert len(set(processes) - {os.getpid()}) == 5
    assert torch.equal(torch.get_rng_state(), before)


def test_spawned_workers_make_tensors(spy, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    path = spy.put("a.bin", numpy.arange(40, dtype="int32").tobytes())
    dataset = TokenDataset(path, length=4, dtype="int32")
    batches = list(Loader(dataset, batch_size=3, num_workers=1, collate_fn=default_collate))
    assert torch.cat(batches).flatten().tolist() == list(range(40))


def test_errors_in_workers_name_the_file(spy):
    path = spy.put("a", tfrecord_of([b"11", b"22", b"33", b"{{"]).replace(b"22", b"2x"))
    options = {"batch_size": 1, "num_workers": 1, "transform": json.loads}
    with pytest.raises(tffs.CorruptFileError, match="offset 18") as raised:
        list(Loader(IndexedDataset(path), **options))
    assert raised.value.filename == path
    batches = iter(loader := Loader(IndexedDataset(path), skip_damaged=True, **options))
    assert list(islice(batches, 3)) == [[11], [], [33]] and loader.skipped == 1
    with pytest.raises(Exception, match=f"offset 54.*{path}"):
        next(batches)


def test_torch_draws_alike_in_any_worker_and_no_gpu_is_reseeded(spy, monkeypatch):
    dataset = IndexedDataset(spy.put("a", b"x\n" * 8))
    options = {
        "batch_size": 2,
        "transform": lambda _: torch.rand(()),
        "collate_fn": lambda samples: torch.stack([*samples, torch.rand(())]),
    }
    monkeypatch.setattr(torch.cuda, "manual_seed_all", pytest.fail)
    before = torch.get_rng_state()
    here, there = (torch.cat(list(Loader(dataset, num_workers=n, **options))) for n in (0, 2))
    assert here.equal(there) and len(here.unique()) == 12
    assert torch.get_rng_state().equal(before)


class Rows:
    """Like a dataset that opens a file of its own in each worker. It must never be pickled."""

    worker = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index, self.worker, torch.get_num_threads(), torch.rand(()).item()

    def __reduce__(self):
        raise AssertionError


def open_rows(worker):
    info = get_worker_info()
    info.dataset.worker = worker, info.id, info.num_workers, info.seed == torch.initial_seed()


def test_worker_init_fn_finds_the_dataset_that_its_worker_reads():
    rows = [row for [row] in Loader(Rows(), batch_size=1, num_workers=2, worker_init_fn=open_rows)]
    assert [row[:3] for row in rows] == [(n, (n % 2, n % 2, 2, True), 1) for n in range(4)]
    assert [row[3] for row in rows] == [row[3] for [row] in Loader(Rows(), batch_size=1)]


@pytest.mark.parametrize(("workers", "thread"), [(0, "MainThread"), (1, "tffs-loader")])
def test_batches_are_pinned_for_this_ranks_gpu_if_there_is_one(spy, monkeypatch, workers, thread):
    dataset = IndexedDataset(spy.put("a", b"1\n2\n"))
    options = {"transform": lambda line: {"x": int(line)}, "collate_fn": default_collate}
    loader = Loader(dataset, batch_size=2, num_workers=workers, pin_memory=True, **options)
    assert [batch["x"].tolist() for batch in loader] == [[1, 2]]

    chosen = threading.local()
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cuda"),
        current_device_index=lambda: 3,
        set_device_index=partial(setattr, chosen, "device"),
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda _: (chosen.device, threading.current_thread().name)
    )
    assert list(loader) == [{"x": (3, thread)}]


def parquet_of(rows, **options):
    data = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data, **options)
    return data.getvalue().to_pybytes()


ROWS = [
    {"id": n, "image": noise(1000, n), "box": {"x": n / 2, "tags": ["a"] * (n % 3)}, "note": None}
    for n in range(600)
]


@pytest.mark.parametrize("is_small", [True, False])
def test_parquet_rows_are_dicts_in_any_order(spy, monkeypatch, is_small):
    if not is_small:
        monkeypatch.setattr(parquet, "_SMALL_COLUMN", 0)
        monkeypatch.setattr(plan, "WINDOW", 400_000)
        monkeypatch.setattr(windows, "_LARGEST_RUN", 40_000)
    size = 0
    for name, rows in [("a.parquet", ROWS[:250]), ("b.parquet", []), ("c", ROWS[250:])]:
        spy.put(name, data := parquet_of(rows, row_group_size=100))
        size += len(data)
    dataset = IndexedDataset(f"{spy.url}/*")
    spy.reads.clear()
    rows = [row for batch in Loader(dataset, batch_size=32, shuffle=True) for row in batch]
    assert rows != ROWS == sorted(rows, key=lambda row: row["id"])
    assert sum(length for *_, length in spy.reads) <= 1.1 * size
    assert list(pickle.loads(pickle.dumps(dataset))) == ROWS
    assert dataset[-1] == ROWS[-1]
    batches = DataLoader(dataset, 3, sampler=[420, 7, 8], collate_fn=list, num_workers=1)
    assert list(batches) == [[ROWS[420], ROWS[7], ROWS[8]]]


def test_a_state_of_version_1_resumes_on_parquet_in_the_very_same_order():
    saved = json.loads((SAVED / "state-v1-parquet.json").read_text())
    assert digest_of_rest(IndexedDataset(SAVED / "rows.parquet"), saved["state"]) == saved["rest"]


def test_only_the_chosen_columns_are_fetched(spy):
    path = spy.put("a.parquet", data := parquet_of(ROWS, row_group_size=50))
    dataset = IndexedDataset(path, columns=["box", "id"])
    assert list(dataset) == [{"box": row["box"], "id": row["id"]} for row in ROWS]
    assert sum(length for *_, length in spy.reads) < len(data) / 5
    with pytest.raises(ValueError, match=r"no column 'label'. It has .'id', 'image'"):
        IndexedDataset(path, columns=["id", "label"])


def test_a_damaged_row_group_is_skipped_but_a_failed_request_is_not(spy):
    data = parquet_of(ROWS, row_group_size=200, write_page_checksum=True, compression="none")
    with pytest.raises(tffs.CorruptFileError, match="cut short"):
        IndexedDataset(spy.put("cut.parquet", data[:-100]))
    path = spy.put("a.parquet", data.replace(ROWS[250]["image"], bytes(1000)))
    dataset = IndexedDataset(path)
    with pytest.raises(tffs.CorruptFileError, match=r"Row group 1 is damaged.*offset \d+.*a\.parq"):
        dataset[250]
    loader = Loader(dataset, batch_size=600, skip_damaged=True)
    assert list(loader) == [ROWS[:200] + ROWS[400:]] and loader.skipped == 200
    spy.delete("a.parquet")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tffs.FileChangedError):
        patch.setattr(parquet, "_SMALL_COLUMN", 0)
        list(loader)
