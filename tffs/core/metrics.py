"""Running totals of what a FileSystem has done in this process."""

from tffs._forks import repair_after_fork


class Counters:
    """Added to without a lock: CPython does not switch threads inside `counter.field += n`."""

    def __init__(self) -> None:
        self._after_fork()
        repair_after_fork(self)

    def _after_fork(self) -> None:
        self.requests = 0
        self.retries = 0
        self.bytes_fetched = 0
        self.bytes_from_disk = 0
        self.bytes_served = 0
        self.bytes_written = 0
