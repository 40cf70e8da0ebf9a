"""The caches' books, checked against what they really hold."""

import os


def check_memory_tier(cache):
    with cache._lock:
        blocks = [block for file in cache._files.values() for block in file.values()]
        assert all(cache._files.values())
        queues = cache._queues.main, cache._queues.arriving, cache._queues.window
        assert len(blocks) == sum(len(queue.order) for queue in queues)
        assert all(block in block.queue.order for block in blocks)
        assert all((block.data is None) != (block.pending is None) for block in blocks)
        assert all(len(block.data or b"") <= block.charge for block in blocks)
        assert all(block.buffer is None for block in blocks if block.data is not None)
        assert cache.used == sum(block.charge for block in blocks) <= cache.capacity
        assert all(queue.size == sum(block.charge for block in queue.order) for queue in queues)
        assert all(cache.holds_below(p[: p.rfind("/") + 1]) for _, p in cache._files if "/" in p)
        filled = {block for block in blocks if block.data is not None}
        assert set(cache._added) == (filled if cache.max_age else set())


def entry_files(directory):
    return sorted(directory.rglob("*.block"))


def bytes_on_disk(directory):
    """The entries' sizes less their holes, each rounded up to a page as a disk does."""
    statuses = map(os.stat, entry_files(directory))
    return sum(-(-min(s.st_size, s.st_blocks * 512) // 4096) * 4096 for s in statuses)
