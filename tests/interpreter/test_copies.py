import ctypes
import random
from unittest import mock

import pytest

from tffs._interpreter.copies import copy_into

LARGE = 4 << 20


@pytest.mark.parametrize("size", [0, LARGE - 1, LARGE])
def test_a_copy_fills_only_its_target_and_a_large_one_lets_other_threads_run(size):
    source, target = bytearray(random.Random(0).randbytes(size + 3)), bytearray(size + 2)
    with mock.patch.object(ctypes, "memmove", wraps=ctypes.memmove) as releasing_gil:
        copy_into(memoryview(target)[1:-1], memoryview(source).toreadonly()[3:])
    assert target == b"\0" + source[3:] + b"\0"
    assert releasing_gil.called == (size == LARGE)
    source.clear()  # This raises if a view of it is still held.


def test_a_source_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="different structures"):
        copy_into(memoryview(bytearray(LARGE)), memoryview(bytes(LARGE + 1)))
