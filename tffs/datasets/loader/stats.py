"""Counts what a Loader has handed out, how long its loop waited, and where the bytes came from."""

import time
from collections.abc import Iterator
from typing import TypeVar

from tffs.core.runtime import Served

Item = TypeVar("Item")


class LoaderStats:
    def __init__(self) -> None:
        self.samples = 0
        self._seconds = {"wait": 0.0, "fetch": 0.0}
        self._served = Served()

    def tally(self, parent: Served) -> Served:
        """One that counts bytes both for this loader and in `parent`, which is a FileSystem's."""
        both = Served(parent)
        both.tallies += self._served.tallies
        return both

    def timed(self, items: Iterator[Item], name: str) -> Iterator[Item]:
        start = time.perf_counter()
        for item in items:
            self._seconds[name] += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    def as_dict(self) -> dict[str, float]:
        wait, fetch = self._seconds["wait"], self._seconds["fetch"]
        return {
            "samples": self.samples,
            "wait_seconds": wait,
            "fetch_seconds": fetch,
            "transform_seconds": max(wait - fetch, 0.0),
            **self._served.as_dict(),
        }
