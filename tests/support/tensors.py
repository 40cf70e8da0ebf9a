"""Making and comparing tensors and nested state."""

import io
import zipfile
from pathlib import Path

import numpy
import pytest

import tffs

FIXTURES = Path(__file__).parent.parent / "fixtures" / "checkpoints"


def random_array(dtype, shape, seed=0):
    return numpy.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def fetched(spy):
    return sum(length for _, _, length in spy.reads)


def assert_same(actual, expected, place="value"):
    """Equal in type and value all the way down. Only a plain dict's order may differ."""
    assert type(actual) is type(expected), place
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), place
        assert type(expected) is dict or list(actual) == list(expected), place
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None), place
        for key in expected:
            assert_same(actual[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), place
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{place}[{index}]")
    elif hasattr(expected, "dtype"):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
        assert _content(actual) == _content(expected), place
    else:
        assert repr(actual) == repr(expected), place


def _content(value):
    if hasattr(value, "detach"):
        import torch

        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return value.tolist() if value.dtype == object else value.tobytes()


def assert_corrupt(path, cause, blamed=None):
    with pytest.raises(tffs.CorruptFileError, match=cause) as caught:
        tffs.load_tensors(path)
    assert caught.value.filename == str(blamed or path)


def zip_of(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def put_folder(spy, name):
    """Copy a folder of fixtures to the store, and return its URL."""
    for path in (FIXTURES / name).rglob("*"):
        if path.is_file():
            spy.put(str(path.relative_to(FIXTURES)), path.read_bytes())
    return f"{spy.url}/{name}"
