"""Views of callers' memory, and `bytes` objects that are filled in place."""

import contextlib
import io
import mmap
from typing import Any

_HUGE_PAGE = 2 << 20


def byte_view(buffer: Any, *, writable: bool = False) -> memoryview:
    """A flat view of any bytes-like object. Data to be read is copied if it has gaps."""
    try:
        view = memoryview(buffer)
    except ValueError:  # NumPy cannot export bfloat16, float8 or dates, but can re-view them.
        view = memoryview(buffer.view(f"V{buffer.itemsize}"))
    if writable and (view.readonly or not view.c_contiguous):
        raise TypeError("The buffer must be writable and C-contiguous")
    if not view.nbytes:
        return memoryview(bytearray())
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


def new_memory(size: int) -> bytearray | mmap.mmap:
    """Writable memory to receive into. In huge pages, which cost far less to touch, if it can."""
    if size < _HUGE_PAGE:
        return bytearray(size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class NewBytes:
    """Write to `view`, then take the `bytes`. BytesIO hands over its memory without a copy."""

    __slots__ = ("_memory", "view")

    def __init__(self, size: int) -> None:
        self._memory = io.BytesIO(bytes(size))
        self.view = self._memory.getbuffer()

    def finish(self) -> bytes:
        self.view.release()
        return self._memory.getvalue()
