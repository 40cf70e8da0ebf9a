"""How much of its machine this process can count on."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator

# torchrun's, Open MPI's, MPICH's and Slurm's count of the ranks on this machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def local_ranks() -> int:
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    return next((int(count[0]) for count in counts if count), 1)


@functools.cache
def memory_per_rank() -> int:
    """The bytes of the machine, or of the container or job, over the ranks that share them."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup")]) // local_ranks()


def cgroup_limits(membership: str, root: str) -> Iterator[int]:
    """The memory limit of this process's control group, and of each one above it."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2.
            steps = [root, controllers, *group.split("/")]
            for depth in range(2, len(steps) + 1):
                if (limit := _read(os.path.join(*steps[:depth], name))).isdigit():
                    yield int(limit)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read()).strip()
    return ""
