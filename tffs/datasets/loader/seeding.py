"""Seeds the global generators of `random`, NumPy and torch, which transforms draw from."""

import contextlib
import hashlib
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy

# NumPy and torch both use only 32 bits, and would draw the same numbers from the same ones.
_SEEDS = struct.Struct("<QII")


def seed_generators(*key: object) -> int:
    """`key` is made of integers, strings and tuples. Returns torch's seed."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=_SEEDS.size).digest()
    for_random, for_numpy, for_torch = _SEEDS.unpack(digest)
    random.seed(for_random)
    numpy.random.seed(for_numpy)
    if generator := _torch_generator():
        generator.manual_seed(for_torch)
    return int(for_torch)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if generator := _torch_generator():
            stack.callback(generator.set_state, generator.get_state())
        yield


def _torch_generator() -> Any:
    """The CPU's alone. `torch.manual_seed` would seed every GPU too, and so the model's dropout."""
    return getattr(sys.modules.get("torch"), "default_generator", None)
