"""The `progress=` option: True for a bar on stderr, or a function of the bytes just moved."""

import contextlib
import threading
from collections.abc import Iterator

from tffs.core.runtime import Progress, bytes_bar
from tffs.errors import hide_secrets
from tffs.formats.urls import base_name

ProgressOption = bool | Progress | None


@contextlib.contextmanager
def reporting(option: ProgressOption, path: str, total: int) -> Iterator[Progress | None]:
    """Yields a function that threads may share. Its reports add up to exactly `total`."""
    if not option:
        yield None
        return
    with contextlib.ExitStack() as stack:
        if callable(option):
            report = option
        else:
            report = stack.enter_context(
                bytes_bar(base_name(hide_secrets(path).rstrip("/")), total)
            )
        lock, left = threading.Lock(), total

        def advance(count: int) -> None:
            nonlocal left
            with lock:
                if count := min(count, left):
                    left -= count
                    report(count)

        yield advance
        advance(total)  # Compressed and shared tensors take fewer bytes to read than they hold.
