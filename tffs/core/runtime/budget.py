"""Every limit on one FileSystem's memory and parallel work."""

import os

from tffs.core.runtime.memory import local_ranks, memory_per_rank

_MIB = 1 << 20

# At 25 ms a request, enough to keep two cores busy with small files. One transfer takes half: in a
# sweep there, 24 to 48 loaded alike, and 16 or fewer were slower.
_USUAL_CONNECTIONS = 64

# For one store, from all the ranks of a machine.
_MOST_CONNECTIONS = 1024


class Budget:
    """Sizes are in bytes.

    Only what is kept in the memory tier depends on `memory_cache_size`. Other transfers have
    memory of their own, so they are as parallel with a cache of 0 as with any other. The sizes
    outside the tier suit the usual number of connections, and `widened` gives them for more.
    """

    def __init__(
        self, memory_cache_size: int, block_size: int, max_connections: int | None
    ) -> None:
        self.block_size = block_size

        # The memory tier. A large one also pays for the threads and the allocator's overhead.
        self.blocks = memory_cache_size - max(memory_cache_size - 128 * _MIB, 0) // 20
        self.keeps_blocks = self.blocks >= block_size
        # A longer read would flush the tier, so it goes straight into its destination.
        self.cached_read = max(self.blocks // 4, block_size) if self.keeps_blocks else 0
        # All sequential readers together, usually and at most.
        self.read_ahead = memory_cache_size // 4
        self.widest_read_ahead = self.blocks // 3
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

        # Each store's limit starts at the second of these, and follows its link up to the first.
        self.most_connections = max_connections or _most_connections()
        self.usual_connections = max_connections or min(_USUAL_CONNECTIONS, self.most_connections)
        self.connections = self.usual_connections  # Or the highest limit that a store has now.
        # Reading the disk tier is work for the cores, and more threads only wait for the GIL.
        self.disk_reads_at_once = min(max(os.cpu_count() or 1, 2), 8)

    def widened(self, size: int) -> int:
        """`size` in proportion to the connections, as far as the machine's memory allows."""
        if self.connections <= _USUAL_CONNECTIONS:
            return size
        # 1 GiB in flight carries more than the GIL lets one process move.
        room = min(memory_per_rank() // 16, 1024 * _MIB)
        return max(min(size * self.connections // _USUAL_CONNECTIONS, room), size)


def _most_connections() -> int:
    share = max(_MOST_CONNECTIONS // local_ranks(), 2 * _USUAL_CONNECTIONS)
    descriptors = os.sysconf("SC_OPEN_MAX")  # The soft limit, or -1 if there is none.
    # The rest are for the files that the requests read and write, other stores, and the program.
    return min(share, max(descriptors // 4, 1)) if descriptors > 0 else share
