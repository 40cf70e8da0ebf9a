"""Ctrl-C is answered within a second."""

import pytest

from tests.interop import test_s3_under_faults as cases
from tests.support.wire import proxy, transport

__all__ = ["proxy", "transport"]

test_a_large_load_ends = cases.test_ctrl_c_ends_a_large_load_at_once
test_a_stalled_read_ends = cases.test_ctrl_c_ends_a_stalled_read_at_once_and_for_good


@pytest.fixture(autouse=True)
def _one_second(monkeypatch):
    monkeypatch.setattr(cases, "CTRL_C_SECONDS", 1)
