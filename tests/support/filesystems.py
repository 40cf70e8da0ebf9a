"""FileSystems whose time a test controls."""

import random

from tffs.core.engine import Engine
from tffs.core.filesystem import from_engine
from tffs.core.retries import RetryPolicy
from tffs.core.settings import read_settings


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def tick(self, seconds):
        self.now += seconds


def new_filesystem(clock, *, retry=None, options=None, **settings):
    """Time stands still unless `clock` is ticked, and retries do not sleep."""
    retry = retry or RetryPolicy(sleep=lambda seconds: None)
    return from_engine(Engine(read_settings(options, **settings), clock=clock, retry=retry))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)
