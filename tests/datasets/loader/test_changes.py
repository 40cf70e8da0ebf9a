"""A state that is loaded into another mixture."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import pytest

from tests.datasets.loader.test_resuming import SAVED, flat, saved_formats
from tffs.datasets import IndexedDataset, Loader, Mixture
from tffs.datasets.order import plan, windows


@pytest.fixture
def lines(spy):
    def make(letter, count, name=None, pack=bytes):
        data = "".join(f"{letter}{n}\n" for n in range(count)).encode()
        return IndexedDataset(spy.put(name or letter, pack(data)))

    return make


def run(dataset, state, world_size=1, steps=None, *, shuffle=True):
    """Each rank's batches, and the state after them."""
    batches, states = [], []
    for rank in range(world_size):
        options = {"shuffle": shuffle, "rank": rank, "world_size": world_size, "pad": False}
        loader = Loader(dataset, batch_size=4, **options)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)), allow_changes=True)
        batches.append(list(islice(running := iter(loader), steps)))
        states.append(loader.state_dict())
        running.close()
    return batches, states[0]


@pytest.mark.parametrize("seed", range(2))
def test_no_dataset_repeats_a_sample_while_it_has_unused_ones(lines, monkeypatch, seed):
    monkeypatch.setattr(plan, "WINDOW", 150_000)
    monkeypatch.setattr(windows, "_LARGEST_RUN", 30_000)
    sizes, choose = {"a": 23, "b": 150, "c": 400}, random.Random(seed)
    datasets = [lines("a", 23), lines("b", 150, pack=gzip.compress), lines("c", 400)]
    state, seen = None, Counter()
    for change in range(10):
        if change % 3 != 2:
            weights = [choose.randint(1, 4), choose.randint(0, 3), choose.randint(0, 5)]
            some, shares = zip(
                *choose.sample([*zip(datasets, weights, strict=True)], 3), strict=True
            )
            mixture = Mixture(some, weights=shares, length=choose.randint(100, 200))
        world_size = choose.randint(1, 3)
        whole, _ = run(mixture, state, world_size)
        first, after = run(mixture, state, world_size, choose.choice([0, 2, 5, 9, None]))
        if not after["ended"]:
            rest, _ = run(mixture, after, world_size)
            assert [a + b for a, b in zip(first, rest, strict=True)] == whole
        state = after
        seen.update(flat(first))
        for letter, size in sizes.items():
            uses = [seen[f"{letter}{n}"] for n in range(size)]
            # Ranks may be a sample apart, so one can begin a pass while another ends the last.
            assert max(uses) <= min(uses) + 1 or uses.count(min(uses)) < 4
    assert len(json.dumps(state)) < 800


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_rest_of_the_epoch_has_the_new_weights_and_no_repeats(lines, shuffle):
    a, b, c = (lines(letter, 300) for letter in "abc")
    first, state = run(a, None, 2, 5, shuffle=shuffle)
    second, state = run(Mixture([b, a], weights=[1, 1], length=200), state, 1, 10, shuffle=shuffle)
    last = Mixture([a, b, c], weights=[1, 2, 3], length=200)
    third, state = run(last, state, 3, shuffle=shuffle)
    assert Counter(sample[0] for sample in flat(third)) == {"a": 20, "b": 40, "c": 60}
    assert len(set(flat(first + second + third))) == 200 and state["epoch"] == 1
    [batches], _ = run(last, state, shuffle=shuffle)
    if shuffle:
        assert len(set(flat([*first, *second, *third, batches]))) == 400
    else:
        assert flat([batches]) == list(last)


def test_an_epoch_that_has_used_its_new_length_is_over(lines):
    a, b = lines("a", 50), lines("b", 50)
    first, state = run(Mixture([a, b], weights=[1, 1]), None, 1, 10)
    second, state = run(Mixture([a, b], weights=[1, 1], length=30), state)
    assert len(set(flat(first + second))) == 70 and state["epoch"] == 2


def test_datasets_whose_files_have_the_same_names_and_sizes_are_told_apart(lines):
    a, b = lines("a", 40, "a/part"), lines("b", 40, "b/part")
    first, state = run(Mixture([a, b], weights=[3, 1], length=40), None, 1, 5)
    second, _ = run(Mixture([b, a], weights=[1, 1], length=70), state)
    assert len(set(flat(first + second))) == 70


def test_changes_that_could_repeat_samples_are_refused(lines, tmp_path):
    a, b = lines("a", 40), lines("b", 40)
    _, state = run(Mixture([a, b], weights=[1, 1]), None, 1, 5)
    with pytest.raises(ValueError, match="pass allow_changes=True"):
        Loader(Mixture([a, b], weights=[1, 2]), batch_size=4, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="none of these datasets"):
        run(lines("c", 40), state)
    grown = Mixture([a, lines("b", 50)], weights=[1, 1])
    with pytest.raises(ValueError, match=r"/b' differ from the state's"):
        run(grown, state)
    run(grown, run(a, state, steps=0)[1])
    with pytest.raises(ValueError, match="loaded this older state"):
        run(a, json.loads((SAVED / "state-v1.json").read_text())["state"])


def test_a_state_of_version_1_takes_changes_once_it_has_been_saved_again(tmp_path):
    state = json.loads((SAVED / "state-v1-formats.json").read_text())["state"]
    mixture = saved_formats(tmp_path)
    loader = Loader(mixture, batch_size=5, shuffle=True, seed=7)
    loader.load_state_dict(state)
    state = loader.state_dict()
    unused = {each["__key__"] for batch in loader for each in batch if isinstance(each, dict)}
    tar = IndexedDataset(tmp_path / "a.tar")
    loader = Loader(
        Mixture([tar], weights=[1], length=90 + 282), batch_size=5, shuffle=True, seed=7
    )
    loader.load_state_dict(state, allow_changes=True)
    keys = [each["__key__"] for batch in loader for each in batch]
    assert len(set(keys)) == 282 and unused < set(keys)
