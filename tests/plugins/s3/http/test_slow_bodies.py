from types import SimpleNamespace

import pytest

from tffs_s3.http import connections
from tffs_s3.http.sockets import StallDetector


@pytest.mark.parametrize(("seconds_each", "received"), [(0.001, 10_000), (0.2, 3000)])
def test_only_a_slow_body_is_handed_over_in_parts(monkeypatch, clock, seconds_each, received):
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=clock))
    socket = SimpleNamespace(recv_into=lambda buffer: clock.tick(seconds_each) or 1000)
    response = connections.Response(None, socket)
    response._stalls = StallDetector(60)
    assert response.readinto(memoryview(bytearray(10_000))) == received
