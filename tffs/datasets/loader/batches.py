"""Turns fetched samples into a batch: decodes each, transforms it, and collates them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tffs.datasets.sources.source import RawSample
from tffs.errors import CorruptFileError


class BatchResult(NamedTuple):
    batch: Any
    samples: int
    damage: list[CorruptFileError]
    """Returned rather than raised, since torch strips a worker's error of its file name."""


class BatchMaker(NamedTuple):
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None

    def make(self, raw_samples: list[RawSample]) -> BatchResult:
        samples, damage = [], []
        for raw in raw_samples:
            try:
                samples.append(self._transformed(raw))
            except CorruptFileError as error:
                damage.append(error.with_traceback(None))
        batch = self.collate_fn(samples) if self.collate_fn and samples else samples
        return BatchResult(batch, len(samples), damage)

    def _transformed(self, raw: RawSample) -> Any:
        sample = raw.decode()
        try:
            return sample if self.transform is None else self.transform(sample)
        except CorruptFileError as error:
            raise raw.error(str(error)) from None
        except Exception as error:
            located = raw.error("The transform failed on a sample")
            error.add_note(f"{located.strerror}: {located.filename!r}")
            raise
