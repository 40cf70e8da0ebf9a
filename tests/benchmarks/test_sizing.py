from pathlib import Path

import pytest

from benchmarks.sizing import traces
from benchmarks.sizing.policies import replay
from benchmarks.sizing.traces import KIB, MIB, Read
from tffs.cache.blocks import FileKey

FIXTURE = Path(__file__).parents[1] / "fixtures" / "trace-v1.jsonl"


def test_a_recorded_trace_replays_to_the_traffic_that_the_program_had(make_fs, spy, tmp_path):
    fs = make_fs(trace_file=tmp_path / "trace", block_size=4096, memory_cache_size=16384)
    path = spy.put("f", bytes(100_000))
    fs.stat(path)
    with fs.open(path, "rb") as file:
        for block in (2, 8, 2, 14, 20, 5, 11, 8, 2, 2):
            file.seek(block * 4096)
            file.read(3000)
    reads = traces.load(tmp_path / "trace")
    assert len(reads) == 10
    assert replay(reads, 16384, 4096)["tffs"].bytes_fetched == fs.metrics()["bytes_fetched"]


def test_a_trace_of_format_1_still_reads():
    file = FileKey(("", "s3://bucket/é"), "etag", 100)
    assert traces.load(FIXTURE) == [Read(file, 0, 10), Read(file, 20, 5), Read(file, 0, 100, True)]
    assert traces.load(FIXTURE, process=8) == [Read(file, 99, 1)]


@pytest.mark.parametrize("text", ["<html>\n", '{"format": "tffs-trace", "version": 3}\n', "[]\n"])
def test_another_kind_of_file_is_named(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match="trace, line 1: not a tffs trace"):
        traces.load(tmp_path / "trace")


def test_the_reference_policies_give_the_textbook_counts():
    file = FileKey(("", "f"), "1", 8 * KIB)
    pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]
    outcomes = replay([Read(file, page * KIB, 1) for page in pages], 3 * KIB, KIB)
    faults = {name: outcome.bytes_fetched // KIB for name, outcome in outcomes.items()}
    # Belady's 9, less one since a block that is needed last need not be kept at all.
    assert faults.items() >= {"LRU": 12, "least recently added": 15, "Belady's optimum": 8}.items()


def test_the_default_policy_keeps_up_with_lru_on_zipf():
    outcomes = replay(traces.zipf()[:20_000], 128 * MIB, 256 * KIB)
    assert outcomes["tffs"].hit_ratio >= outcomes["LRU"].hit_ratio - 0.02 > 0.3


def test_the_default_policy_keeps_a_hot_set_that_lru_loses_to_a_scan():
    outcomes = replay(traces.hot_set_under_scan()[:12_000], 64 * MIB, 256 * KIB)
    assert outcomes["tffs"].hit_ratio > 5 * outcomes["LRU"].hit_ratio
