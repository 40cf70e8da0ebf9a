import random

import pytest

from tffs.cache.names import FileKey
from tffs.cache.simulator import accesses_of, replay
from tffs.cache.traces import Read, load_trace

FILE = FileKey(("", "f"), "1", 1000)


def test_a_recorded_trace_replays_to_the_traffic_that_the_program_had(make_fs, spy, tmp_path):
    fs = make_fs(trace_file=tmp_path / "trace", block_size=100, memory_cache_size=10_000)
    path = spy.put("f", bytes(50_000))
    fs.stat(path)
    for block in random.Random(0).choices(range(500), [1 / n for n in range(1, 501)], k=1500):
        fs.read_bytes(path, block * 100, 30)
    outcome = replay(accesses_of(load_trace(tmp_path / "trace"), 100), 10_000, "tffs")
    assert outcome.bytes_fetched == pytest.approx(fs.metrics()["bytes_fetched"], rel=0.01)


def test_the_reference_policies_give_the_textbook_counts():
    pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]
    accesses = accesses_of([Read(FILE, page * 10, 1) for page in pages], 10)
    # Belady's 9, less one since a block that is needed last need not be kept at all.
    assert [replay(accesses, 30, name).bytes_fetched for name in ("LRU", "optimum")] == [120, 80]


def test_small_reads_in_order_are_one_use_of_each_block():
    accesses = accesses_of([Read(FILE, offset, 8) for offset in range(0, 1000, 8)], 100)
    assert replay(accesses, 1000, "tffs") == (0, 1000)


def test_a_model_is_admitted_at_once_and_other_bulk_reads_are_not():
    old = Read(FILE._replace(version="old"), 0, 1000)
    for bulk, fetched in {"model": 1500, "other": 2000}.items():
        accesses = accesses_of([old, *[Read(FILE, 0, 500, bulk)] * 2], 10)
        assert replay(accesses, 1000, "tffs").bytes_fetched == fetched


def test_bytes_hit_however_later_reads_are_cut():
    epochs = [(0, 250), (250, 750), (0, 130), (130, 540), (670, 330)]
    reads = [Read(FILE, offset, length, "samples") for offset, length in epochs]
    accesses = accesses_of([*reads, Read(FILE, 210, 1)], 100)
    assert replay(accesses, 2000, "tffs").bytes_fetched == 1000
