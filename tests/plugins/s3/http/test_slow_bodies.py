import socket
from types import SimpleNamespace

import pytest

from tffs_s3.http import connections, native
from tffs_s3.http.sockets import StallDetector


@pytest.mark.parametrize(("seconds_each", "received"), [(0.001, 10_000), (0.2, 3000)])
def test_only_a_slow_body_is_handed_over_in_parts(monkeypatch, clock, seconds_each, received):
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=clock))
    connection = SimpleNamespace(recv_into=lambda buffer: clock.tick(seconds_each) or 1000)
    response = connections.Response(None, connection)
    response._stalls = StallDetector(60)
    assert response.readinto(memoryview(bytearray(10_000))) == received


@pytest.mark.parametrize(("size", "awaited"), [(3 << 20, 1 << 20), (700_000, 700_000)])
def test_small_reads_of_a_slow_body_share_a_sleep(monkeypatch, size, awaited):
    marks = []
    monkeypatch.setattr(native, "_CAN_BATCH", True)
    monkeypatch.setattr(socket.socket, "setsockopt", lambda *given: marks.append(given[-1]))
    ours, store = socket.socketpair()
    with ours, store:
        store.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\nab" % size)
        response = connections.Response(None, native.NativeSocket(ours))
        response.start(b"GET", (), 30, expects=size)
        store.sendall(b"cd")
        buffer = memoryview(bytearray(4))
        assert response.readinto(buffer) == 4 and buffer == b"abcd"
    assert marks == [awaited - 2 - native._LARGEST_RECORD, 1]
