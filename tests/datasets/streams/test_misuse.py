"""Warnings that need no trainer. tests/interop/test_dataset_trainers.py has the others."""

import gzip
from itertools import islice

import pytest

from tests.support.shards import put_lines, tfrecord_of
from tffs.datasets import LineDataset, TFRecordDataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def dataset(put, tmp_path):
    put_lines(put, [10, 10])
    return LineDataset(f"{tmp_path}/*", shuffle=True)


@pytest.mark.parametrize("shuffle", [False, True])
def test_uneven_shards_warn_of_the_share_that_is_missed(put, tmp_path, become_worker, shuffle):
    put_lines(put, [100, 200, 300, 400])
    seen = set()
    for worker in range(4):
        become_worker(worker, 4)
        with pytest.warns(UserWarning, match="about 20% of its 1000 .* repeats about 200"):
            seen.update(LineDataset(f"{tmp_path}/*", shuffle=shuffle, samples_per_rank=1000))
    assert len(seen) == 800


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
def test_a_short_samples_per_rank_warns_without_reading_on(spy, make_fs, compress):
    path = spy.put("a", compress(tfrecord_of([bytes(984)] * 2000)))
    fs = make_fs()
    with pytest.warns(UserWarning, match="leaves out about 75%"):
        assert len(list(TFRecordDataset(path, fs=fs, samples_per_rank=500))) == 500
    assert fs.metrics()["bytes_served"] == 512 << 10


@pytest.mark.parametrize("samples", [394, 400, 406])
def test_equal_counts_of_unequal_sizes_do_not_warn(put, tmp_path, become_worker, samples):
    put("a", b"a\n" * 200)
    put("b", b"a much longer line\n" * 200)
    for worker in range(2):
        become_worker(worker, 2)
        assert len(list(LineDataset(f"{tmp_path}/*", samples_per_rank=samples))) == samples // 2


def test_an_order_warns_if_it_is_repeated_unasked(dataset):
    first = list(dataset)
    with pytest.warns(UserWarning, match="repeats the order of epoch 0.*set_epoch"):
        assert list(dataset) == first
    dataset.set_epoch(0)
    assert list(dataset) == first


def test_an_epoch_that_is_set_too_late_warns_and_leaves_the_state_true(dataset):
    samples = iter(dataset)
    dataset.set_epoch(2)
    list(islice(samples, 3))
    assert (dataset.state_dict()["epoch"], dataset.state_dict()["yielded"]) == (0, 3)
    with pytest.warns(UserWarning, match=r"set_epoch\(2\) came after"):
        list(samples)


def test_an_earlier_epoch_warns_that_it_drops_a_loaded_state(dataset):
    dataset.set_epoch(3)
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.warns(UserWarning, match=r"call set_epoch\(3\) instead"):
        dataset.set_epoch(0)
