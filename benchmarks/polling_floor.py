"""The floor for small files: one thread that signs each GET, and polls open sockets for replies.

It checks nothing, retries nothing, and keeps no cache or metrics.
"""

import functools
import os
import select
import socket
import ssl
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from benchmarks.venue import Venue
from tffs_s3.transport import signing


def read_all(
    venue: Venue, names: Sequence[str], size: int, connections: int, *, keeps_gil: bool = False
) -> list[bytes]:
    """Each file must have `size` bytes. With `keeps_gil`, it sends and receives as tffs does."""
    files, waiting = [b""] * len(names), list(enumerate(names))[::-1]
    host, poller = urlsplit(venue.endpoint).netloc, select.poll()
    sent: dict[int, tuple[Any, int, bytearray]] = {}

    def send_next(connection: Any) -> None:
        index, name = waiting.pop()
        connection.sendall(signed_head(venue, "GET", name, "", {"host": host}))
        sent[connection.fileno()] = connection, index, bytearray()

    tls = ssl.create_default_context(cafile=venue.ca_file) if "https:" in venue.endpoint else None
    for _ in names[:connections]:
        connection = _connect(venue.endpoint, tls)
        poller.register(connection, select.POLLIN)
        connection = _native(connection) if keeps_gil else connection
        send_next(connection)
    while sent:
        for descriptor, _ in poller.poll():
            connection, index, data = sent[descriptor]
            try:
                while len(data) < size or len(data) < data.find(b"\r\n\r\n") + 4 + size:
                    more = connection.recv_arrived() if keeps_gil else connection.recv(1 << 16)
                    if more is None:
                        raise BlockingIOError
                    if not more:
                        raise ConnectionError(f"The store closed the connection after {data!r:.99}")
                    data += more
            except (BlockingIOError, ssl.SSLWantReadError):
                continue
            files[index] = bytes(data[-size:])
            if waiting:
                send_next(connection)
            else:
                poller.unregister(descriptor)
                sent.pop(descriptor)[0].close()
    return files


def signed_head(venue: Venue, method: str, name: str, query: str, headers: dict[str, str]) -> bytes:
    path = f"/{venue.path(name)}"
    headers["authorization"] = signing.Signer(
        method,
        query,
        headers,
        payload_hash="UNSIGNED-PAYLOAD",
        credentials=_keys(),
        region=venue.region,
        now=time.time(),
    ).authorization(path)
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"{method} {path}{query and '?'}{query} HTTP/1.1\r\n{lines}\r\n".encode()


@functools.cache
def _keys() -> Any:
    return SimpleNamespace(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        token=os.environ.get("AWS_SESSION_TOKEN"),
    )


def _native(connection: socket.socket) -> Any:
    from tffs_s3.http.native import NativeSocket, NativeTLSSocket

    is_tls = isinstance(connection, ssl.SSLSocket)
    return NativeTLSSocket(connection) if is_tls else NativeSocket(connection)


def _connect(endpoint: str, tls: ssl.SSLContext | None) -> socket.socket:
    url = urlsplit(endpoint)
    connection = socket.create_connection((url.hostname, url.port or (443 if tls else 80)))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls:
        connection = tls.wrap_socket(connection, server_hostname=url.hostname)
    connection.setblocking(False)
    return connection
