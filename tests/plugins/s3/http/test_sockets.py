import contextlib
import socket
from types import SimpleNamespace

from tffs_s3.http import sockets


def test_a_burst_of_connections_is_spread_over_a_names_addresses(monkeypatch, clock):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        addresses = [server.getsockname() for server in servers]
        answer = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address) for address in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: list(answer))
        monkeypatch.setattr(sockets, "time", SimpleNamespace(monotonic=clock))

        def connect():
            return stack.enter_context(sockets.connect("store.test", 80, 30)).getpeername()

        assert connect() == addresses[0]  # The one that looks the name up takes the first.
        assert sorted(connect() for _ in range(6)) == sorted(addresses * 2)
