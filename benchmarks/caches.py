"""Micro-benchmarks of the block cache and the stat cache, from 1 to 32 threads."""

import argparse
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tffs.cache.blocks import BlockCache
from tffs.cache.names import FileKey
from tffs.cache.served import Served
from tffs.cache.stats import StatCache

THREAD_COUNTS = (1, 2, 4, 8, 16, 32)
BLOCK_SIZE = 4096
HELD = 10_000
FILE = FileKey(("store", "path"), "version", 2**60)
SERVED = Served()

Operation = Callable[[int], object]


def block_operation(*, hits: bool) -> Operation:
    cache = BlockCache(HELD * BLOCK_SIZE, BLOCK_SIZE, max_age=None, clock=time.monotonic)
    data = bytes(BLOCK_SIZE)
    for index in range(HELD):
        cache.put(FILE, index, data)

    def miss(key: int) -> None:
        for pending in cache.claim(FILE, key * BLOCK_SIZE, key * BLOCK_SIZE + 1, SERVED)[1]:
            cache.fill(pending, data, "store")

    return (lambda key: cache.read(FILE, key % HELD, 0, 64, SERVED)) if hits else miss


def stat_operation(*, hits: bool) -> Operation:
    cache: StatCache[int, int] = StatCache(3600, time.monotonic, max_entries=HELD)
    cache.store(((key, key) for key in range(HELD)), cache.ticket())
    return lambda key: cache.lookup_or_compute(key % HELD if hits else key, lambda: key)


CASES: dict[str, Callable[[], Operation]] = {
    "block hit": lambda: block_operation(hits=True),
    "block miss, fill and evict": lambda: block_operation(hits=False),
    "stat hit": lambda: stat_operation(hits=True),
    "stat miss, store and evict": lambda: stat_operation(hits=False),
}


def seconds_per_operation(operation: Operation, threads: int, count: int) -> float:
    keys = random.Random(0).sample(range(2**40), count)
    together = threading.Barrier(threads + 1)

    def work(share: list[int]) -> None:
        together.wait()
        for key in share:
            operation(key)

    with ThreadPoolExecutor(threads) as pool:
        done = pool.map(work, [keys[start::threads] for start in range(threads)])
        start = time.perf_counter()
        together.wait()
        list(done)
        return (time.perf_counter() - start) / count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.caches", description=__doc__)
    parser.add_argument("--operations", type=int, default=200_000, help="over all threads")
    parser.add_argument("-n", "--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'median µs an operation, by threads':<36}", *(f"{n:>6}" for n in THREAD_COUNTS))
    for name, make in CASES.items():
        medians = [
            statistics.median(
                seconds_per_operation(make(), threads, arguments.operations)
                for _ in range(arguments.repeats)
            )
            for threads in THREAD_COUNTS
        ]
        print(f"{name:<36}", *(f"{seconds * 1e6:>6.2f}" for seconds in medians))


if __name__ == "__main__":
    main()
