"""Views of callers' memory, and new memory to receive into."""

import contextlib
import mmap
from typing import Any

from tffs._interpreter.new_bytes import HUGE_PAGE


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


def new_memory(size: int) -> memoryview:
    """Writable memory to receive into. In huge pages, which cost far less to touch, if it can."""
    if size < HUGE_PAGE:
        return memoryview(bytearray(size))
    # The kernel joins mappings that are alike and adjacent, so neighbours share a huge page.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
