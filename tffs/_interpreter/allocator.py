"""Keeps glibc from giving memory back to the kernel between one buffer and the next."""

import functools


@functools.cache
def keep_freed_memory(size: int) -> None:
    """From here on, malloc reuses freed blocks of up to `size` bytes, which must be under 32 MiB.

    glibc starts to do so once it has seen a block of that size freed. Until then, page faults took
    a quarter of the time for samples of 110 kB.
    """
    bytes(size)  # Never touched.
