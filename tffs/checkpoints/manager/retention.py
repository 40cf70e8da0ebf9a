"""Which steps of a run are kept."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

Metrics = Mapping[int, Mapping[str, float]]
"""The metrics of each step."""


class Retention:
    """The checked rules of a CheckpointManager. Its attributes are that class's arguments."""

    def __init__(
        self,
        keep: int | None,
        keep_every: int | None,
        keep_best: int | None,
        monitor: str | None,
        mode: str,
    ) -> None:
        self.keep = _count(keep, "keep")
        self.keep_every = _count(keep_every, "keep_every")
        self.keep_best = _count(keep_best, "keep_best")
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric, not {monitor!r}")
        if keep_best and monitor is None:
            raise ValueError("keep_best needs monitor=, the name of the metric to compare")
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        self.monitor = monitor
        self.mode = mode

    def unwanted(self, steps: Collection[int], metrics: Metrics) -> set[int]:
        """The steps that no rule keeps. Only `keep_best` looks at `metrics`."""
        if not (self.keep or self.keep_every or self.keep_best):
            return set()
        older = sorted(steps)[: -(self.keep or 1)]
        unwanted = {step for step in older if not self.keep_every or step % self.keep_every}
        if not self.keep_best:
            return unwanted
        # Any step may be the best while none has a score, and so may one whose metrics are unknown.
        best = self.ranked(metrics)[: self.keep_best]
        return unwanted.intersection(metrics).difference(best) if best else set()

    def ranked(self, metrics: Metrics) -> list[int]:
        """The steps that have a score, best first. Of equals, the earliest is first."""
        sign = 1 if self.mode == "min" else -1
        scores = [
            (sign * value, step)
            for step, values in metrics.items()
            for name, value in values.items()
            if name == self.monitor and value == value  # NaN is no score.
        ]
        return [step for _, step in sorted(scores)]


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {number}")
    return number


def _count(value: Any, name: str) -> int | None:
    return None if value is None else whole_number(value, name, 1)
