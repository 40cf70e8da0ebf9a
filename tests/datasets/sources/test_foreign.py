"""A Loader takes any dataset that has a length and items."""

from itertools import chain, islice, pairwise

import pytest

from tffs.datasets import Loader, Mixture


def test_a_list_is_shuffled_sample_by_sample_and_anew_in_each_epoch():
    loader = Loader(list(range(5000)), batch_size=500, shuffle=True, rank=0, world_size=2)
    first, second = list(chain(*loader)), list(chain(*loader))
    assert sum(abs(a - b) < 16 for a, b in pairwise(first)) < 50
    assert 1100 < len(set(first) & set(second)) < 1400


def test_it_resumes_at_another_world_size_and_reads_only_what_it_hands_out():
    class Counted:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            calls.append(index)
            return index

    calls = []
    seen = list(chain(*islice(first := Loader(Counted(), batch_size=7, shuffle=True), 3)))
    for rank in range(3):
        resumed = Loader(Counted(), batch_size=5, shuffle=True, rank=rank, world_size=3)
        resumed.load_state_dict(first.state_dict())
        seen += chain(*resumed)
    assert sorted(seen) == sorted(calls) == list(range(100))
    with pytest.raises(ValueError, match="another dataset"):
        Loader(range(101), batch_size=7, shuffle=True).load_state_dict(first.state_dict())


def test_a_mixture_takes_lists():
    mixture = Mixture([["a"] * 9, ["b"]], weights=[3, 1], length=8)
    assert [batch.count("b") for batch in Loader(mixture, batch_size=4, shuffle=True)] == [1, 1]


def test_a_list_that_grew_is_refused():
    loader = Loader(samples := [1, 2], batch_size=1)
    samples.append(3)
    with pytest.raises(ValueError, match="had 2 samples, and has 3"):
        list(loader)


@pytest.mark.parametrize(
    ("dataset", "match"),
    [("s3://b/*.tar", "IndexedDataset"), ({"train": [1]}, r"\['train'\]"), ({1}, "not set")],
)
def test_what_only_looks_like_a_dataset_is_refused(dataset, match):
    with pytest.raises(TypeError, match=match):
        Loader(dataset, batch_size=1)
