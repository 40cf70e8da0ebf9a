"""Opens the sockets of both transports, so that no step hangs and a fork may come at any time.

The resolver has process-wide locks, which a child must not inherit taken. Forks are held off while
it computes, and not while it waits for the network.
"""

import contextlib
import encodings.idna  # noqa: F401 (a first lookup would import it, perhaps during a fork)
import itertools
import queue
import socket
import struct
import threading
import time
from functools import partial
from typing import Any

from tffs.plugin import current_attempt, hold_forks, raised_by_handler
from tffs_s3.http import idle

# A lookup that takes longer than this is waiting for a name server, and holds no lock.
_LOOKUP_HOLD_SECONDS = 0.25

# Closing drops what is still unsent. The kernel would otherwise go on delivering a write that
# was given up, for minutes, and it could land on top of a later one.
_NO_LINGER = struct.pack("ii", 1, 0)

_SLOWEST_BYTES_PER_SECOND = 256

# This much of a body can wait in the buffers of kernels and proxies, where no progress shows. It
# gets one more timeout for each step, so that the first try of 5 s is enough at 0.1 MB/s.
_MOST_BUFFERED, _BUFFERED_STEP = 8 << 20, 400 << 10

# After a large body has arrived, the store still has to store it.
_SLOWEST_INGEST = 2 << 20

# S3 sends a blank every few seconds while it completes an upload or copies, for minutes at times.
BUSY_STORE_SECONDS = 900.0

# How long a name's addresses are reused. S3's DNS records last 5 s.
_ANSWER_SECONDS = 2.0
_recent_answers: dict[tuple[str, int], tuple[float, list[Any]]] = {}
_turns = itertools.count()


class StallDetector:
    """Treats a trickle as a stall, which a socket's timeout alone would not."""

    __slots__ = ("_bytes_due", "_deadline", "_timeout")

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._bytes_due = 0.0
        self._deadline = 0.0

    def note(self, received: int, wanted: int) -> None:
        self._bytes_due -= received
        if self._bytes_due <= 0:
            self._bytes_due = _SLOWEST_BYTES_PER_SECOND * self._timeout
            self._deadline = time.monotonic() + self._timeout
        elif 0 < received < wanted and time.monotonic() > self._deadline:
            raise TimeoutError


def timeout_for_body(timeout: float, size: int) -> float:
    """How long the store may seem silent during a request that sends `size` bytes."""
    return timeout * (1 + min(size, _MOST_BUFFERED) / _BUFFERED_STEP) + size / _SLOWEST_INGEST


def connect(host: str, port: int, timeout: float) -> socket.socket:
    idle.make_room()
    addresses = _addresses(host, port, timeout)
    deadline = time.monotonic() + timeout
    while True:
        family, kind, protocol, _, address = addresses.pop(0)
        share = (deadline - time.monotonic()) / (2 if addresses else 1)
        try:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(family, kind, protocol))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                connection.settimeout(max(share, timeout / 16))
                allow_interrupt(connection)
                connection.connect(address)
                connection.settimeout(timeout)
                on_failure.pop_all()
                return connection
        except OSError as error:
            if not addresses or raised_by_handler(error):
                if error.strerror:
                    error.strerror += f" ({host}:{port})"
                raise


def allow_interrupt(connection: socket.socket) -> None:
    """Let a repeat of the running request end the next wait on this socket."""
    current_attempt().on_interrupt(partial(shut_down, connection))


def shut_down(connection: socket.socket) -> None:
    # A TLS socket's own `shutdown` would drop state that another thread may be using.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _addresses(host: str, port: int, timeout: float) -> list[Any]:
    """A burst of new connections shares one answer, and spreads itself over its addresses."""
    expiry, addresses = _recent_answers.get((host, port), (0.0, []))
    if time.monotonic() >= expiry:
        addresses = _look_up(host, port, timeout)
        _recent_answers[host, port] = (time.monotonic() + _ANSWER_SECONDS, addresses)
        return list(addresses)
    preferred = [address for address in addresses if address[0] == addresses[0][0]]
    first = preferred[next(_turns) % len(preferred)]
    return [first, *(address for address in addresses if address is not first)]


def _look_up(host: str, port: int, timeout: float) -> list[Any]:
    """The resolver has no timeout and ignores Ctrl-C, so it gets a thread of its own."""
    answers: queue.SimpleQueue[list[Any] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            answers.put(error)

    answer = None
    with hold_forks(), contextlib.suppress(queue.Empty):
        try:
            threading.Thread(target=ask, name="tffs-lookup", daemon=True).start()
        except RuntimeError:  # Out of threads, or exiting.
            ask()
        answer = answers.get(timeout=_LOOKUP_HOLD_SECONDS)
    try:
        answer = answers.get(timeout=timeout) if answer is None else answer
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(answer, Exception):
        raise OSError(getattr(answer, "errno", None), f"Cannot look up {host}: {answer}")
    return answer
