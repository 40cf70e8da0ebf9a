import json

import pytest

from tffs.datasets import Loader, TokenDataset

SIZE = 1 << 20


@pytest.fixture
def trace(make_fs, spy, tmp_path):
    """Three epochs of a Loader."""
    fs, path = make_fs(trace_file=tmp_path / "trace"), spy.put("a.bin", bytes(SIZE))
    dataset = TokenDataset(path, length=512, dtype="uint16", fs=fs)
    loader = Loader(dataset, batch_size=64, shuffle=True)
    for _ in range(3):
        list(loader)
    return tmp_path / "trace"


def test_a_loaders_trace_shows_what_each_size_saves(run, trace):
    output = run("cache", "simulate", trace, "--size", "512KiB", "--size", "2MiB", "--json").output
    fetched = {(r["size"], r["policy"]): r["bytes_fetched"] / SIZE for r in json.loads(output)}
    half = [fetched[SIZE // 2, policy] for policy in ("optimum", "tffs", "LRU")]
    assert half[0] <= half[1] <= 2.15 < 2.5 < half[2]
    assert fetched[2 * SIZE, "tffs"] == pytest.approx(1, abs=0.01)


def test_the_default_sizes_reach_one_that_holds_everything(run, trace):
    rows = [line.split() for line in run("cache", "simulate", trace).lines if "%" in line]
    assert len(rows) == 7
    assert rows[-1][3:5] == ["1.0", "MiB"]


def test_a_trace_without_the_reads_asked_for_is_an_error(run, trace, tmp_path):
    assert "only by" in run("cache", "simulate", trace, "--process", 0, status=1).errors
    (tmp_path / "empty").touch()
    assert "empty has no reads" in run("cache", "simulate", "empty", status=1).errors
    assert "absent" in run("cache", "simulate", "absent", status=1).errors
