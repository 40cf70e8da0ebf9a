"""Every limit on one FileSystem's memory and parallel work."""

import os

_MIB = 1 << 20


class Budget:
    """Sizes are in bytes.

    Only what is kept in the memory tier depends on `memory_cache_size`. Other transfers have
    memory of their own, so they are as parallel with a cache of 0 as with any other.
    """

    def __init__(self, memory_cache_size: int, block_size: int, max_connections: int) -> None:
        self.block_size = block_size

        # The memory tier. A large one also pays for the threads and the allocator's overhead.
        self.blocks = memory_cache_size - max(memory_cache_size - 128 * _MIB, 0) // 20
        self.keeps_blocks = self.blocks >= block_size
        # A longer read would flush the tier, so it goes straight into its destination.
        self.cached_read = max(self.blocks // 4, block_size) if self.keeps_blocks else 0
        # All sequential readers together, and one of them. The second covers 25 ms of latency
        # and the transfer at 1.5 GB/s. In a sweep, a quarter of it streamed more slowly.
        self.read_ahead = memory_cache_size // 4
        self.read_ahead_window = 128 * _MIB
        # The starts of a dataset's next files.
        self.next_files = min(self.blocks // 8, 32 * _MIB)

        # Entries in the stat cache: as many as the smallest files that the tier can hold.
        self.stats = max(memory_cache_size // 2048, 10_000)

        # Outside the memory tier.
        self.first_request = _MIB  # Fetched before a file's size is known.
        self.read_many = 128 * _MIB  # For small files, and as much again for large ones.
        self.copy_ahead = 128 * _MIB
        # For all writers of the process: 24 parts of 8 MiB. In a sweep, 16 to 32 wrote alike.
        self.parts_in_flight = 192 * _MIB

        self.connections = max_connections
        # For one transfer, which leaves room for others. 32 at 90 MB/s are 23 Gb/s. In a sweep,
        # 24 to 48 loaded alike, and 16 or fewer were slower.
        self.requests_at_once = max(min(max_connections, 32), max_connections // 2)
        # Reading the disk tier is work for the cores, and more threads only wait for the GIL.
        self.disk_reads_at_once = min(max(os.cpu_count() or 1, 2), 8)
