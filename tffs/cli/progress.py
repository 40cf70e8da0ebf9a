"""The progress bar."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import click

from tffs.core.runtime import Progress

# Work that ends sooner shows no bar.
_BAR_DELAY_SECONDS = 0.5

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")

_bars: list[Any] = []


def clear_bars() -> None:
    """Make room for a line of text."""
    for bar in _bars:
        bar.clear()


@contextlib.contextmanager
def progress_bar(
    total: Callable[[], int | None], *, quiet: bool, unit: str = "B"
) -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal. Only then is `total` worked out."""
    if quiet or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.RLock()
    tqdm.set_lock(lock)  # Its own would import multiprocessing.
    bar = tqdm(
        total=total(),
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        leave=False,
        delay=_BAR_DELAY_SECONDS,
        dynamic_ncols=True,
        miniters=0,
        smoothing=0.05,
    )
    done = threading.Event()

    def advance(count: int) -> None:
        with lock:
            if not done.is_set():
                bar.update(count)

    def keep_time() -> None:
        while not done.wait(_BAR_DELAY_SECONDS):
            advance(0)

    _bars.append(bar)
    try:
        threading.Thread(target=keep_time, name="tffs-bar", daemon=True).start()
        yield advance
    finally:
        with lock:
            done.set()
            _bars.remove(bar)
            bar.close()
