"""Making and comparing tensors and nested state."""

from pathlib import Path

import numpy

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
