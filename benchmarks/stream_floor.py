"""The floor for a stream: threads that receive each piece into its own `bytes`, on tffs's sockets.

The URL is signed and the size known before the timer. Nothing is parsed, retried or watched.
"""

import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit

from benchmarks.floor import Floor, split
from benchmarks.venue import Venue
from tffs._interpreter.new_bytes import NewBytes, grow_heap
from tffs_s3.http.native import NativeSocket, NativeTLSSocket

# As tffs reads ahead.
_REQUESTS, _REQUEST_BYTES = 32, 4 * 2**20


def prepared_stream(
    venue: Venue, name: str, piece_bytes: int
) -> Callable[[], Generator[bytes, None, None]]:
    url, address = Floor(venue, 1).sign(name), urlsplit(venue.endpoint)
    tls = ssl.create_default_context(cafile=venue.ca_file) if address.scheme == "https" else None
    ranges, own = split((venue.scratch / name).stat().st_size, _REQUEST_BYTES), threading.local()
    kept: list[list[NewBytes]] = []  # As tffs's cache keeps them.

    def connect() -> None:
        plain = socket.create_connection((address.hostname, address.port or 443), timeout=60)
        secured = tls.wrap_socket(plain, server_hostname=address.hostname) if tls else None
        own.connection = NativeTLSSocket(secured) if secured else NativeSocket(plain)

    def receive(offset: int, length: int, pieces: list[NewBytes]) -> list[NewBytes]:
        connection: NativeSocket = own.connection
        headers = f"host: {address.netloc}\r\nrange: bytes={offset}-{offset + length - 1}\r\n"
        connection.sendall(f"GET {url} HTTP/1.1\r\n{headers}\r\n".encode())
        early = connection.recv(4096).partition(b"\r\n\r\n")[2]
        connection.expect_body(length, len(early))
        pieces[0].view[: len(early)] = early
        for view in [pieces[0].view[len(early) :], *(piece.view for piece in pieces[1:])]:
            while view:
                if not (count := connection.recv_into(view)):
                    raise OSError("The reply ended early")
                view = view[count:]
        return pieces

    def stream() -> Generator[bytes, None, None]:
        started: deque[Future[list[NewBytes]]] = deque()
        with ThreadPoolExecutor(_REQUESTS, initializer=connect) as pool:
            for offset, length in ranges:
                if len(started) == _REQUESTS:
                    yield from map(NewBytes.finish, started.popleft().result())
                grow_heap(length)
                kept.append([NewBytes(size) for _, size in split(length, piece_bytes)])
                started.append(pool.submit(receive, offset, length, kept[-1]))
            for request in started:
                yield from map(NewBytes.finish, request.result())

    return stream
