"""What the checkpoint fixtures hold. The script that writes them and the tests both read this."""

from collections import Counter, OrderedDict

import ml_dtypes
import numpy


def counting(dtype, *shape):
    return numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape).astype(dtype)


MATRIX = counting("float32", 20, 6)

TORCH_DTYPES = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8"]
TORCH_DTYPES += ["bool", "complex64", "complex128"]
TORCH_ZIP_ONLY_DTYPES = ["uint16", "uint64", "float8_e4m3fn", "float8_e5m2"]

VIEWS = {
    "whole": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T,
    "rows": lambda matrix: matrix[3:7],
    "column": lambda matrix: matrix[:, 2],
    "element": lambda matrix: matrix[4, 5, ...],
    "empty": lambda matrix: matrix[:0],
}

PLAIN_STATE = {
    "epoch": 3,
    "huge": -(1 << 80),
    "best": float("inf"),
    "betas": (0.9, 0.999),
    "nothing": None,
    "flags": [True, False],
    "text": "żółć",
    "bytes": b"\x00\xff",
    7: {(1, "a"): "tuple key"},
    "milestones": Counter({30: 1, 60: 2}),
    "loss": numpy.float32(0.25),
    "rng": counting("uint32", 5),
    "fortran": numpy.asfortranarray(counting("int16", 2, 3)),
}

TF_DTYPES = [*TORCH_DTYPES, "float32", "uint16", "uint32", "uint64", "float8_e4m3fn"]
TF_STRINGS = numpy.array([[b"", b"a\x00"], [b"x" * 200, "é".encode()]], dtype=object)

NUMPY_ARRAYS = {
    "plain": MATRIX,
    "fortran": numpy.asfortranarray(MATRIX),
    "big_endian": MATRIX.astype(">f8"),
    "scalar": numpy.array(1 + 2j),
    "empty": numpy.zeros((0, 2), "int8"),
    "text": numpy.array(["ab", "ü"]),
    "dates": numpy.array(["2020-01-02"], "M8[D]"),
    "records": numpy.array([(1, 2.5)], [("a", "<i2"), ("b" * 150, "<f8")]),
}


def of_dtypes(names):
    return {name: counting(getattr(ml_dtypes, name, name), 2, 3) for name in names}


def stored_state():
    """The state in the version 1 fixtures of our own formats. Never change it."""
    model = OrderedDict(weight=MATRIX, tied=MATRIX, half=counting(ml_dtypes.bfloat16, 3))
    model._metadata = OrderedDict({"": {"version": 1}})
    return {**PLAIN_STATE, "model": model, "blob": bytes(range(256)) * 17, "nan": float("nan")}


def differing_state(rank):
    return {"same": MATRIX, "mean": MATRIX + rank // 2, "seen": rank, "rest": MATRIX[0, rank:]}


def changing_state(step):
    """In the fixtures of deltas. From each step to the next, one tensor is of each kind."""
    sparse = numpy.zeros((40, 30), ml_dtypes.bfloat16)
    sparse.reshape(-1)[: 100 * step : 50] = 1.5
    return {"frozen": MATRIX, "sparse": sparse, "dense": MATRIX[0] + step, "step": step}
