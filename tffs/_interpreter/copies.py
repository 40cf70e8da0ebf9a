"""Copies bytes between buffers while other threads run."""

import ctypes
from typing import cast

# Beside a thread that is running Python, getting the GIL back takes 5 ms. So a shorter copy, which
# takes about a millisecond even into new pages, keeps it.
_RELEASE_GIL_FROM = 4 << 20

_Buffer = ctypes.c_void_p * 16  # Room for a Py_buffer, whose first field is the address.

_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _Buffer, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, _Buffer)(("PyBuffer_Release", ctypes.pythonapi))


def copy_into(target: memoryview, source: memoryview) -> None:
    """`target[:] = source`, for flat views of bytes. No other thread may release the views."""
    if len(source) < _RELEASE_GIL_FROM or len(source) != len(target):
        target[:] = source
    else:
        ctypes.memmove(
            ctypes.byref(ctypes.c_char.from_buffer(target)), _address(source), len(source)
        )


def _address(view: memoryview) -> int:
    """ctypes itself gives only that of writable memory."""
    buffer = _Buffer()
    try:
        _get_buffer(view, buffer, 0)
        return cast(int, buffer[0])
    finally:
        _release_buffer(buffer)  # It does nothing to one that is still all zeros.
