"""The state behind a FileSystem, and the step from a path to one version of a file."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from stat import S_ISREG
from typing import TYPE_CHECKING, TypeVar

from tffs._forks import hold_forks, repair_after_fork
from tffs.cache.blocks import BlockCache, FileKey, Name
from tffs.cache.stats import StatCache, Ticket
from tffs.core.cached import CachedSnapshot
from tffs.core.cancellation import Scope
from tffs.core.descriptors import DescriptorSnapshot
from tffs.core.metrics import Counters
from tffs.core.pipeline import Allowance
from tffs.core.pool import Pool
from tffs.core.readahead import Streams
from tffs.core.retries import RetryPolicy
from tffs.core.settings import Settings
from tffs.core.snapshot import Snapshot
from tffs.core.stores import Location, Stores
from tffs.core.streams import RangeStream
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Stat, as_directory

if TYPE_CHECKING:
    from tffs.cache.disk import DiskCache
    from tffs.core.tracing import Trace

Result = TypeVar("Result")

# A file that is replaced during this many reads in a row is reported as changing.
RESTARTS = 8

# The most that the request which learns a file's size may bring. The rest goes in parallel.
_LARGEST_FIRST_REQUEST = 1 << 20

# How long exit waits for the threads to leave their requests.
_EXIT_SECONDS = 0.25

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class NotRegularFile(UnsupportedError):
    """A pipe or device, which has no versions or offsets. Its open descriptor is attached."""

    source: DescriptorSnapshot


class Engine:
    background: Scope
    """The scope of block fetches, which belong to no one call."""

    pipelining: Allowance

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Callable[[], float] = time.monotonic,
        retry: RetryPolicy = RetryPolicy(),  # noqa: B008 (frozen)
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.counters = Counters()
        self.pool = Pool()
        self.stores = Stores(settings.options, retry, self.counters)
        self.locate = self.stores.locate
        # Directories are not kept: one vanishes with its last file, under another name.
        self.stats: StatCache[Name, Stat] = StatCache(
            settings.stat_ttl, clock, keep=lambda stat: not stat.is_dir
        )
        self.blocks = BlockCache(
            _room_for_blocks(settings.memory_cache_size),
            settings.block_size,
            max_age=settings.max_block_age,
            clock=clock,
        )
        self.disk = _open_disk_tier(settings)
        self.trace = _open_trace(settings)
        self.streams = Streams(settings.memory_cache_size, clock)
        self._after_fork()
        repair_after_fork(self)
        _engines.add(self)

    def stat(self, location: Location, *, fresh: bool = False) -> Stat:
        store, path = location
        if store.plugin.uses_descriptors:
            return store.call(store.plugin.stat, path, requests=0)
        if path.endswith("/"):
            return store.call(store.plugin.stat, path)
        name = location.name
        if fresh:
            self.stats.invalidate(name)
        return self.stats.lookup_or_compute(name, lambda: store.call(store.plugin.stat, path))

    def find(self, location: Location, *, fresh: bool = False) -> Stat | None:
        """Like `stat`, but None if nothing is there."""
        try:
            return self.stat(location, fresh=fresh)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def snapshot(
        self,
        location: Location,
        *,
        stat: Stat | None = None,
        wanted: tuple[int, int | None] = (0, 1),
    ) -> Snapshot:
        """Pin the current version of a file, or with no request at all, the one in `stat`.

        If the version is not known, the request that learns it also fetches the start of the
        `wanted` (offset, length), so that a small file costs one request.
        """
        store, path = location
        if store.plugin.uses_descriptors:
            return self._open_descriptor(location, stat)
        if self.blocks.max_age is not None:
            self._start_pruning()
        name = location.name
        first_blocks: dict[int, bytes] = {}
        asked = False

        def ask_store() -> Stat:
            nonlocal asked
            asked = True
            # Where a tier may have the bytes already, ask only which version is current.
            if self.disk is not None or self.blocks.holds(name) or wanted[1] == 0:
                return store.call(store.plugin.stat, path)
            return self._probe(location, name, *wanted, first_blocks)

        if stat is None and path.endswith("/"):
            stat = self.stat(location)
        stat = stat or self.stats.lookup_or_compute(name, ask_store)
        if stat.is_dir:
            raise path_error(IsADirectoryError, path)
        snapshot = CachedSnapshot(self, location, FileKey(name, stat.version, stat.size), stat)
        snapshot.first_blocks, snapshot.just_confirmed = first_blocks, asked
        return snapshot

    def adopt(self, location: Location, stat: Stat, start: bytes, ticket: Ticket) -> Snapshot:
        """Pin a version whose first blocks were fetched since `ticket`, and cache what is known."""
        snapshot = self.snapshot(location, stat=stat)
        assert isinstance(snapshot, CachedSnapshot)
        self.counters.bytes_fetched += len(start)
        self.stats.misses += 1
        self.stats.store([(snapshot.file.name, stat)], ticket)
        size = self.blocks.block_size
        for index, offset in enumerate(range(0, len(start), size)):
            block = snapshot.first_blocks[index] = start[offset : offset + size]
            self.blocks.put(snapshot.file, index, block)
        return snapshot

    def read_one_version(
        self,
        location: Location,
        read: Callable[[Snapshot], Result],
        *,
        wanted: tuple[int, int | None] = (0, 1),
    ) -> Result:
        """Call `read` on a snapshot, and start again unseen if the file changes under it."""
        restarts = 0
        while True:
            try:
                with self.snapshot(location, wanted=wanted) as snapshot:
                    return read(snapshot)
            except FileChangedError:
                restarts += 1
                if restarts == RESTARTS:
                    raise

    def invalidate(self, location: Location) -> None:
        """Forget one file."""
        if not location.store.plugin.uses_descriptors:
            self.forget(location.name)

    def forget(self, name: Name) -> None:
        self.stats.invalidate(name)
        self.blocks.drop(name)

    def invalidate_tree(self, location: Location | None) -> None:
        """Forget a path and all below it, or everything."""
        if location is not None and location.store.plugin.uses_descriptors:
            return
        store, path = ("", "") if location is None else location.name
        inside = as_directory(path)

        def matches(name: Name) -> bool:
            return location is None or (
                name[0] == store and (name[1] == path or name[1].startswith(inside))
            )

        self.stats.invalidate_where(matches)
        self.blocks.drop_where(matches)

    def stop_background_work(self) -> None:
        scope, self.background = self.background, Scope()
        scope.cancel()

    def close(self) -> None:
        self.stop_background_work()
        self.stores.close()
        self.pool.close()
        self.invalidate_tree(None)
        self._closed.set()
        if self.disk is not None:
            self.disk.close()
        if self.trace is not None:
            self.trace.close()

    def _probe(
        self,
        location: Location,
        name: Name,
        offset: int,
        length: int | None,
        first_blocks: dict[int, bytes],
    ) -> Stat:
        size = self.blocks.block_size
        length = min(length or _LARGEST_FIRST_REQUEST, _LARGEST_FIRST_REQUEST)
        first, last = offset // size, (offset + length - 1) // size
        with RangeStream(location, None, first * size, (last + 1) * size, Scope()) as stream:
            stat = stream.stat()
            file = FileKey(name, stat.version, stat.size)
            for index in range(first, min(last + 1, -(-stat.size // size))):
                first_blocks[index] = stream.read(min(size, stat.size - index * size))
                self.blocks.put(file, index, first_blocks[index])
        return stat

    def _open_descriptor(self, location: Location, expected: Stat | None) -> DescriptorSnapshot:
        descriptor, stat = location.store.plugin.open_descriptor(location.path)
        snapshot = DescriptorSnapshot(location.path, descriptor, stat, self.counters)
        if expected is not None and stat.version != expected.version:
            snapshot.close()
            raise path_error(FileChangedError, location.path, "The file has changed")
        # Files under /proc claim a size of 0 whatever they hold.
        if not stat.size and (
            not S_ISREG(os.fstat(descriptor).st_mode) or os.pread(descriptor, 1, 0)
        ):
            error = path_error(NotRegularFile, location.path, "Not a regular file")
            error.source = snapshot
            raise error
        return snapshot

    def _start_pruning(self) -> None:
        if self._pruner.acquire(blocking=False):
            arguments = (weakref.ref(self.blocks), self._closed)
            threading.Thread(target=_prune, args=arguments, name="tffs-prune", daemon=True).start()

    def _after_fork(self) -> None:
        self.background = Scope()
        self.pipelining = Allowance()
        self._closed = threading.Event()
        self._pruner = threading.Lock()  # Taken for good by whoever starts the thread.


def _room_for_blocks(budget: int) -> int:
    """A large budget also pays for the threads, and for what the allocator adds to each block."""
    return budget - max(budget - (128 << 20), 0) // 20


def _open_disk_tier(settings: Settings) -> "DiskCache | None":
    if settings.disk_cache_dir is None or not settings.disk_cache_size:
        return None
    with hold_forks():
        from tffs.cache.disk import DiskCache  # Few need SQLite, and it is slow to import.
    return DiskCache(settings.disk_cache_dir, settings.disk_cache_size)


def _open_trace(settings: Settings) -> "Trace | None":
    if settings.trace_file is None:
        return None
    with hold_forks():
        from tffs.core.tracing import Trace
    return Trace(settings.trace_file)


def _prune(cache: "weakref.ref[BlockCache]", closed: threading.Event) -> None:
    while not closed.wait(1.0) and (blocks := cache()) is not None:
        blocks.prune()
        del blocks


@atexit.register
def _stop_at_exit() -> None:
    # A thread that is still inside OpenSSL while the process cleans up can crash it.
    for engine in list(_engines):
        engine.pool.close()
        engine.stop_background_work()
        engine.pool.close(wait=_EXIT_SECONDS)
