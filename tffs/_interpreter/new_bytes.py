"""`bytes` objects that are filled in place."""

import ctypes
import mmap
import sys

HUGE_PAGE = 2 << 20

# Below this size, a copy is quicker than finding a bytes object's address.
_LEAST_IN_PLACE = 128 << 10

# glibc goes on to keep twice as much freed memory as the largest block that it has seen freed.
_LARGEST_GROWTH = 4 << 20

_HEADER_BYTES = bytes.__basicsize__ - 1  # That size counts the NUL after the contents.

# With no text to copy, this leaves the memory untouched. `bytes(size)` would fill it with zeros,
# and so take all of its page faults with the GIL held.
_allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def grow_heap(size: int) -> None:
    """Have malloc get memory for many blocks in one system call, and not in one for each.

    Such a call holds the GIL, and waits for the page faults of the threads that are receiving.
    """
    _allocate(None, min(size, _LARGEST_GROWTH))  # Freed at once, and never filled.


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    """Memory at an address, of any size: only a slice of it is ever used. Keeps `owner` alive."""

    __slots__ = ("owner",)

    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize // 2
    owner: bytes


class NewBytes:
    """Write to `view`, then take the `bytes`, with no copy. What was not written is arbitrary.

    Filling a new `bytes` before anyone else sees it is what Python's own `read` does. The other way
    to do it from Python, `BytesIO.getbuffer`, breaks the collector in some versions.
    """

    __slots__ = ("_data", "view")

    def __init__(self, size: int) -> None:
        self._data: bytes | None = None
        if size < _LEAST_IN_PLACE:
            self.view = memoryview(bytearray(size))
            return
        self._data = _allocate(None, size)
        address = id(self._data) + _HEADER_BYTES
        memory = _Memory.from_address(address)
        memory.owner = self._data
        self.view = memoryview(memory)[:size].cast("B")
        if size >= 2 * HUGE_PAGE and sys.platform == "linux":
            start = address - address % -mmap.PAGESIZE
            length = ctypes.c_size_t(address + size - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)

    def finish(self) -> bytes:
        return self._data or self.view.tobytes()
