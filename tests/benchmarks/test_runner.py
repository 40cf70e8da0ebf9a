from types import SimpleNamespace

import pytest

from benchmarks import runner
from benchmarks.row import Row
from benchmarks.samples import Sample
from benchmarks.targets import Within


@pytest.mark.parametrize(("seconds", "runs"), [(0.5, 3), (0.9, 9), (1.1, 9), (2, 3)])
def test_a_close_call_on_either_side_gives_every_contender_more_runs(monkeypatch, seconds, runs):
    times = {"tffs": seconds, "quick": 1, "slow": 5}
    row = Row("A row", lambda venue: None, lambda *_: True, [Within(1, ["quick", "slow"])])
    monkeypatch.setattr(runner, "load_row", lambda name: row)
    monkeypatch.setattr(runner, "_run_once", lambda _, name, *where: Sample(times[name], 0, 0, 0))
    result = runner.run_row("row", list(times), SimpleNamespace(link_name="distant"), 3)
    assert [len(samples) for samples in result.samples.values()] == [runs] * 3


def test_every_contender_meets_the_same_seeds(monkeypatch):
    runs = []
    monkeypatch.setattr(runner, "load_row", lambda name: Row("A row", id, id, []))
    monkeypatch.setattr(
        runner,
        "_run_once",
        lambda _, name, venue, seed: runs.append((name, seed)) or Sample(1, 0, 0, 0),
    )
    runner.run_row("row", ["a", "b"], SimpleNamespace(link_name="rough"), 2)
    assert runs == [("a", 1), ("b", 1), ("a", 2), ("b", 2)]
