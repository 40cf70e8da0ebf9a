"""Gives botocore's connections the guarantees of the lean transport's own.

This takes private names. botocore has no option for a client's connection class (`_endpoint`,
`_pool_classes_by_scheme`), and urllib3 has no public hook between its TCP connection and its TLS
handshake (`_new_conn`). Sending from the public `before-send` event would mean redoing botocore's
proxies and certificates. The tests of both transports under faults and forks fail if a release
changes what this relies on.
"""

import http.client
import io
import socket
from typing import Any

from botocore import awsrequest

from tffs.plugin import current_attempt
from tffs_s3.http import idle, sockets
from tffs_s3.http.tls import GuardedContext


def harden(client: Any) -> None:
    pools = getattr(client._endpoint.http_session, "_pool_classes_by_scheme", {})
    pools.update(http=_PlainPool, https=_SecurePool)


class _ReplyStream(io.RawIOBase):
    """The socket under one reply. It raises for a trickle, and for a close inside the headers."""

    def __init__(self, raw: Any, timeout: float) -> None:
        self._raw = raw
        self.stalls = sockets.StallDetector(timeout)
        self.in_head = True

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def readinto(self, buffer: Any, /) -> int:
        count: int = self._raw.readinto(buffer)
        if not count and self.in_head:  # http.client would take half a header for a whole one.
            raise ConnectionError("the store closed the connection without answering")
        self.stalls.note(count, len(buffer))
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _WatchedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self._is_write = options.get("method") in ("POST", "PUT")
        self._stream = _ReplyStream(self.fp.detach(), sock.gettimeout() or 60)
        self.fp = io.BufferedReader(self._stream)

    def begin(self) -> None:
        super().begin()
        self._stream.in_head = False
        current_attempt().on_interrupt(None)  # The socket may soon be serving another request.
        if self._is_write:
            # A store that refuses a write may close the connection, and not say that it will.
            self.will_close |= self.status >= 300
            self._stream.stalls = sockets.StallDetector(sockets.BUSY_STORE_SECONDS)


class _InterruptibleConnection(http.client.HTTPConnection):
    _body_size = 0  # Of the request that is under way.

    def putheader(self, header: Any, *values: Any) -> None:
        if header.lower() == "content-length":
            self._body_size = int(values[0])
        super().putheader(header, *values)

    def endheaders(self, *args: Any, **options: Any) -> None:
        super().endheaders(*args, **options)
        self._allow_for_body()

    def send(self, data: Any) -> None:
        if self.sock is not None:  # Otherwise `connect` runs first, and allows the interrupt.
            sockets.allow_interrupt(self.sock)
        super().send(data)

    def getresponse(self) -> http.client.HTTPResponse:
        self._allow_for_body()  # urllib3 has just set its timeout for reading.
        self._body_size = 0
        return super().getresponse()

    def _allow_for_body(self) -> None:
        if self._body_size and self.timeout:
            self.sock.settimeout(sockets.timeout_for_body(self.timeout, self._body_size))


class _PlainConnection(awsrequest.AWSHTTPConnection, _InterruptibleConnection):  # type: ignore[misc]
    response_class = _WatchedResponse

    def _new_conn(self) -> socket.socket:
        return _connect(self)


class _SecureConnection(awsrequest.AWSHTTPSConnection, _InterruptibleConnection):  # type: ignore[misc]
    response_class = _WatchedResponse

    ssl_context: Any

    def _new_conn(self) -> socket.socket:
        if self.ssl_context is not None and type(self.ssl_context) is not GuardedContext:
            self.ssl_context = GuardedContext(self.ssl_context)
        return _connect(self)


class _RegisteredPool:
    pool: Any  # urllib3's queue of idle connections, with None for a free place. None once closed.

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        idle.register(self)

    def count_idle(self) -> int:
        return len(_still_open(queue)) if (queue := self.pool) else 0

    def close_oldest_idle(self) -> None:
        if queue := self.pool:
            with queue.mutex:  # No other thread can take the connection meanwhile.
                for connection in _still_open(queue)[:1]:
                    connection.close()


class _PlainPool(_RegisteredPool, awsrequest.AWSHTTPConnectionPool):  # type: ignore[misc]
    ConnectionCls = _PlainConnection


class _SecurePool(_RegisteredPool, awsrequest.AWSHTTPSConnectionPool):  # type: ignore[misc]
    ConnectionCls = _SecureConnection


def _still_open(queue: Any) -> list[Any]:
    return [connection for connection in filter(None, list(queue.queue)) if connection.sock]


def _connect(connection: Any) -> socket.socket:
    made = sockets.connect(connection.host, connection.port, connection.timeout or 60)
    for option in connection.socket_options or ():
        made.setsockopt(*option)
    return made
