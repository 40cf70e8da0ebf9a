import json
from itertools import islice
from pathlib import Path

import pytest

from tests.support.shards import put_lines
from tests.support.web import WebServer
from tffs.datasets import LineDataset

SAVED = Path(__file__).parents[2] / "fixtures" / "records" / "state-v1.json"


@pytest.fixture
def make(put, tmp_path):
    put_lines(put, [4, 0, 7, 1, 5, 3])
    return lambda **options: LineDataset(f"{tmp_path}/*", **options)


def state_after(dataset, count):
    assert len(list(islice(dataset, count))) == count
    return json.loads(json.dumps(dataset.state_dict()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "shuffle_buffer": 0},
        {"shuffle": True, "shuffle_buffer": 3},
        {"shuffle": True},
        {"shuffle": True, "shuffle_buffer": 3, "rank": 5, "world_size": 8},
        {"samples_per_rank": 9},
        {"shuffle": True, "shuffle_buffer": 4, "samples_per_rank": 45},
    ],
    ids=str,
)
def test_resuming_at_any_sample_gives_exactly_the_rest(make, options):
    dataset = make(**options)
    dataset.set_epoch(3)
    whole = list(dataset)
    for count in range(len(whole) + 1):
        resumed = make(**options)
        dataset.set_epoch(3)
        resumed.load_state_dict(state_after(dataset, count))
        assert list(resumed) == whole[count:]

    dataset.set_epoch(3)
    state, chained = state_after(dataset, 0), []
    for _ in whole:
        resumed.load_state_dict(state)
        chained.append(next(iter(resumed)))
        state = resumed.state_dict()
    assert chained == whole


def test_a_state_of_version_1_resumes_as_it_did_when_it_was_saved(make):
    saved = json.loads(SAVED.read_text())
    dataset = make(shuffle=True, shuffle_buffer=3, seed=5)
    dataset.load_state_dict(saved["state"])
    assert list(dataset) == saved["rest"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_does_not_fetch_the_files_that_are_done(spy, make_fs, shuffle):
    put_lines(spy.put, [50] * 10)
    first, second = (
        LineDataset(f"{spy.url}/*", fs=make_fs(), shuffle=shuffle, shuffle_buffer=4) for _ in "ab"
    )
    samples = iter(first)
    list(islice(samples, 440))
    second.load_state_dict(first.state_dict())
    rest = list(samples)
    spy.reads.clear()
    assert list(second) == rest
    assert len(spy.reads) == 2


def test_a_loaded_state_serves_one_iteration_of_its_own_epoch(make):
    dataset = make()
    state = state_after(dataset, 15)
    dataset.load_state_dict(state)
    dataset.set_epoch(0)
    assert dataset.state_dict() == state
    assert [len(list(dataset)) for _ in range(2)] == [5, 20]
    dataset.load_state_dict(state)
    dataset.set_epoch(1)
    assert (dataset.state_dict()["epoch"], dataset.state_dict()["yielded"]) == (1, 0)
    assert len(list(dataset)) == 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"world_size": 2}, "world_size=2, not 1"),
        ({"seed": 9}, "seed=9, not 0"),
        ({"files": "0"}, "other names or sizes"),
        ({"version": 2}, "Upgrade"),
        ({"yielded": -1}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(make, change, cause):
    with pytest.raises(ValueError, match=cause):
        make().load_state_dict(state_after(make(), 3) | change)


def test_a_worker_refuses_a_state_of_the_main_process(make, become_worker):
    dataset = make()
    dataset.load_state_dict(state_after(dataset, 3))
    become_worker(0, 1)
    with pytest.raises(ValueError, match="num_workers=0, not 1"):
        iter(dataset)


def test_a_state_outlives_the_signatures_of_its_urls():
    with WebServer() as web:
        before, after = (
            LineDataset([web.put(f"a.jsonl?signature={text}", b"1\n\n2\n")]) for text in ("a", "/")
        )
        assert next(iter(before)) == "1"
        after.load_state_dict(before.state_dict())
        assert list(after) == ["2"]
