"""A GET whose reply is taken without ever waiting. Only the plainest reply is understood."""

import ssl

import httptools

from tffs.plugin import SentRead, Stat, current_attempt
from tffs_s3.connections import (
    LARGEST_HEAD,
    Connection,
    ConnectionPool,
    Parsed,
    feed,
    may_reuse,
    shut_down,
)
from tffs_s3.replies import parse_size, stat_of
from tffs_s3.sockets import StallDetector

# Larger buffers come straight from the kernel, and cost more than the second call that they save.
_RECEIVE_BYTES = 64 << 10


class _OneReply(Parsed):
    def on_message_begin(self) -> None:
        if self.complete:
            raise ConnectionError("a second reply follows the first")


class SentGet(SentRead):
    """The first `length` bytes of `url`, asked for on a connection from `pool`."""

    def __init__(self, pool: ConnectionPool, connection: Connection, url: str, length: int):
        self._pool = pool
        self._connection = connection
        self._url = url
        self._length = length
        self._room = length + LARGEST_HEAD
        self._reply = _OneReply()
        self._parser = httptools.HttpResponseParser(self._reply)
        self._reusable = False
        self._stalls = StallDetector(current_attempt().timeout)

    def send(self, head: bytes) -> None:
        if self._connection.gettimeout() != 0:
            self._connection.settimeout(0)
        self._connection.sendall(head)

    def fileno(self) -> int:
        return self._connection.fileno()

    def receive(self) -> tuple[Stat, bytes] | None:
        room = self._room
        while not self._reply.complete:
            try:
                data = self._connection.recv(_RECEIVE_BYTES)
            except (BlockingIOError, ssl.SSLWantReadError):
                self._refuse_trickle(room - self._room)
                return None
            self._room -= len(data)
            if not data or self._room < 0:
                raise ConnectionError("the reply ended early, or is too long")
            feed(self._parser, data)
        headers, body = self._reply.headers(), self._reply.body
        span, _, total = headers.get("content-range", "").partition("/")
        size = parse_size(total)
        self._reusable = may_reuse(self._parser, headers) and self._parser.get_status_code() >= 200
        if (
            self._parser.get_status_code() != 206
            or size is None
            or len(body) != min(size, self._length)
            or span != f"bytes 0-{len(body) - 1}"
            or "transfer-encoding" in headers
        ):
            raise ConnectionError("the reply is not just the range that was asked for")
        return stat_of(self._url, headers, size), bytes(body)

    def close(self) -> None:
        if self._reusable:
            self._pool.give_back(self._connection)
        else:
            shut_down(self._connection)  # A forked child's copy would keep it open.
            self._connection.close()

    def _refuse_trickle(self, received: int) -> None:
        try:
            self._stalls.note(
                received or 1, self._length + LARGEST_HEAD
            )  # TLS hides a part record.
        except TimeoutError:
            raise ConnectionError("the reply comes too slowly") from None
