import gzip
import os
import pickle
import tarfile
import threading
import time
import tracemalloc

import psutil
import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.shards import put_lines, tar_of, tfrecord_of
from tffs.datasets import (
    FileDataset,
    LineDataset,
    TarDataset,
    TFRecordDataset,
    TFRecordWriter,
    parse_example,
)


@pytest.mark.parametrize("compression", [None, "GZIP", "zlib"])
def test_written_records_read_back_from_s3(bucket, make_fs, compression):
    fs, url = make_fs(options=bucket.options()), f"{bucket.url}/a.tfrecord"
    with TFRecordWriter(url, compression=compression, fs=fs) as writer:
        writer.write({"label": 3})
        writer.write(memoryview(noise(700_000)))
    example, raw = TFRecordDataset(f"{bucket.url}/*", fs=fs)
    assert (parse_example(example)["label"].tolist(), raw) == ([3], noise(700_000))
    assert (bucket.get("a.tfrecord") == tfrecord_of([example, raw])) == (compression is None)


def test_a_writer_publishes_only_on_a_clean_close(tmp_path):
    with pytest.raises(TypeError), TFRecordWriter(tmp_path / "a", compression="GZIP") as writer:
        writer.write(b"fine")
        writer.write("text")
    with TFRecordWriter(tmp_path / "b", compression="GZIP") as writer:
        writer.discard()
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    with pytest.raises(ValueError, match="SNAPPY"):
        TFRecordWriter(tmp_path / "c", compression="SNAPPY")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("kind", "data", "offset"),
    [
        (TFRecordDataset, tfrecord_of([b"a", b"b"])[:-1], 17),
        (TarDataset, tar_of([("a.txt", b"a"), ("b.txt", b"b")])[:2048], 2048),
        (TarDataset, b"", 0),
        (LineDataset, gzip.compress(b"a\n" * 99)[:20], 20),
    ],
    ids=["tfrecord", "tar", "empty tar", "gzip"],
)
def test_a_cut_file_is_an_error_with_its_name_and_offset(spy, kind, data, offset):
    path = spy.put("shard", data)
    with pytest.raises(tffs.CorruptFileError, match=rf"offset {offset}\)") as caught:
        list(kind(path))
    assert pickle.loads(pickle.dumps(caught.value)).filename == path


@pytest.mark.parametrize(
    ("name", "lines"),
    [("a.txt", ["1", "", " ", "2", ""])]
    + [(name, ["1", "2"]) for name in ("a.jsonl", "a.JSON.gz", "a.jsonl.zst", "a.ndjson.xz")],
)
def test_blank_lines_are_samples_of_text_but_not_of_json_lines(spy, name, lines):
    assert list(LineDataset(spy.put(name, gzip.compress(b"1\n\n \r\n2\n\n")))) == lines


def test_an_unsupported_compression_is_an_error_with_the_files_name(spy):
    with pytest.raises(tffs.UnsupportedError, match=r"zip.*a\.zip"):
        list(LineDataset(spy.put("a.zip", b"PK\x03\x04")))


@pytest.mark.parametrize("kind", [LineDataset, FileDataset])
def test_a_file_costs_one_request_and_a_later_epoch_none(spy, make_fs, clock, kind):
    put_lines(spy.put, [5] * 100)
    dataset = kind(f"{spy.url}/*", fs=make_fs())
    first = list(dataset)
    assert len(spy.requests) == 1 + 100
    clock.tick(3600)
    assert list(dataset) == first
    assert len(spy.requests) == 1 + 100


@pytest.mark.parametrize("memory", [0, "300KiB", "2MiB"])
def test_files_larger_than_the_memory_budget_are_read(spy, make_fs, memory):
    records = [noise(400_000, seed) for seed in range(8)]
    paths = [spy.put(name, tfrecord_of(records)) for name in "ab"]
    assert list(TFRecordDataset(paths, fs=make_fs(memory_cache_size=memory))) == records * 2


def test_the_next_file_is_fetched_while_this_one_is_consumed(spy):
    put_lines(spy.put, [5, 5])
    asked = threading.Event()
    spy.before = lambda operation, path: path.endswith("001.txt") and asked.set()
    samples = iter(LineDataset(f"{spy.url}/*"))
    assert next(samples) == "000-0000"
    assert asked.wait(30)


def test_an_error_in_a_later_file_waits_for_its_turn(spy):
    lines = put_lines(spy.put, [5, 5])
    dataset, seen = LineDataset(f"{spy.url}/*"), []
    spy.delete("001.txt")
    with pytest.raises(tffs.FileChangedError):
        seen.extend(dataset)
    assert seen == lines[:5]


def test_leaving_early_stops_the_requests_that_have_not_begun(spy, make_fs, capfd):
    put_lines(spy.put, [5] * 200)
    fs = make_fs()
    fs._core.tasks.pool.max_threads = 1
    dataset = LineDataset(f"{spy.url}/*", fs=fs)
    release = threading.Event()
    spy.before = lambda operation, path: path.endswith("000.txt") or release.wait(30)
    for _ in dataset:
        break
    release.set()
    last = fs._core.tasks.pool.submit(time.time)  # The one thread reaches this after all the rest.
    assert last.wait(30)
    assert len(spy.reads) <= 2
    assert capfd.readouterr() == ("", "")


def test_leaving_early_closes_a_local_file(put, tmp_path):
    put_lines(put, [500] * 3)
    dataset = LineDataset(f"{tmp_path}/*", shuffle=True, shuffle_buffer=2)

    def open_here():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    for _ in dataset:
        assert open_here() == 1
        break
    assert open_here() == 0


def test_a_file_dataset_indexes_like_a_list(spy):
    items = [(spy.put(name, data), data) for name, data in [("a", b"1"), ("b", b""), ("c", b"3")]]
    dataset = FileDataset(f"{spy.url}/*")
    assert (len(dataset), dataset[-1], list(dataset)) == (3, items[2], items)
    with pytest.raises(IndexError):
        dataset[3]


def test_a_batch_is_fetched_in_parallel(spy):
    paths = [spy.put(str(index), bytes([index])) for index in range(8)]
    dataset = FileDataset(paths)
    together = threading.Barrier(8, timeout=30)
    spy.before = lambda operation, path: together.wait()
    order = [7, 0, 3, 3, 1, 2, 6, 5, 4]
    assert dataset.__getitems__(order) == [(paths[index], bytes([index])) for index in order]


def test_a_file_dataset_can_shuffle_and_split_without_a_sampler(spy):
    paths = [spy.put(f"{index:02}", b"x") for index in range(21)]
    ranks = [FileDataset(paths, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    first, second = ([path for path, _ in share] for share in ranks)
    assert sorted(first + second) == paths
    assert first != paths[::2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_worker_leaves_finished_files_to_the_disk_tier(
    spy, make_fs, tmp_path, become_worker, workers
):
    lines = put_lines(spy.put, [500] * 3)
    fs = make_fs(disk_cache_dir=tmp_path)
    dataset = LineDataset(f"{spy.url}/*", fs=fs)
    become_worker(0, workers)
    assert list(dataset) == list(dataset) == lines
    assert len(spy.reads) == 3
    assert (fs.metrics()["bytes_cached"] == 0) == bool(workers)


def test_links_in_a_remote_shard_cost_no_request_each(spy, make_fs):
    members = [("00.cls", b"7")]
    for index in range(1, 50):
        members.append(link := tarfile.TarInfo(f"{index:02}.cls"))
        link.type, link.linkname = tarfile.LNKTYPE, "00.cls"
    path = spy.put("a.tgz", gzip.compress(tar_of(members)))
    dataset = TarDataset(path, fs=make_fs(memory_cache_size=0))
    assert [sample["cls"] for sample in dataset] == [b"7"] * 50
    assert len(spy.reads) == 3


def test_a_file_dataset_keeps_under_400_bytes_a_file(spy, make_fs):
    for index in range(5000):
        spy.put(f"n01440764_{index:05}.JPEG", b"")
    fs = make_fs()
    FileDataset(f"{spy.url}/n01440764_0000*", fs=fs)  # What is made only once is made here.
    tracemalloc.start()
    try:
        dataset = FileDataset(f"{spy.url}/*.JPEG", fs=fs, shuffle=True)
        assert tracemalloc.get_traced_memory()[0] < 400 * len(dataset) == 400 * 5000
    finally:
        tracemalloc.stop()
