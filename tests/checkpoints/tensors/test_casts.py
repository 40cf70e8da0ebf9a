import numpy
import pytest

from tffs.checkpoints.tensors.casts import check_cast
from tffs.formats.arrays import dtype_named

INFINITY, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("source", "target", "kept", "lost"),
    [
        ("float32", "float16", [65_504, -INFINITY, NAN, 1e-30], -70_000),
        ("bfloat16", "float16", [1, NAN], 1e6),
        ("float64", "bfloat16", [1e38], 1e39),
        ("float32", "float8_e4m3fn", [448], 1000),
        ("int64", "float16", [2049], 70_000),
        ("int64", "int32", [-(2**31)], 2**31),
        ("int8", "uint8", [127], -1),
        ("float32", "int64", [3], 0.5),
        ("int8", "bool", [0, 1], 2),
        ("complex64", "float32", [2], 1j),
        ("complex128", "complex64", [1j], 1e39j),
    ],
)
def test_a_cast_may_round_a_value_but_not_lose_it(source, target, kept, lost):
    source, target = dtype_named(source), dtype_named(target)
    check_cast(numpy.array(kept, source), target, "'w'")
    for values in [*kept, lost], lost:
        with pytest.raises(ValueError, match="Cannot cast 'w'"):
            check_cast(numpy.array(values, source), target, "'w'")
