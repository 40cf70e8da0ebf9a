"""A file of another format is never taken for samples or tokens."""

import gzip
import lzma
import pickle
from functools import partial

import numpy
import pytest

import tffs
from tests.support.shards import tar_of
from tests.support.tensors import FIXTURES
from tffs.datasets import (
    FileDataset,
    IndexedDataset,
    LineDataset,
    TarDataset,
    TFRecordDataset,
    TokenDataset,
)

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 12345\n" % (b"a" * 64)
ANNEX = b"/annex/objects/SHA256E-s12345--abc.bin\n"

tokens = partial(TokenDataset, length=1, dtype="uint8")


@pytest.mark.parametrize("data", [LFS, ANNEX], ids=["lfs", "annex"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (LineDataset, "a.jsonl"),
        (TarDataset, "a.tar"),
        (TFRecordDataset, "a.tfrecord"),
        (FileDataset, "a.jpg"),
        (tokens, "a.bin"),
        *((IndexedDataset, name) for name in ("a.jsonl.gz", "a.tar", "a.tfrecord", "a.parquet")),
    ],
)
def test_a_pointer_is_refused_by_every_dataset(spy, kind, name, data):
    with pytest.raises(tffs.UnsupportedError, match=f"git lfs pull.*{name}"):
        list(kind(spy.put(name, data)))


OTHERS = {
    "torch.save": (FIXTURES / "torch" / "state.pt").read_bytes(),
    "old torch.save": (FIXTURES / "torch" / "legacy.pt").read_bytes(),
    "safetensors": next(FIXTURES.glob("sharded-safetensors/*.safetensors")).read_bytes(),
    "Parquet": (FIXTURES.parent / "loader" / "rows.parquet").read_bytes(),
    "pickle": pickle.dumps(list(range(100)), 4),
    "tar": tar_of([("corpus.txt", b"line\n")]),
    "tar.gz": gzip.compress(tar_of([("corpus.txt", b"line\n")])),
    "tar.xz": lzma.compress(tar_of([("corpus.txt", b"line\n")])),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("kind", [tokens, partial(LineDataset, encoding="latin-1")])
def test_another_format_is_neither_tokens_nor_text(spy, kind, name):
    with pytest.raises(tffs.UnsupportedError, match=r"a\.bin"):
        list(kind(spy.put("a.bin", OTHERS[name])))


@pytest.mark.parametrize(
    ("values", "dtype"), [([0x8B1F, 8, *range(60_000, 60_020)], "<u2"), ([5, 0x227B, 7], "<i8")]
)
def test_tokens_that_only_begin_like_a_signature_are_read(spy, values, dtype):
    path = spy.put("a.bin", numpy.array(values, dtype).tobytes())
    assert TokenDataset(path, length=len(values), dtype=dtype)[0].tolist() == values
