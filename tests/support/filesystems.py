"""FileSystems whose time a test controls."""

import random

from tffs.core import Components, read_settings
from tffs.core.filesystem import from_components
from tffs.core.store import Controller, HedgePolicy, RetryPolicy

# Repeats about every other request, and abandons many bodies, to put hedging itself to the test.
EAGER_HEDGING = HedgePolicy(
    median_factor=0.5,
    tail_factor=0,
    shortest_wait=0.002,
    first_wait=0.002,
    per_second=1e6,
    tick=0.001,
)


class RestlessController(Controller):
    """Moves the limit after every request, to put all that follows the limit to the test."""

    def __init__(self, usual, most, clock):
        super().__init__(usual, most, clock)
        self._chance = random.Random(0)

    def record(self, request, size, in_flight):
        self.limit = min(self._chance.choice([2, 3, 8, 64, 200]), self._most)
        return True


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def tick(self, seconds):
        self.now += seconds


def new_filesystem(
    clock,
    *,
    retry=None,
    hedging=None,
    controller=Controller,
    options=None,
    retry_time=0,
    **settings,
):
    """Time stands still unless `clock` is ticked, so nothing is late. Retries do not sleep."""
    retry = retry or RetryPolicy(sleep=lambda seconds: None)
    hedging = hedging or HedgePolicy(clock=clock)
    settings = read_settings(options, retry_time=retry_time, **settings)
    injected = {"retry": retry, "hedging": hedging, "controller": controller}
    return from_components(Components(settings, clock=clock, **injected))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def put_files(bucket, count, size=100):
    """The paths and contents of files that all differ."""
    contents = [noise(size + number, number) for number in range(count)]
    return [bucket.put(f"file-{n}", data) for n, data in enumerate(contents)], contents
