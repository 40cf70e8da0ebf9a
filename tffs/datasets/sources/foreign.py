"""The source of a dataset that is not ours, such as a list or Hugging Face's."""

import operator
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy

from tffs.core.runtime import TaskGroup
from tffs.datasets.order.ranges import Integers
from tffs.datasets.sources.source import RawSample, Run, SampleSource


class ForeignSource(SampleSource):
    """Nothing is fetched: decoding a sample calls `dataset[number]`, in a worker if there is one.

    Each sample is a segment, so the samples are shuffled one by one.
    """

    def __init__(self, dataset: Any) -> None:
        _check_map_style(dataset)
        self._dataset, self.name = dataset, type(dataset).__name__
        self.user_parsers = [partial(operator.getitem, dataset)]
        count = len(dataset)
        self._set_segments(numpy.ones(count, numpy.int64), f"{self.name} {count}")

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        return numpy.zeros_like(starts)

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        return [self._raw(number) for number in run.numbers.tolist()]

    def read(self, numbers: list[int], tasks: TaskGroup | None = None) -> list[RawSample]:
        if len(self._dataset) != len(self):
            raise ValueError(
                f"The {self.name} had {len(self)} samples, and has {len(self._dataset)}. "
                "Make a new Loader of it"
            )
        return list(map(self._raw, numbers))

    def _raw(self, number: int) -> RawSample:
        return RawSample(number, self.user_parsers[0], self.name, number, "number")


def _check_map_style(dataset: Any) -> None:
    kind = type(dataset)
    if isinstance(dataset, str | bytes | os.PathLike):
        raise TypeError(f"Expected a dataset, not the path {dataset!r}. Use IndexedDataset(path)")
    is_stream = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    if is_stream or not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"Expected a dataset with __len__ and __getitem__, not {kind.__name__}. "
            "IndexedDataset reads the files of the streaming datasets"
        )
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        first = next(iter(dataset))
        raise TypeError(f"Expected a dataset, not a {kind.__name__}. Pick one, as in [{first!r}]")
