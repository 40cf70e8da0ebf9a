"""Ranks that are threads, and shards that are NumPy arrays, so that no torch is needed."""

import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy

from tffs.checkpoints.distributed.process_groups import Shard
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.sharding import shard_box
from tffs.checkpoints.tensors.entries import as_index


class _Link:
    def __init__(self, pipes, rank, size):
        self._pipes, self._rank, self._size = pipes, rank, size

    def reach(self, ranks):
        pass

    def send(self, rank, data):
        self._pipes[self._rank, rank].put(bytes(data))

    def receive(self, rank, data):
        if (got := self._pipes[rank, self._rank].get(timeout=30)) is None:
            raise ConnectionError(f"Lost rank {rank}")
        data[:] = got

    def close(self):
        for rank in range(self._size):
            self._pipes[self._rank, rank].put(None)


def on_ranks(size, work, *, may_fail=False):
    """What `work(group)` returns on each rank, or with `may_fail`, raises."""
    pipes = defaultdict(queue.SimpleQueue)

    def run(rank):
        return work(Ranks(rank, size, lambda: _Link(pipes, rank, size)))

    with ThreadPoolExecutor(size) as pool:
        results = [pool.submit(run, rank) for rank in range(size)]
    return [(may_fail and each.exception()) or each.result() for each in results]


def shard(whole, splits, number, *, zeros=False):
    local = whole[as_index(shard_box(whole.shape, splits, number))]
    return Shard(numpy.zeros_like(local) if zeros else local.copy(), whole.shape, splits, number)


def rows(whole, group, *, zeros=False):
    return shard(whole, ((0, group.size),), group.rank, zeros=zeros)
