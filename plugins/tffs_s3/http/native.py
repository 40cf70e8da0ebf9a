"""Sends and receives through ctypes, to take the GIL far less often than `socket` and `ssl` do.

Beside a thread that is running Python, each call that releases the GIL waits 5 ms to get it back.
`ssl` makes such a call for every 16 KiB record, and `socket` makes two for every operation. Here,
one call into libssl decrypts all that has arrived, and a small transfer keeps the GIL throughout.
Beside a busy thread, 548 MB took 0.76 s this way, and 3.24 s through `ssl`.

`ssl` still makes each connection, so every decision about trust is its own. Descriptors are
non-blocking, and all waiting is in Python's `poll`, which Ctrl-C and a shutdown both end. Where
libssl is hidden, or `ssl` is laid out otherwise than expected, `ssl` does the reading.
"""

import _ssl
import contextlib
import ctypes
import errno
import functools
import os
import re
import select
import socket
import ssl
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from ctypes import (
    byref,
    c_char,
    c_char_p,
    c_int,
    c_long,
    c_size_t,
    c_ssize_t,
    c_uint64,
    c_ulong,
    c_void_p,
)
from typing import Any, NamedTuple

# A call that moves this much or less takes microseconds, and so keeps the GIL.
_SMALL = 64 << 10

_LARGEST_READ = 1 << 30  # libssl takes the size as an `int`.

# libssl asks the kernel for this much at a time, in place of two calls for each record.
_READ_AHEAD = 64 << 10

# A large read sleeps until most of its bytes are in, but no longer than this, so that a slow
# connection still shows its progress.
_BATCH_SECONDS = 0.1
_LARGEST_BATCH = 1 << 20  # The kernel holds this much for each connection meanwhile.

# libssl may already hold this much of the next record, which the kernel cannot count.
_LARGEST_RECORD = 17 << 10

# Older kernels can leave a reader asleep on a full receive buffer that is below SO_RCVLOWAT.
_KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
_CAN_BATCH = sys.platform == "linux" and _KERNEL >= (5, 10)

# Each function's result, and then its arguments.
_LIBC = {
    "recv": (c_ssize_t, c_int, c_void_p, c_size_t, c_int),
    "send": (c_ssize_t, c_int, c_char_p, c_size_t, c_int),
}
_LIBSSL = {
    "BIO_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "BIO_f_buffer": (c_void_p,),
    "BIO_f_ssl": (c_void_p,),
    "BIO_free_all": (None, c_void_p),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_read": (c_int, c_void_p, c_void_p, c_int),
    "ERR_clear_error": (None,),
    "ERR_peek_last_error": (c_ulong,),
    "ERR_reason_error_string": (c_char_p, c_ulong),
    "OpenSSL_version": (c_char_p, c_int),
    "SSL_get_error": (c_int, c_void_p, c_int),
    "SSL_get_ex_data": (c_void_p, c_void_p, c_int),
    "SSL_set_default_read_buffer_len": (None, c_void_p, c_size_t),
    "SSL_set_options": (c_uint64, c_void_p, c_uint64),
    "SSL_set_quiet_shutdown": (None, c_void_p, c_int),
    "SSL_set_read_ahead": (None, c_void_p, c_int),
    "SSL_up_ref": (c_int, c_void_p),
    "SSL_write": (c_int, c_void_p, c_char_p, c_int),
}
_BIO_C_SET_SSL, _BIO_CLOSE = 109, 1

# glibc opens this library to end a daemon thread at exit, and aborts the process if our connections
# have taken every descriptor. So it is loaded before the first connection.
with contextlib.suppress(OSError):
    ctypes.CDLL("libgcc_s.so.1")


class _CLibrary(NamedTuple):
    """One C library, loaded twice. Its index is whether calls release the GIL."""

    keeping_gil: ctypes.CDLL
    releasing_gil: ctypes.CDLL


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.view = memoryview(bytearray(_SMALL))


_scratch = _Scratch()


class NativeSocket:
    """Stands in for a connected socket that has a timeout. One thread uses it at a time."""

    _least_batch = 512 << 10  # Waiting for whole blocks made a plain stream a tenth slower.

    def __init__(self, inner: socket.socket) -> None:
        self.inner = inner
        self.gettimeout, self.settimeout = inner.gettimeout, inner.settimeout
        self.send, self.fileno, self.close = inner.send, inner.fileno, inner.close
        self._body_size = self._body_received = 0
        self._is_drained = False
        self._has_just_sent = False
        self._library = _libc()
        self.releases_gil = False  # Even for a small transfer.
        self._poller = select.poll()
        self._poller.register(inner, select.POLLIN)

    def sendall(self, data: bytes) -> None:
        self._has_just_sent = True
        sent = self._send_now(data) if len(data) <= _SMALL else 0
        if sent < len(data):
            self.inner.sendall(data[sent:])  # This waits for space, or meets the error again.

    def expect_body(self, size: int, received: int) -> None:
        self._body_size, self._body_received = size, received

    def recv(self, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        return buffer[: self.recv_into(buffer)].tobytes()

    def recv_arrived(self) -> memoryview | None:
        """Like `recv`, but None in place of a wait. This thread's next call reuses the memory."""
        self._has_just_sent = False
        count = self._receive_now(_scratch.view)
        return None if count is None else _scratch.view[:count]

    def recv_into(self, buffer: memoryview) -> int:
        """Returns what has arrived, up to the buffer's size, or 0 at the end of the stream."""
        buffer = buffer[:_LARGEST_READ]
        is_empty = self._has_just_sent or self._is_drained
        if is_empty or (count := self._receive_now(buffer)) is None:
            count = self._wait_and_receive(buffer)
        self._is_drained = count < len(buffer)
        self._body_received += count
        return count

    def _wait_and_receive(self, buffer: memoryview) -> int:
        timeout = self.gettimeout() or 0
        deadline = time.monotonic() + timeout
        if self._has_just_sent:  # The reply cannot be here yet, so trying first would be wasted.
            self._has_just_sent = False
            self._poll(timeout)
        else:
            self._wait_for_batch(len(buffer), min(timeout, _BATCH_SECONDS))
        while (count := self._receive_now(buffer)) is None:
            if (left := deadline - time.monotonic()) <= 0 or not self._poll(left):
                raise TimeoutError
        return count

    def _wait_for_batch(self, size: int, seconds: float) -> None:
        """Without this, a network that is slower than the CPU wakes the reader for each packet."""
        # A body's small reads share a sleep. It ends where the core's timed steps do, or one of
        # those would seem late.
        done = self._body_received
        size = max(size, min(self._body_size - done, _LARGEST_BATCH - done % _LARGEST_BATCH))
        if size <= self._least_batch:
            return
        least = min(size, _LARGEST_BATCH) - _LARGEST_RECORD if _CAN_BATCH else 1
        self.inner.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, least)
        try:
            self._poll(seconds)
        finally:
            self.inner.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def _poll(self, seconds: float) -> bool:
        self._descriptor()  # After a close, the number may be another file's.
        return bool(self._poller.poll(seconds * 1000))

    def _descriptor(self) -> int:
        if (descriptor := self.fileno()) < 0:
            raise OSError(errno.EBADF, "the connection is closed")
        return descriptor

    def _send_now(self, data: bytes) -> int:
        """How much was sent without waiting. An error counts as nothing sent."""
        library = self._library[self.releases_gil]
        return max(int(library.send(self._descriptor(), data, len(data), 0)), 0)

    def _receive_now(self, buffer: memoryview) -> int | None:
        """None if nothing has arrived."""
        target, size = byref(c_char.from_buffer(buffer)), len(buffer)
        library = self._library[self.releases_gil or size > _SMALL]
        count: int = library.recv(self._descriptor(), target, size, 0)
        if count >= 0:
            return count
        if (number := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
            return None
        raise OSError(number, os.strerror(number))


class NativeTLSSocket(NativeSocket):
    """Takes over the reading of a connection whose handshake `ssl` has completed.

    The loop over records is OpenSSL's own: a buffer BIO reads from the SSL BIO under it until the
    caller's memory is full or the socket is empty. It may keep a few bytes back, so all reads must
    go through it.
    """

    _least_batch = _SMALL

    def __init__(self, inner: ssl.SSLSocket) -> None:
        super().__init__(inner)
        self._failure: tuple[Any, ...] | None = None
        self._library = _libssl()
        # `inner` drops this object when it is closed, perhaps while libssl is still reading.
        self._owner = getattr(inner, "_sslobj", None)
        lib = self._library.keeping_gil
        self._ssl = _ssl_pointer(lib, self._owner, inner.context)
        self._bio = lib.BIO_new(lib.BIO_f_buffer())
        free = weakref.finalize(self, lib.BIO_free_all, self._bio)
        free.atexit = False  # A daemon thread may be reading then.
        self._unless_freed = weakref.ref(self)
        decrypter = self._bio and lib.BIO_new(lib.BIO_f_ssl())
        if not decrypter:
            raise MemoryError
        # Otherwise a forked child that frees this sends close_notify, ending its parent's session.
        lib.SSL_set_quiet_shutdown(self._ssl, 1)
        # As `ssl` does, take a bare close for the end of the stream. HTTP notices a cut body.
        lib.SSL_set_options(self._ssl, getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0))
        lib.SSL_up_ref(self._ssl)
        lib.BIO_ctrl(decrypter, _BIO_C_SET_SSL, _BIO_CLOSE, self._ssl)
        lib.BIO_push(self._bio, decrypter)
        lib.SSL_set_read_ahead(self._ssl, 1)
        lib.SSL_set_default_read_buffer_len(self._ssl, _READ_AHEAD)

    def _descriptor(self) -> int:
        # The garbage collector frees the BIO before it runs `__del__` methods, which may read.
        if self._unless_freed() is None:
            self.close()
        if (descriptor := self.fileno()) < 0:
            raise OSError(errno.EBADF, "the connection is closed")
        return descriptor

    def _send_now(self, data: bytes) -> int:
        self._descriptor()  # libssl keeps the number, which after a close may be another file's.
        count = 0
        try:
            count = self._library[self.releases_gil].SSL_write(self._ssl, data, len(data))
        finally:
            if count <= 0:
                self._library.keeping_gil.ERR_clear_error()
        return max(count, 0)

    def recv_pieces(self, pieces: Iterable[memoryview], most: int) -> int:
        """Fill the pieces with up to `most` of the bytes that have arrived, with little Python."""
        if self._is_drained:
            return 0
        count = self._decrypt(pieces, most) or 0
        self._is_drained = count < most
        self._body_received += count
        return count

    def _receive_now(self, buffer: memoryview) -> int | None:
        return self._decrypt((buffer,), len(buffer))

    def _decrypt(self, pieces: Iterable[memoryview], most: int) -> int | None:
        self._descriptor()
        if self._failure is None:
            lib, left, has_ended = self._library.keeping_gil, most, True
            lib.ERR_clear_error()
            try:
                for piece in pieces:
                    size = min(len(piece), left)
                    read = self._library[self.releases_gil or size > _SMALL].BIO_read
                    ctypes.set_errno(0)
                    count = max(read(self._bio, byref(c_char.from_buffer(piece)), size), 0)
                    left -= count
                    if count < size or not left:
                        break
                has_ended = left > 0 and self._check_end(ctypes.get_errno())
            finally:
                if has_ended:
                    lib.ERR_clear_error()  # `ssl` and `hashlib` share this thread's error queue.
            if left < most:  # These bytes are authentic. A failure after them is the next call's.
                return most - left
            if self._failure is None:
                return 0 if has_ended else None
        kind, *arguments = self._failure
        raise kind(*arguments)

    def _check_end(self, number: int) -> bool:
        """After a short read, whether the stream has ended. Records a failure in `_failure`."""
        lib = self._library.keeping_gil
        state = lib.SSL_get_error(self._ssl, -1)
        if state == ssl.SSL_ERROR_WANT_READ:
            return False
        if state == ssl.SSL_ERROR_SYSCALL and number:
            self._failure = (OSError, number, os.strerror(number))
        elif state not in (ssl.SSL_ERROR_ZERO_RETURN, ssl.SSL_ERROR_SYSCALL):
            reason = lib.ERR_reason_error_string(lib.ERR_peek_last_error()) or b"read failed"
            self._failure = (ssl.SSLError, state, f"TLS: {reason.decode()}")
        return True


def why_no_fast_tls() -> str | None:
    """None if `NativeTLSSocket` is safe on this Python."""
    try:
        _libssl()
    except NotImplementedError as error:
        return str(error)
    return None


@functools.cache
def _libc() -> _CLibrary:
    return _load(None, _LIBC)


@functools.cache
def _libssl() -> _CLibrary:
    """The very library that `ssl` uses. Raises NotImplementedError, with the reason, if unsure."""
    if sys.implementation.name != "cpython":
        raise NotImplementedError("this Python is not CPython")
    try:
        library = _load(getattr(_ssl, "__file__", None), _LIBSSL)
    except (AttributeError, OSError):
        raise NotImplementedError("this Python does not expose its OpenSSL's functions") from None
    if library.keeping_gil.OpenSSL_version(0).decode() != ssl.OPENSSL_VERSION:
        raise NotImplementedError("this process has more than one OpenSSL")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    probe = context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="probe")
    _ssl_pointer(library.keeping_gil, getattr(probe, "_sslobj", None), probe.context)
    return library


def _load(path: str | None, signatures: dict[str, Any]) -> _CLibrary:
    both = _CLibrary(ctypes.PyDLL(path, use_errno=True), ctypes.CDLL(path, use_errno=True))
    for library in both:
        for name, (result, *arguments) in signatures.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    return both


def _ssl_pointer(lib: ctypes.CDLL, owner: object, context: ssl.SSLContext) -> int:
    """The `SSL *` inside one of `ssl`'s objects, which Python has no public way to give.

    The object's fields begin with its socket, that pointer and its context. Both neighbours are
    checked before the pointer is followed, and what it leads to must point back at the object.
    """
    fields = c_void_p * 3
    if type(owner).__basicsize__ >= object.__basicsize__ + ctypes.sizeof(fields):
        first, pointer, third = fields.from_address(id(owner) + object.__basicsize__)
        sockets = map(id, weakref.getweakrefs(getattr(owner, "owner", None)))
        is_in_place = (first is None or first in sockets) and third == id(context)
        if is_in_place and pointer and lib.SSL_get_ex_data(pointer, 0) == id(owner):
            return pointer
    raise NotImplementedError("this Python's ssl module is not laid out as tffs expects")
