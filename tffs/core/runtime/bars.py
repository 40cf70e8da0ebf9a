"""A progress bar for a library call, which leaves the program's own state alone."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tffs._interpreter.forks import hold_forks
from tffs.core.runtime.metrics import Progress


@contextlib.contextmanager
def bytes_bar(title: str, total: int, **options: Any) -> Iterator[Progress]:
    """Draws on standard error. Threads may share what it yields. `options` are tqdm's."""
    with hold_forks():
        from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # Its thread would outlive the bar.

    # tqdm's own lock settles multiprocessing's start method, so `set_start_method` would raise.
    Bar.set_lock(lock := threading.RLock())
    with Bar(desc=title, total=total, unit="B", unit_scale=True, miniters=1, **options) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
