"""Whether a model learns as well when each rank keeps its share as when shares are dealt anew.

Eight ranks train one linear probe. Each centres its own batch, as BatchNorm does, which hurts if a
rank sees few classes. A sample is a label and features, and a hole that makes it an image's size.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.row import Row, SelfTimed, Work
from benchmarks.rows._loaders import IMAGES
from benchmarks.targets import Extra
from benchmarks.venue import Venue

RANKS, BATCH_SIZE, EPOCHS, SEEDS, FEATURES = 8, 16, 3, 5, 64
CENTRES = np.random.default_rng(0).standard_normal((IMAGES.shards, FEATURES)) * 0.35

Steps = Callable[[Venue, int], Iterator[Any]]
"""Takes a seed. Gives each step's samples, in an array with a row for each rank."""


def samples(per_class: int, seed: int) -> Any:
    labels = np.repeat(np.arange(IMAGES.shards), per_class)
    noise = np.random.default_rng(seed).standard_normal((len(labels), FEATURES))
    return np.column_stack([labels, CENTRES[labels] + noise]).astype("f4")


def prepare(venue: Venue) -> None:
    for shard, own in enumerate(np.split(samples(IMAGES.per_shard, 1), IMAGES.shards)):
        with (venue.scratch / f"{shard:02}.bin").open("wb") as file:
            for number, sample in enumerate(own):
                file.seek(number * IMAGES.sample_bytes)
                file.write(sample.tobytes())
            file.truncate(len(own) * IMAGES.sample_bytes)


def from_loaders(venue: Venue, seed: int, **changes: Any) -> Iterator[Any]:
    from tffs.datasets import Loader, TokenDataset

    dataset = TokenDataset(f"{venue.scratch}/*.bin", length=IMAGES.sample_bytes // 4, dtype="f4")
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "seed": seed, "world_size": RANKS}
    loaders = [Loader(dataset, rank=rank, **options) for rank in range(RANKS)]
    for _ in range(EPOCHS):
        shares = []
        for loader in loaders:
            loader.load_state_dict(loader.state_dict() | changes)
            shares.append([np.stack([each[: 1 + FEATURES] for each in batch]) for batch in loader])
        yield from np.stack(shares, axis=1)


def from_numpy(venue: Venue, seed: int, *, shuffle: bool) -> Iterator[Any]:
    data, generator = samples(IMAGES.per_shard, 1), np.random.default_rng(seed)
    for _ in range(EPOCHS):
        order = generator.permutation(data) if shuffle else data
        yield from order.reshape(-1, RANKS, BATCH_SIZE, 1 + FEATURES)


def error_rate(steps: Iterator[Any]) -> float:
    weights = np.zeros((FEATURES, IMAGES.shards))
    for step in steps:
        labels, features = step[..., 0].astype(int).ravel(), step[..., 1:]
        features = (features - features.mean(axis=1, keepdims=True)).reshape(-1, FEATURES)
        chances = np.exp(features @ weights)
        chances /= chances.sum(axis=1, keepdims=True)
        chances[np.arange(len(labels)), labels] -= 1
        weights -= 0.5 * features.T @ chances / len(labels)
    test = samples(500, 2)
    return float(np.mean((test[:, 1:] @ weights).argmax(axis=1) != test[:, 0]))


def contender(steps: Steps, venue: Venue) -> Work:
    def work() -> SelfTimed:
        start = time.perf_counter()
        rate = statistics.mean(error_rate(steps(venue, seed)) for seed in range(SEEDS))
        return SelfTimed(time.perf_counter() - start, rate, {"error_rate": rate})

    return work


row = Row(
    title="A linear probe after three epochs on eight ranks, from 40 shards of one class each",
    prepare=prepare,
    check=lambda rate, venue: 0 < rate < 1,
    targets=[Extra("error_rate", 0.01, ["tffs-dealt-anew"])],
    uses_store=False,
    repeats=1,
    contenders={
        "tffs": partial(contender, from_loaders),
        # A state of version 1 runs its epoch in the order of tffs 0.2.
        "tffs-dealt-anew": partial(contender, partial(from_loaders, version=1)),
        "numpy-shuffled": partial(contender, partial(from_numpy, shuffle=True)),
        "numpy-sorted": partial(contender, partial(from_numpy, shuffle=False)),
    },
)
