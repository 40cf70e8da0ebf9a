"""Opens the sockets of both transports, so that no step hangs and a fork may come at any time.

The resolver and OpenSSL have process-wide locks, which a child must not inherit taken. Forks are
held off while those two compute, and not while they wait for the network.
"""

import contextlib
import encodings.idna  # noqa: F401 (a first lookup would import it, perhaps during a fork)
import itertools
import os
import queue
import select
import socket
import ssl
import struct
import threading
import time
from functools import partial
from typing import Any

from tffs.plugin import current_attempt, hold_forks, raised_by_handler
from tffs_s3.http.errors import OUT_OF_DESCRIPTORS

# A lookup that takes longer than this is waiting for a name server, and holds no lock.
_LOOKUP_HOLD_SECONDS = 0.25

# Closing drops what is still unsent. The kernel would otherwise go on delivering a write that
# was given up, for minutes, and it could land on top of a later one.
_NO_LINGER = struct.pack("ii", 1, 0)

_SLOWEST_BYTES_PER_SECOND = 256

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


class TLSContext(ssl.SSLContext):
    def load_verify_locations(
        self, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        # urllib3 asks again for each connection, and parsing a whole bundle is slow.
        if vars(self).get("_loaded") != (cafile, capath, cadata):
            is_folder = cafile is not None and os.path.isdir(cafile)
            try:
                with hold_forks():
                    file, folder = (None, cafile) if is_folder else (cafile, capath)
                    super().load_verify_locations(file, folder, cadata)
            except OSError as error:
                if error.errno in OUT_OF_DESCRIPTORS:
                    raise
                cause = f"cannot load the CA bundle {cafile or capath!r}: {error}"
                raise ssl.SSLCertVerificationError(1, cause) from error
            self._loaded = (cafile, capath, cadata)

    def wrap_socket(self, sock: socket.socket, **options: Any) -> ssl.SSLSocket:  # type: ignore[override]
        timeout = sock.gettimeout()
        with hold_forks():
            secured = super().wrap_socket(sock, do_handshake_on_connect=False, **options)
        try:
            allow_interrupt(secured)
            secured.setblocking(False)
            _shake_hands(secured, time.monotonic() + (timeout or 60))
            secured.settimeout(timeout)
        except BaseException:
            secured.close()
            raise
        return secured


def connect(host: str, port: int, timeout: float) -> socket.socket:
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


def _shake_hands(connection: ssl.SSLSocket, deadline: float) -> None:
    while True:
        try:
            with hold_forks():
                return connection.do_handshake()
        except ssl.SSLWantReadError:
            event = select.POLLIN
        except ssl.SSLWantWriteError:
            event = select.POLLOUT
        poller = select.poll()
        poller.register(connection, event)
        if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
            raise TimeoutError
