"""skip_damaged tells an image that does not decode from a bug."""

import io

import numpy
import pytest
from PIL import Image

import tffs
from tests.support.filesystems import noise
from tests.support.shards import tar_of
from tffs.datasets import IndexedDataset, Loader


def encoded(kind):
    Image.frombytes("RGB", (32, 32), noise(3072, 0)).save(file := io.BytesIO(), kind)
    return file.getvalue()


JPEG, PNG = encoded("JPEG"), encoded("PNG")
IMAGES = [
    JPEG,
    JPEG[:-400],
    b"<html>",
    PNG,
    PNG[:100] + bytes(50) + PNG[150:],
    b"",
    encoded("WEBP"),
]


@pytest.fixture
def dataset(spy, tmp_path):
    shard = spy.put("a.tar", tar_of([(f"{n}.image", data) for n, data in enumerate(IMAGES)]))
    return IndexedDataset(shard, index_dir=tmp_path)


def opened(sample):
    return int(sample.pop("__key__")), Image.open(io.BytesIO(sample.pop("image")))


def decoded(sample):
    key, image = opened(sample)
    return key, numpy.asarray(image)


def keys_of(pairs):
    return [key for key, image in pairs if numpy.asarray(image).shape == (32, 32, 3)]


@pytest.mark.parametrize(
    "options",
    [
        {"transform": decoded, "collate_fn": keys_of},
        {"transform": opened, "collate_fn": keys_of, "num_workers": 1},
        {"collate_fn": lambda samples: keys_of(map(opened, samples))},
    ],
    ids=["in transform", "lazily", "in collate_fn"],
)
def test_an_image_that_does_not_decode_is_named_or_skipped(dataset, options):
    with pytest.raises(tffs.CorruptFileError, match=r"does not decode.*offset \d+.*a\.tar"):
        list(Loader(dataset, batch_size=7, **options))
    loader = Loader(dataset, batch_size=4, skip_damaged=True, **options)
    assert list(loader) == [[0, 3], [6]] and loader.skipped == 4


@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda _: Image.open(JPEG), ValueError),
        (lambda _: Image.open("missing.jpg"), FileNotFoundError),
        (lambda _: Image.open(io.BytesIO(JPEG)).convert("no such mode"), ValueError),
        (lambda _: Image.new("RGBA", (1, 1)).save(io.BytesIO(), "JPEG"), OSError),
    ],
)
@pytest.mark.parametrize("place", ["transform", "collate_fn"])
def test_a_bug_is_not_skipped(dataset, place, bug, error):
    with pytest.raises(error) as raised:
        list(Loader(dataset, batch_size=4, skip_damaged=True, **{place: bug}))
    assert type(raised.value) is error
