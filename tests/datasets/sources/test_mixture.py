from collections import Counter

import pytest

from tffs.datasets import FileDataset, IndexedDataset, LineDataset, Loader, Mixture


@pytest.fixture
def lines(spy):
    def make(letter, count):
        data = "".join(f"{letter}{n}\n" for n in range(count)).encode()
        return IndexedDataset(spy.put(letter, data))

    return make


def letters(samples):
    return Counter(sample[0] for sample in samples)


def test_every_stretch_is_in_proportion(lines):
    mixture = Mixture([lines("a", 7), lines("b", 500), lines("c", 93)], weights=[5, 3, 2])
    samples = list(mixture)
    assert samples == [mixture[n] for n in range(600)]
    assert letters(samples) == {"a": 300, "b": 180, "c": 120}
    for rank in range(3):
        for batch in Loader(mixture, batch_size=20, shuffle=True, rank=rank, world_size=3):
            assert letters(batch) == {"a": 10, "b": 6, "c": 4}


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_dataset_is_used_up_before_it_is_repeated_even_across_epochs(lines, world_size):
    sizes = {"a": 12, "b": 135}
    mixture = Mixture([lines(*each) for each in sizes.items()], weights=[1, 1], length=90)
    options = {"batch_size": 1, "shuffle": True, "world_size": world_size}
    loaders = [Loader(mixture, rank=rank, **options) for rank in range(world_size)]
    steps = [step for _ in range(6) for step in zip(*loaders, strict=True)]
    for letter, size in sizes.items():
        drawn = [sample for step in steps for [sample] in step if sample[0] == letter]
        assert len(drawn) == 270
        passes = [tuple(drawn[n : n + size]) for n in range(0, 271 - size, size)]
        assert {len(set(each)) for each in passes} == {size}
        assert len(set(passes)) == len(passes)


def test_an_unshuffled_mixture_has_the_same_samples_in_every_epoch(lines):
    mixture = Mixture([lines("a", 3), lines("b", 50)], weights=[1, 1], length=20)
    loader = Loader(mixture, batch_size=20)
    assert list(loader) == list(loader) == [list(mixture)]
    loader.set_epoch(5)
    (resumed := Loader(mixture, batch_size=20)).load_state_dict(loader.state_dict())
    assert list(loader) == list(resumed) == [list(mixture)]


def test_a_data_loader_reaches_every_sample_or_is_refused(lines, become_worker):
    parts = [lines("a", 2), lines("b", 8)]
    whole, partial = (Mixture(parts, weights=[1, 1], length=length) for length in (16, 10))
    assert len(set(whole.__getitems__(range(16)))) == 10
    with pytest.raises(ValueError, match=r"only 5 of the 8 samples of .*/b'.*Loader"):
        partial.__getitems__([0])
    become_worker(0, 1)
    with pytest.raises(ValueError, match="only 5 of the 8"):
        partial[0]


def test_mixtures_nest_and_take_whole_files_and_weights_of_zero(lines, spy):
    inner = Mixture([lines("a", 3), lines("b", 3), lines("c", 50)], weights=[0.1, 0.2, 0])
    assert letters(inner) == {"a": 2, "b": 4}
    outer = Mixture([inner, FileDataset(spy.put("file", b"x"))], weights=[9, 1], length=10)
    assert letters(outer) == {"a": 3, "b": 6, f"{spy.url}/file": 1}


def test_bad_arguments_are_refused(lines, spy):
    some, none = lines("a", 5), lines("b", 0)
    for datasets, weights, message in [
        ([some, some], [1], "2 datasets, but 1 weights"),
        ([some, some], [1, -1], "0 or more"),
        ([some], [float("nan")], "0 or more"),
        ([], [], "not all 0"),
        ([some, none], [1, 1], "Dataset 1 .* no samples"),
        ([some, some], [1, 1e-6], "dataset 1 gives none"),
        ([Mixture([some, some], weights=[9, 1]), some], [1, 9], "dataset 0 gives none"),
    ]:
        with pytest.raises(ValueError, match=message):
            Mixture(datasets, weights=weights)
    with pytest.raises(TypeError, match="not LineDataset"):
        Mixture([LineDataset(f"{spy.url}/a")], weights=[1])
