"""An HTTP/1.1 proxy that makes a loopback server behave like a distant one.

It forwards bytes unchanged, so signatures hold, and parses only enough to find where each message
ends. Every connection has a thread per direction. A request is delayed once, on its head, so
`Expect: 100-continue` costs nothing extra. `benchmarks.link` runs this in a process of its own.
"""

import bisect
import contextlib
import fcntl
import json
import os
import random
import re
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_HOST = "127.0.0.1"
_STEP_BYTES = 2**20
# A slow connection moves in steps of about this long, and not in rare large bursts.
_STEP_SECONDS = 0.012
_HEAD_BYTES = 2**16
# A pump that was scheduled late may make up this much; any more would be a burst above the cap.
_CATCH_UP_SECONDS = 0.01
# Shorter sleeps overshoot by more than they are worth; the debt is carried forward instead.
_SHORTEST_SLEEP_SECONDS = 0.0005
# Where connections share a cap, they take turns with this much, and a socket buffers four turns.
_TURN_BYTES = 2**14
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[^\r]*chunked", re.IGNORECASE)


class _Direction:
    """What all connections share in one direction: the count of bytes, and perhaps a cap."""

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self.count = 0
        self._lock = threading.Lock()
        self._due = 0.0

    def carry(self, size: int) -> None:
        if self.bytes_per_second and size:
            with self._lock:
                start = max(self._due, time.monotonic() - _CATCH_UP_SECONDS)
                due = self._due = start + size / self.bytes_per_second
            time.sleep(max(due - time.monotonic(), 0))
        with self._lock:
            self.count += size


class _Pump:
    """Carries one direction of one connection, no faster than the cap."""

    def __init__(
        self,
        source: socket.socket,
        sink: socket.socket,
        direction: _Direction,
        splice: bool,
    ) -> None:
        self._source = source
        self._sink = sink
        self._bytes_per_second = 0.0
        self._direction = direction
        self._splice = splice
        self._pipe: tuple[int, int] | None = None
        self._buffered = b""
        self._due = 0.0

    def close(self) -> None:
        for end in self._pipe or ():
            os.close(end)

    def read_through(self, marker: bytes) -> bytes:
        while (found := self._buffered.find(marker)) < 0:
            self._buffered += self._receive(_HEAD_BYTES)
        return self._take(found + len(marker))

    def forward(self, head: bytes, bytes_per_second: float, *, length_if_unstated: int = 0) -> None:
        """Sends a head that was read, and the body that it announces."""
        self._due, self._bytes_per_second = time.monotonic(), bytes_per_second
        if _CHUNKED.search(head):
            self._sink.sendall(head)
            self._forward_chunks()
        else:
            stated = _CONTENT_LENGTH.search(head)
            self._forward_bytes(head, int(stated[1]) if stated else length_if_unstated)

    def _forward_chunks(self) -> None:
        while True:
            line = self.read_through(b"\r\n")
            size = int(line.partition(b";")[0], 16)
            self._forward_bytes(line, size)
            if size == 0:
                break
            self._sink.sendall(self.read_through(b"\r\n"))
        while line != b"\r\n":  # Trailers, such as a checksum, end at an empty line.
            line = self.read_through(b"\r\n")
            self._sink.sendall(line)

    def _forward_bytes(self, framing: bytes, size: int) -> None:
        first = self._take(size)
        self._admit(len(first))
        self._sink.sendall(framing + first)
        size -= len(first)
        step = self._splice_step if self._splice and size > _HEAD_BYTES else self._copy_step
        most = _TURN_BYTES if self._direction.bytes_per_second else _STEP_BYTES
        while size:
            size -= step(min(size, most, int(self._bytes_per_second * _STEP_SECONDS)))

    def _copy_step(self, limit: int) -> int:
        data = self._receive(limit)
        self._admit(len(data))
        self._sink.sendall(data)
        return len(data)

    def _splice_step(self, limit: int) -> int:
        if self._pipe is None:
            self._pipe = os.pipe()
            with contextlib.suppress(PermissionError):  # Over the user's quota: smaller steps.
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _STEP_BYTES)
        moved = left = os.splice(self._source.fileno(), self._pipe[1], limit)
        if not moved:
            raise EOFError
        self._admit(moved)
        while left:
            left -= os.splice(self._pipe[0], self._sink.fileno(), left)
        return moved

    def _admit(self, size: int) -> None:
        """Waits out the bytes' time on the link, and counts them before anyone can see them."""
        now = time.monotonic()
        self._due = max(self._due, now - _CATCH_UP_SECONDS) + size / self._bytes_per_second
        if self._due - now > _SHORTEST_SLEEP_SECONDS:
            time.sleep(self._due - now)
        self._direction.carry(size)

    def _take(self, size: int) -> bytes:
        taken, self._buffered = self._buffered[:size], self._buffered[size:]
        return taken

    def _receive(self, limit: int) -> bytes:
        if data := self._source.recv(limit):
            return data
        raise EOFError


def draw(shape: dict[str, Any], chance: random.Random) -> tuple[float, float]:
    """One request's delay and speed, from the fields of a `benchmarks.link.Shape`."""
    z, points = chance.gauss(), shape["delays"]
    above = min(max(bisect.bisect([point[0] for point in points], z), 1), len(points) - 1)
    (low_z, low), (high_z, high) = points[above - 1 : above + 1]
    delay = low and low * (high / low) ** ((z - low_z) / (high_z - low_z))
    delay += shape["late_seconds"] * (chance.random() < shape["late_share"])
    is_slow = chance.random() < shape["slow_share"]
    return delay, shape["slow_bytes_per_second" if is_slow else "bytes_per_second"]


class _Proxy:
    def __init__(self, upstream_port: int, splice: bool) -> None:
        self._upstream_port = upstream_port
        self._splice = splice and hasattr(os, "splice")
        self._lock = threading.Lock()
        self._shape: dict[str, Any] = {}
        self._chance = random.Random()
        self._requests = 0
        self._down, self._up = _Direction(), _Direction()

    def control(self, client: socket.socket) -> None:
        """Takes a new shape or null, and answers with the counters."""
        with client, client.makefile("rb") as lines:
            shape = json.loads(lines.readline())
            with self._lock:
                if shape is not None:
                    self._shape, self._chance = shape, random.Random(shape["seed"])
                    for direction in (self._down, self._up):
                        direction.bytes_per_second = shape.get("shared_bytes_per_second")
                # A baseline's worker reads this too, so the names must stay.
                moved = {"bytes_down": self._down.count, "bytes_up": self._up.count}
                client.sendall(json.dumps({"requests": self._requests, **moved}).encode())

    def relay(self, client: socket.socket) -> None:
        address = (_HOST, self._upstream_port)
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._up.bytes_per_second:
                for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                    client.setsockopt(socket.SOL_SOCKET, buffer, 4 * _TURN_BYTES)
            asked: deque[tuple[bytes, float]] = deque()
            replies = threading.Thread(
                target=self._relay_replies, args=(server, client, asked), daemon=True
            )
            replies.start()
            self._relay_requests(client, server, asked)
            replies.join()

    def _relay_requests(
        self, client: socket.socket, server: socket.socket, asked: deque[tuple[bytes, float]]
    ) -> None:
        pump = _Pump(client, server, self._up, self._splice)
        with contextlib.closing(pump), contextlib.suppress(EOFError, OSError):
            while True:
                head = pump.read_through(b"\r\n\r\n")
                with self._lock:
                    self._requests += 1
                    delay, rate = draw(self._shape, self._chance)
                asked.append((head.partition(b" ")[0], rate))
                time.sleep(delay)
                pump.forward(head, rate)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_WR)

    def _relay_replies(
        self, server: socket.socket, client: socket.socket, asked: deque[tuple[bytes, float]]
    ) -> None:
        pump = _Pump(server, client, self._down, self._splice)
        with contextlib.closing(pump), contextlib.suppress(EOFError, OSError):
            while True:
                head = pump.read_through(b"\r\n\r\n")
                status = int(head.split(maxsplit=2)[1])
                is_interim = status < 200
                unasked = (b"", self._shape["bytes_per_second"])
                method, rate = asked.popleft() if asked and not is_interim else unasked
                if is_interim or method == b"HEAD" or status in (204, 304):
                    client.sendall(head)
                else:
                    pump.forward(head, rate, length_if_unstated=sys.maxsize)
        for end in (client, server):  # Wakes the other pump.
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _serve(handle: Callable[[socket.socket], None]) -> int:
    """Gives each connection to `handle` on a new thread, and returns the port."""
    listener = socket.create_server((_HOST, 0), backlog=1024)

    def accept() -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=handle, args=(client,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])


if __name__ == "__main__":
    proxy = _Proxy(**json.loads(sys.argv[1]))
    print(_serve(proxy.relay), _serve(proxy.control), flush=True)
    sys.stdin.read()  # Ends with the parent, however that dies.
