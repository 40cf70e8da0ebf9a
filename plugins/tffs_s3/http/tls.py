"""Starts TLS for both transports, so that a fork or an interrupt may come at any time.

OpenSSL has process-wide locks, which a child must not inherit taken. Forks are held off while it
computes, and not while it waits for the network.
"""

import os
import select
import socket
import ssl
import time
from typing import Any

from tffs.plugin import hold_forks
from tffs_s3.http.errors import OUT_OF_DESCRIPTORS
from tffs_s3.http.sockets import allow_interrupt


class GuardedContext:
    """Stands in for an SSL context. It is no subclass, since truststore replaces `ssl`'s class."""

    _context: ssl.SSLContext

    def __init__(self, context: ssl.SSLContext) -> None:
        vars(self)["_context"] = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: object) -> None:
        # urllib3 repeats its settings, which recurses in a context that is older than truststore's.
        if getattr(self._context, name, None) != value:
            setattr(self._context, name, value)

    def load_verify_locations(
        self, cafile: Any = None, capath: Any = None, cadata: Any = None
    ) -> None:
        # urllib3 asks again for each connection, and parsing a whole bundle is slow.
        if getattr(self, "_tffs_loaded", None) != (cafile, capath, cadata):
            is_folder = cafile is not None and os.path.isdir(cafile)
            try:
                with hold_forks():
                    file, folder = (None, cafile) if is_folder else (cafile, capath)
                    self._context.load_verify_locations(file, folder, cadata)
            except OSError as error:
                if error.errno in OUT_OF_DESCRIPTORS:
                    raise
                cause = f"cannot load the CA bundle {cafile or capath!r}: {error}"
                raise ssl.SSLCertVerificationError(1, cause) from error
            self._tffs_loaded = (cafile, capath, cadata)

    def wrap_socket(self, sock: socket.socket, **options: Any) -> ssl.SSLSocket:
        timeout = sock.gettimeout()
        with hold_forks():
            if type(self._context).__module__ != "ssl":
                # Another library's context may check the certificate only in its own handshake.
                return self._context.wrap_socket(sock, **options)
            secured = self._context.wrap_socket(sock, do_handshake_on_connect=False, **options)
        try:
            allow_interrupt(secured)
            secured.setblocking(False)
            _shake_hands(secured, time.monotonic() + (timeout or 60))
            secured.settimeout(timeout)
        except BaseException:
            secured.close()
            raise
        return secured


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
