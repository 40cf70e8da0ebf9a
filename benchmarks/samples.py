"""What is measured in one run of a contender, and summaries over several."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """Memory is in resident bytes. Traffic is None where no proxy counts it."""

    seconds: float
    cpu_seconds: float
    peak_memory: int
    memory_growth: int
    requests: int | None = None
    bytes_down: int | None = None
    bytes_up: int | None = None
    # On the wide link: the same work's first run, in which a client learns the link and connects.
    first_run_seconds: float | None = None
    # On the thin link: the requests that tffs gave up and made again.
    timeouts: int | None = None
    # On the busy link: how long the spinning thread waited for the GIL or a core.
    training_lost_seconds: float | None = None
    # Of a loader: the mean classes in a batch, and the most that one worker's memory grew.
    first_batch_seconds: float | None = None
    classes: float | None = None
    worker_memory: int | None = None
    # Of a model that a loader trained, on other samples.
    error_rate: float | None = None


@dataclass(frozen=True)
class Summary:
    median: float
    low: float
    high: float


def summarize(samples: Sequence[Sample], metric: str) -> Summary | None:
    """Summarizes one field of Sample, or returns None if it was not measured."""
    values = [value for sample in samples if (value := getattr(sample, metric)) is not None]
    return Summary(statistics.median(values), min(values), max(values)) if values else None
