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
        lambda _, name, venue, seed, baseline: runs.append((name, seed)) or Sample(1, 0, 0, 0),
    )
    runner.run_row("row", ["a", "b"], SimpleNamespace(link_name="rough"), 2)
    assert runs == [("a", 1), ("b", 1), ("a", 2), ("b", 2)]


@pytest.mark.parametrize(("seconds", "status"), [(1.05, "met"), (1.2, "MISSED")])
def test_tffs_takes_turns_with_a_baseline_and_is_judged_by_it(
    monkeypatch, tmp_path, seconds, status
):
    times = {"tffs": seconds, "tffs@baseline": 1, "peer": 1}
    monkeypatch.setattr(runner, "load_row", lambda name: Row("A row", id, id, []))
    monkeypatch.setattr(runner, "_run_once", lambda _, name, *where: Sample(times[name], 0, 0, 0))
    venue = SimpleNamespace(link_name="distant")
    result = runner.run_row("row", ["tffs", "peer"], venue, 1, baseline=tmp_path)
    assert list(result.samples) == list(times)
    assert [verdict.status for verdict in result.verdicts] == [status]
