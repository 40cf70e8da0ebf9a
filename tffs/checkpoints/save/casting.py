"""`dtype=`: converts floating-point tensors a run at a time, as they are written."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.save.upload import Fetch
from tffs.checkpoints.tensors.casts import check_cast
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.formats.arrays import dtype_named

# Narrower floats are quantized, and mean little without their scales.
_FLOATS = ("float16", "bfloat16", "float32", "float64")

_RUN_ELEMENTS = 1 << 20


def checked_dtype(dtype: Any) -> str | None:
    """The name of a dtype of NumPy, torch or JAX."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if dtype is not None and name not in _FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(_FLOATS)}, not {dtype!r}")
    return None if dtype is None else name


def cast_info(info: TensorInfo, dtype: str | None) -> TensorInfo:
    return TensorInfo.of(dtype, info.shape) if dtype and info.dtype in _FLOATS else info


def casting(fetch: Fetch, dtype: str | None) -> Fetch:
    """Like `fetch`, with the dtypes of `cast_info`."""

    def fetch_cast(names: Sequence[str]) -> Iterator[LiveTensor]:
        for name, tensor in zip(names, fetch(names), strict=True):
            old, new = tensor.info.dtype, cast_info(tensor.info, dtype).dtype
            if old == new:
                yield tensor
                continue
            for chunk in tensor.chunks():
                values = numpy.frombuffer(chunk, dtype_named(old))
                for start in range(0, len(values), _RUN_ELEMENTS):
                    run = values[start : start + _RUN_ELEMENTS]
                    check_cast(run, dtype_named(new), repr(name))
                    with numpy.errstate(invalid="ignore"):
                        run = run.astype(dtype_named(new))
                    yield LiveTensor(run, TensorInfo.of(new, run.shape), False, is_kept=False)

    return fetch_cast
