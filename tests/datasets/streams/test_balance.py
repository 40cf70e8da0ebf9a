import sys
from types import SimpleNamespace

import pytest

from tests.support.shards import put_lines
from tffs.datasets import LineDataset


@pytest.fixture
def counts_on_two_ranks(put, tmp_path, monkeypatch):
    """Each rank's samples, or its error, for files of so many lines of such a width."""

    def count(files, **options):
        for number, (lines, width) in enumerate(files):
            put(str(number), (b"x" * width + b"\n") * lines)
        datasets, results = [LineDataset(f"{tmp_path}/*", **options) for _ in range(2)], []
        for rank, dataset in enumerate(datasets):
            monkeypatch.setattr("tffs.datasets.pytorch.distributed_rank", lambda r=rank: (r, 2))
            monkeypatch.setattr("tffs.datasets.pytorch.check_ranks_agree", lambda *facts: None)
            seen = []
            try:
                seen.extend(dataset)
                results.append(len(seen))
            except ValueError as error:
                results.append((len(seen), str(error)))
        return results

    return count


@pytest.mark.parametrize(
    "files",
    [
        [(6, 1)] * 4,
        [(6, 7), (6, 8), (6, 9), (6, 7), (0, 1)],
        [(12, 1), (4, 1), (4, 1), (4, 1)],
        [(24, 1)],
    ],
)
def test_equal_shares_need_no_samples_per_rank(counts_on_two_ranks, files):
    assert counts_on_two_ranks(files) == [12, 12]


@pytest.mark.parametrize(
    "files",
    [[(6, 1)] * 3, [(6, 1), (9, 1)], [(6, 1), (4, 9)], [(6, 1)] * 3 + [(2, 1)], [(7, 1)]],
)
def test_unequal_shares_are_refused_before_a_rank_is_left_alone(counts_on_two_ranks, files):
    results = counts_on_two_ranks(files)
    given, message = min(result for result in results if isinstance(result, tuple))
    assert all(name in message for name in ("samples_per_rank", "Loader", "rank and world_size"))
    assert all(given <= result for result in results if isinstance(result, int))


def test_unequal_shares_serve_evaluation(counts_on_two_ranks, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(is_grad_enabled=lambda: False))
    assert counts_on_two_ranks([(6, 1)] * 3) == [12, 6]


def test_samples_per_rank_evens_unequal_shares(counts_on_two_ranks):
    assert counts_on_two_ranks([(6, 1)] * 3, samples_per_rank=9) == [9, 9]


def test_a_worker_does_not_repeat_many_samples_while_others_leave_out_many(
    put, tmp_path, become_worker
):
    put_lines(put, [100, 200, 300, 400])
    become_worker(0, 4)
    with pytest.raises(ValueError, match=r"repeat about 200 .* fewer workers"):
        list(LineDataset(f"{tmp_path}/*", samples_per_rank=1000))
    for samples in (400, 1600):
        assert len(list(LineDataset(f"{tmp_path}/*", samples_per_rank=samples))) == samples // 4
