"""A sample's random numbers depend on the seed, the epoch and the sample, and on nothing else."""

import pickle
import random
from itertools import islice

import numpy
import pytest

from tffs.datasets import IndexedDataset, Loader, Mixture

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

LINES = b"".join(b"%d\n" % n for n in range(24))


def augment(sample):
    return sample, random.gauss(0, 1), numpy.random.normal()


def samples_of(*loaders):
    return sorted(sample for loader in loaders for batch in loader for sample in batch)


@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_ranks_restarts_and_moved_files_change_no_sample(spy, shuffle):
    here, there = (IndexedDataset(spy.put(f"{folder}/a", LINES)) for folder in ("here", "there"))

    def make(dataset=here, **options):
        mixture = Mixture([dataset], weights=[1], length=60)
        return Loader(mixture, shuffle=shuffle, transform=augment, **{"batch_size": 4, **options})

    expected = samples_of(unbroken := make())
    before = list(islice(first := make(num_workers=2), 3))
    later = [make(there, batch_size=5, rank=rank, world_size=2) for rank in range(2)]
    for loader in later:
        loader.load_state_dict(first.state_dict())
    assert samples_of(before, *later) == expected

    # Each repeat of a sample differs too, as does another epoch and another seed.
    everything = expected + samples_of(unbroken, make(seed=1))
    assert len({number for _, *numbers in everything for number in numbers}) == 2 * 3 * 60


def test_collate_fn_draws_anew_for_each_batch_and_alike_after_a_restart(spy):
    dataset = IndexedDataset(spy.put("a", LINES))
    options = {"batch_size": 4, "shuffle": True, "collate_fn": augment}
    expected = list(Loader(dataset, **options))
    before = list(islice(first := Loader(dataset, num_workers=2, **options), 3))
    (resumed := Loader(dataset, **options)).load_state_dict(first.state_dict())
    assert before + list(resumed) == expected
    assert len({number for _, *numbers in expected for number in numbers}) == 12


def test_the_generators_of_the_loop_are_left_as_they_were_even_by_an_error(spy):
    def states():
        return random.getstate(), pickle.dumps(numpy.random.get_state())

    dataset = IndexedDataset(spy.put("a", b"1\n2\n0\n"))
    with pytest.raises(ZeroDivisionError):
        augment(None)  # Each generator keeps the second of a pair of normal numbers.
        before = states()
        for _ in Loader(dataset, batch_size=1, transform=lambda line: augment(1 / int(line))):
            assert states() == before
            augment(None)
            before = states()
    assert states() == before
