"""A dataset or a loader that is pickled behaves in its new process as it would have here."""

import pickle

import pytest

import tffs
from tests.support.shards import put_lines, tar_of, tfrecord_of
from tffs.datasets import (
    FileDataset,
    IndexedDataset,
    LineDataset,
    Loader,
    Mixture,
    TarDataset,
    TFRecordDataset,
    TokenDataset,
)

SHARE = {"shuffle": True, "seed": 3, "rank": 1, "world_size": 2}

DATASETS = {
    "records": lambda url: TFRecordDataset(f"{url}/*.tfrecord", **SHARE),
    "tar": lambda url: TarDataset(f"{url}/*.tar", samples_per_rank=8, **SHARE),
    "lines": lambda url: LineDataset(f"{url}/*.txt", encoding="latin-1", **SHARE),
    "files": lambda url: FileDataset(f"{url}/*", **SHARE),
    "indexed": lambda url: IndexedDataset(f"{url}/*.tar"),
    "tokens": lambda url: TokenDataset(f"{url}/*.txt", length=4, dtype="uint8"),
    "mixture": lambda url: Mixture(
        [IndexedDataset(f"{url}/*.tfrecord"), FileDataset(f"{url}/*.txt")], weights=[2, 1]
    ),
    "part": lambda url: IndexedDataset(f"{url}/*.tar").split(0.25)[1],
    "sum": lambda url: IndexedDataset(f"{url}/*.tar")[::-2] + FileDataset(f"{url}/*.txt") + [1],
    "loader": lambda url: Loader(IndexedDataset(f"{url}/*.tar"), batch_size=3, **SHARE),
}


def copy_of(value):
    return pickle.loads(pickle.dumps(value))


def fill(spy, mark):
    for name in "ab":
        keys = [f"{name}{number}" for number in range(8)]
        spy.put(f"{name}.tfrecord", tfrecord_of(key.encode() + mark for key in keys))
        spy.put(f"{name}.tar", tar_of([(f"{key}.x", mark) for key in keys]))
        spy.put(f"{name}.txt", b"".join(key.encode() + mark + b"\n" for key in keys))


@pytest.mark.parametrize("name", DATASETS)
def test_a_copy_gives_the_same_share_in_the_same_order(spy, name):
    fill(spy, b"\xe9")
    dataset = DATASETS[name](spy.url)
    copy = copy_of(copy_of(dataset))
    assert type(copy) is type(dataset)
    assert list(map(repr, copy)) == list(map(repr, dataset)) != []


@pytest.mark.parametrize("name", DATASETS)
def test_a_copy_keeps_the_pinned_versions(spy, name):
    fill(spy, b"1")
    pickled = pickle.dumps(DATASETS[name](spy.url))
    fill(spy, b"2")
    with pytest.raises(tffs.FileChangedError):
        list(pickle.loads(pickled))


@pytest.mark.parametrize(
    "make",
    [
        lambda pattern: LineDataset(pattern, shuffle=True),
        lambda pattern: Loader(IndexedDataset(pattern), batch_size=2, shuffle=True),
    ],
)
def test_a_copy_keeps_a_loaded_state(spy, make):
    put_lines(spy.put, [5, 5])
    first, resumed = make(f"{spy.url}/*"), make(f"{spy.url}/*")
    rest = iter(first)
    next(rest)
    resumed.load_state_dict(first.state_dict())
    assert list(copy_of(resumed)) == list(rest) != []
