"""Pooled HTTP/1.1 connections whose reply bodies are received straight into a caller's memory."""

import contextlib
import copy
import re
import ssl
import time
from collections import deque
from collections.abc import Iterable, Sequence

import httptools

from tffs.plugin import current_attempt, raised_by_handler
from tffs_s3.http import idle
from tffs_s3.http.contention import GilContention
from tffs_s3.http.headers import parse_size
from tffs_s3.http.native import NativeSocket, NativeTLSSocket
from tffs_s3.http.sockets import (
    BUSY_STORE_SECONDS,
    StallDetector,
    connect,
    shut_down,
    timeout_for_body,
)
from tffs_s3.http.tls import GuardedContext

Connection = ssl.SSLSocket | NativeSocket

_LARGEST_HEAD = 256 << 10
_LARGEST_DOCUMENT = 64 << 20
_SMALL_READ = 64 << 10

# A larger download lets go of the GIL many times in any case, so its heads need not keep it.
_BULK = 2 << 20

_END_OF_HEAD = re.compile(b"\r\n\r\n")  # A memoryview has no `find`.

# A head may be read with the GIL held, so little of the body should come with it.
_HEAD_READ = 4 << 10

# A slow body is handed over this often, so that the core can tell it from a stalled one.
_PROGRESS_SECONDS = 0.5

# S3 closes a connection that has been idle for about 20 s, and a NAT may drop one silently.
_LONGEST_IDLE_SECONDS = 15.0


class ConnectionPool:
    """The connections to one host. Threads share it through atomic deque operations alone."""

    def __init__(
        self, host: str, port: int, tls: GuardedContext | None, *, fast_tls: bool = False
    ) -> None:
        self._idle: deque[tuple[Connection, float]] = deque()
        self._address = (host, port)
        self._tls = tls
        self._fast_tls = fast_tls
        self.uses_tls = tls is not None
        self.contention = GilContention()
        self._closed = False
        idle.register(self)

    @property
    def can_poll(self) -> bool:
        return not self.contention.is_contended

    def exchange(
        self, head: bytes, body: Sequence[memoryview], timeout: float, *, expects: int | None
    ) -> "Response":
        """Send a request, and return once the reply's headers are in.

        `expects` is how many bytes are asked for, 0 if unknown, or None if the reply has no body.
        """
        connection = self._take_idle()
        if connection is not None:
            response = Response(self, connection)
            try:
                return response.start(head, body, timeout, expects)
            except (ConnectionError, ssl.SSLError) as error:
                if response.has_begun or raised_by_handler(error):
                    raise
                # The store closed it while it was idle, which is no failure of the request.
        return Response(self, self._connect(timeout)).start(head, body, timeout, expects)

    def send_on_idle(self, head: bytes, timeout: float) -> "Response | None":
        """Send a request whose reply will be polled for. None if no connection is ready."""
        connection = self._take_idle()
        return None if connection is None else Response(self, connection).send_only(head, timeout)

    def give_back(self, connection: Connection) -> None:
        if self._closed:
            connection.close()
        else:
            self._idle.append((connection, time.monotonic()))

    def count_idle(self) -> int:
        return len(self._idle)

    def close_oldest_idle(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            self._idle.popleft()[0].close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self.close_oldest_idle()

    def __del__(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _take_idle(self) -> Connection | None:
        try:
            while True:
                connection, since = self._idle.pop()
                if time.monotonic() - since < _LONGEST_IDLE_SECONDS:
                    return connection
                connection.close()
        except IndexError:
            return None

    def _connect(self, timeout: float) -> Connection:
        host, port = self._address
        connection = connect(host, port, timeout)
        if self._tls is None:
            return NativeSocket(connection)
        with connection:  # Wrapping takes the descriptor over, unless it fails first.
            secured = self._tls.wrap_socket(connection, server_hostname=host)
        if self._fast_tls:
            with contextlib.suppress(NotImplementedError):  # Another library has patched `ssl`.
                return NativeTLSSocket(secured)
        return secured


class _ParserEvents:
    """Collects what httptools decodes of a chunked body."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.complete = False

    def on_body(self, data: bytes) -> None:
        if not self.complete:
            self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


class Response:
    """One exchange. Closing it returns the connection to the pool if the reply was read whole."""

    status: int
    headers: dict[str, str]
    _stalls: StallDetector
    _arrived: list[bytes]

    def __init__(self, pool: ConnectionPool, connection: Connection) -> None:
        self._pool = pool
        self._connection = connection
        self._closed = False
        self._reusable = False
        self._interrupted = False
        self._early = memoryview(b"")  # Body bytes that arrived with the headers.
        self._left: int | None = None  # None for a body of unstated length.
        self._chunks: tuple[httptools.HttpResponseParser, _ParserEvents] | None = None
        self._failure: OSError | None = None
        self.has_begun = False

    def start(
        self, head: bytes, body: Sequence[memoryview], timeout: float, expects: int | None
    ) -> "Response":
        self._stalls = StallDetector(timeout)
        if body:
            timeout = timeout_for_body(timeout, sum(map(len, body)))
        native = self._connection if isinstance(self._connection, NativeSocket) else None
        if native:
            native.releases_gil = (expects or 0) > _BULK
        try:
            current_attempt().on_interrupt(self.interrupt)
            sent_whole = self._send(head, body, timeout)
            self._receive_head(expects is not None)
            self._reusable &= sent_whole
            if native:
                native.releases_gil = False
        except BaseException:
            self._reusable = False
            self.close()
            raise
        return self

    def send_only(self, head: bytes, timeout: float) -> "Response":
        """In place of `start`, for a reply that `poll` takes."""
        self._arrived, self._stalls = [], StallDetector(timeout)
        try:
            if isinstance(self._connection, NativeSocket):
                self._send(head, (), timeout)
            else:  # With no timeout, `ssl` never waits for the store.
                self._pool.contention.watch(self._send, head, (), 0)
        except BaseException:
            self.close()
            raise
        return self

    def poll(self, most: int) -> bytes | None:
        """The body once it is all here, if it states a length of at most `most`. Never waits."""
        count = 1  # TLS hides a part of a record, so any wake-up counts as some progress.
        while (more := self._recv_arrived()) is not None:
            if not more:
                raise ConnectionError("the store closed the connection")
            count += len(more)
            if self._left is None:
                more = self._take_head(more, most)
            self._arrived.append(bytes(more))
            if self._left is not None:
                self._left -= len(more)
                if self._left < 0 or self.status < 200:
                    self._reusable = False
                    raise ConnectionError("a second reply follows the first")
                if not self._left:
                    return b"".join(self._arrived)
        self._stalls.note(count, most + _LARGEST_HEAD)
        return None

    def fileno(self) -> int:
        return self._connection.fileno()

    def readinto(self, buffer: memoryview, /) -> int:
        if self._chunks is not None:
            return self._read_chunked(buffer, *self._chunks)
        left = self._left
        if left is not None and left < len(buffer):
            buffer = buffer[:left]
        if early := self._early[: len(buffer)]:
            # The GIL is held for this copy, so it comes after the pages have been touched.
            count = self._receive(buffer, len(early))
            buffer[: len(early)] = early
            self._early = self._early[len(early) :]
        else:
            count = self._receive(buffer, 0) if buffer else 0
        if left is not None:
            self._left = left - count
        return count

    def read_arrived(self, pieces: Iterable[memoryview], most: int) -> int:
        """Fill the pieces with up to `most` bytes, if that needs no wait. 0 is not the end."""
        connection = self._connection
        if self._early or self._failure or not self._left:
            return 0
        if not isinstance(connection, NativeTLSSocket):
            return 0
        count = connection.recv_pieces(pieces, min(most, self._left))
        self._left -= count
        self._stalls.note(count, count)
        return count

    def allow_keepalive_blanks(self) -> None:
        """Take a trickle for a sign that the store is at work, and not for a stall."""
        self._stalls = StallDetector(BUSY_STORE_SECONDS)

    def read_all(self) -> bytes:
        """Read a document, such as an error or a listing, and close."""
        with contextlib.closing(self):
            document = bytearray()
            buffer = memoryview(bytearray(0 if self._left == 0 else _SMALL_READ))
            while count := self.readinto(buffer):
                document += buffer[:count]
                if len(document) > _LARGEST_DOCUMENT:
                    raise ConnectionError("the reply is too long")
            if self._left:
                raise ConnectionError("the reply ended early")
            return bytes(document)

    def interrupt(self) -> None:
        # Flag first and check second; `close` does the opposite, so a pooled socket is never shut.
        self._interrupted = True
        if not self._closed:
            _shut_down(self._connection)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._reusable and self._left == 0 and not self._early and not self._interrupted:
            self._pool.give_back(self._connection)
        else:
            _shut_down(self._connection)  # A forked child's copy would keep it open.
            self._connection.close()

    def _recv_arrived(self) -> memoryview | None:
        if isinstance(self._connection, NativeSocket):
            return self._connection.recv_arrived()
        try:
            return memoryview(self._pool.contention.watch(self._connection.recv, _SMALL_READ))
        except ssl.SSLWantReadError:
            return None

    def _take_head(self, more: memoryview, most: int) -> memoryview:
        """Returns what follows the head, or all that has arrived if the head has not ended."""
        data = memoryview(self._arrived.pop() + more) if self._arrived else more
        found = _END_OF_HEAD.search(data)
        if found is None:
            if len(data) > _LARGEST_HEAD:
                raise ConnectionError("the reply's headers are too long")
            return data
        self._parse_head(bytes(data[: found.end()]))
        length = parse_size(self.headers.get("content-length", ""))
        if length is None or length > most or "transfer-encoding" in self.headers:
            raise ConnectionError("the reply's length is missing or too great")
        self._left = length
        return data[found.end() :]

    def _receive(self, buffer: memoryview, done: int) -> int:
        """Fill the rest of `buffer`, or stop early if that is slow."""
        if self._failure is not None:
            raise copy.copy(self._failure)  # The original would keep `buffer` alive.
        receive, note = self._connection.recv_into, self._stalls.note
        size, deadline = len(buffer), time.monotonic() + _PROGRESS_SECONDS
        try:
            while done < size and (count := receive(buffer[done:])):
                note(count, size - done)
                done += count
                if done < size and time.monotonic() > deadline:
                    break
        except OSError as error:
            if not done or raised_by_handler(error):
                raise
            self._failure = error.with_traceback(None)  # Raised by the next call.
        return done

    def _send(self, head: bytes, body: Sequence[memoryview], timeout: float) -> bool:
        connection = self._connection
        if connection.gettimeout() != timeout:
            connection.settimeout(timeout)
        if not body or sum(map(len, body)) <= _SMALL_READ:
            connection.sendall(b"".join([head, *body]))
            return True
        connection.sendall(head)
        try:
            for piece in body:
                while piece:  # `sendall` would put one timeout on the whole body.
                    piece = piece[connection.send(piece[: 1 << 20]) :]
        except (ConnectionError, ssl.SSLError):
            return False  # The store may have refused early, and said why.
        return True

    def _receive_head(self, expects_body: bool) -> None:
        connection = self._connection
        data, start = b"", 0
        while True:
            while (end := data.find(b"\r\n\r\n", start) + 4) < 4:
                more = connection.recv(_HEAD_READ)
                if not more:
                    raise ConnectionError("the store closed the connection without answering")
                self.has_begun = True
                data += more
                if len(data) > _LARGEST_HEAD:
                    raise ConnectionError("the reply's headers are too long")
                self._stalls.note(len(more), _HEAD_READ)
            self._parse_head(data[start:end])
            if self.status >= 200:
                break
            start = end  # Interim replies count towards the limit on headers.
        headers = self.headers
        self._early = memoryview(data)[end:]
        if not expects_body or self.status in (204, 304):
            self._left = 0
        elif "chunked" in headers.get("transfer-encoding", "").lower():
            parsed = _ParserEvents()
            self._chunks = (parser := httptools.HttpResponseParser(parsed), parsed)
            _feed(parser, data[start:])
            self._early = memoryview(b"")
        elif "content-length" in headers:
            self._left = parse_size(headers["content-length"])
            if self._left is None:
                raise ConnectionError("the reply's length is not a number")
            if isinstance(connection, NativeSocket):
                connection.expect_body(self._left, len(self._early))

    def _parse_head(self, head: bytes) -> None:
        """httptools checks the syntax. Splitting the lines here costs less than its callbacks."""
        parser = httptools.HttpResponseParser(None)
        _feed(parser, head)
        self.status, headers = parser.get_status_code(), {}
        for line in head.decode("latin-1").split("\r\n")[1:-2]:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip(" \t")
        self.headers = headers
        is_closing = "close" in headers.get("connection", "").lower()
        self._reusable = head.startswith(b"HTTP/1.1") and not is_closing

    def _read_chunked(
        self, buffer: memoryview, parser: httptools.HttpResponseParser, parsed: _ParserEvents
    ) -> int:
        while not parsed.body and not parsed.complete:
            data = self._connection.recv(_SMALL_READ)
            if not data:
                raise ConnectionError("the reply ended early")
            _feed(parser, data)
            self._stalls.note(len(parsed.body) or 1, _SMALL_READ)  # Framing alone is no progress.
        count = min(len(buffer), len(parsed.body))
        buffer[:count] = parsed.body[:count]
        del parsed.body[:count]
        if parsed.complete and not parsed.body:
            self._left = 0
        return count


def _shut_down(connection: Connection) -> None:
    shut_down(connection.inner if isinstance(connection, NativeSocket) else connection)


def _feed(parser: httptools.HttpResponseParser, data: bytes) -> None:
    try:
        parser.feed_data(data)
    except httptools.HttpParserCallbackError as error:
        raise error.__context__ or error from None  # Such as Ctrl-C.
    except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise ConnectionError(f"the reply is not valid HTTP ({error})") from None
