"""A Loader takes torch's Subset and ConcatDataset, and the datasets of other libraries."""

from itertools import chain

import datasets
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, random_split

from tffs.datasets import Loader, TokenDataset


def halves(dataset, seed):
    return random_split(dataset, [0.9, 0.1], torch.Generator().manual_seed(seed))


def test_torchs_wrappers_of_ours_keep_their_samples_and_the_large_requests(spy):
    data = torch.arange(1000, dtype=torch.int32).repeat_interleave(1024).numpy().tobytes()
    tokens = TokenDataset(spy.put("a.bin", data), length=1024, dtype="int32")
    train, held = halves(tokens, 0)
    both = ConcatDataset([held, Subset(train, torch.arange(-800, 0)), [[-1]]])
    for dataset, expected in (
        (train, train.indices),
        (both, [*held.indices, *train.indices[-800:], -1]),
    ):
        for shuffle in False, True:
            spy.reads.clear()
            loader = Loader(dataset, batch_size=64, shuffle=shuffle)
            found = [sample[0] for sample in chain(*loader)]
            assert sorted(found) == sorted(expected) and (found == expected) != shuffle
            assert len(spy.reads) <= len(dataset) / 5
    state = Loader(train, batch_size=1, shuffle=True).state_dict()
    Loader(halves(tokens, 0)[0], batch_size=1, shuffle=True).load_state_dict(state)
    with pytest.raises(ValueError, match="another dataset"):
        Loader(halves(tokens, 1)[0], batch_size=1, shuffle=True).load_state_dict(state)


def test_a_hugging_face_dataset_is_read_in_the_workers():
    theirs = datasets.Dataset.from_dict({"n": range(50)}).with_transform(
        lambda batch: {**batch, "worker": [torch.utils.data.get_worker_info().id]}
    )
    train, _ = halves(theirs, 0)
    rows = list(chain(*Loader(train, batch_size=8, shuffle=True, num_workers=2)))
    assert sorted(row["n"] for row in rows) == sorted(train.indices)
    assert {row["worker"] for row in rows} == {0, 1}


def test_a_stream_with_a_length_is_refused():
    stream = type("Stream", (IterableDataset,), {"__len__": lambda self: 0, "__iter__": None})()
    with pytest.raises(TypeError, match="not Stream"):
        Loader(stream, batch_size=1)
