"""Builds the parts of a FileSystem, hands each the few others that it uses, and closes them."""

import copy
import operator
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tffs._interpreter.forks import hold_forks
from tffs._interpreter.shutdown import after_exit_hooks
from tffs.cache.blocks import BlockCache
from tffs.cache.names import Name
from tffs.cache.stats import MAX_ENTRIES, StatCache
from tffs.core.read import (
    DiskTier,
    Guesses,
    MemoryTier,
    Prefetcher,
    SequentialReaders,
    Snapshots,
    StoreTier,
)
from tffs.core.runtime import Budget, Metrics, Pool, TaskGroup, Trace, log_to_stderr_if_asked
from tffs.core.settings import Settings, user_cache_dir
from tffs.core.store import Controller, HedgePolicy, Requests, RetryPolicy, Store, Stores
from tffs.core.tree import Copier
from tffs.core.write import Uploads
from tffs.plugin import Plugin, Stat

if TYPE_CHECKING:
    from tffs.cache.disk import DiskCache
    from tffs.core.folders import LocalCopies
    from tffs.core.shared import SharedTier

# How long exit waits for the threads to leave their requests.
_EXIT_SECONDS = 0.25

_open: "weakref.WeakSet[Components]" = weakref.WeakSet()


class Components:
    """Only entry points see this whole. Tests inject the clock, the policies and the controller."""

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Callable[[], float] = time.monotonic,
        retry: RetryPolicy = RetryPolicy(),  # noqa: B008 (frozen)
        hedging: HedgePolicy = HedgePolicy(),  # noqa: B008 (frozen)
        controller: type[Controller] = Controller,
    ) -> None:
        log_to_stderr_if_asked()
        self.settings = settings
        budget = Budget(settings.memory_cache_size, settings.block_size, settings.max_connections)
        self.budget = budget
        self.metrics = metrics = Metrics()
        self.tasks = tasks = TaskGroup(Pool(budget.connections), metrics)

        self.disk = _open_disk_cache(settings)
        # Directories are not kept: one vanishes with its last file, under another name.
        stats: StatCache[Name, Stat] = StatCache(
            settings.stat_ttl,
            clock,
            # The files in a disk tier need their stats too.
            max_entries=min(budget.stats, MAX_ENTRIES) if self.disk is None else MAX_ENTRIES,
            keep=lambda stat: not stat.is_dir,
            path_of=operator.itemgetter(1),
        )
        blocks = BlockCache(
            budget.blocks, budget.block_size, max_age=settings.max_block_age, clock=clock
        )
        self.stats, self.blocks = stats, blocks

        limits: dict[str, int] = {}

        def follow_limit(scheme: str, limit: int) -> None:
            limits[scheme] = limit
            budget.connections = max(budget.usual_connections, *limits.values())
            tasks.pool.resize(budget.connections)

        def new_store(scheme: str, new_plugin: Callable[[], Plugin]) -> Store:
            requests = Requests(
                metrics,
                retry,
                hedging if settings.hedge else None,
                controller(budget.usual_connections, budget.most_connections, clock),
                on_limit=partial(follow_limit, scheme),
                retry_time=settings.retry_time,
            )
            return Store(scheme, new_plugin, requests, stats, blocks)

        self._stores = Stores(settings.options, new_store)
        self.locate = self._stores.locate

        store_tier = StoreTier()
        self.shared = _open_shared_tier(settings, store_tier, retry, clock)
        lowest = self.shared or store_tier
        self._disk_tier = DiskTier(self.disk, lowest, budget, metrics) if self.disk else None
        self._memory = MemoryTier(blocks, self._disk_tier or lowest, tasks, budget)
        self._trace = None if settings.trace_file is None else Trace(settings.trace_file)
        self.snapshots = Snapshots(self._memory, tasks, budget, self._trace)
        self.prefetch = Prefetcher(self.snapshots, self._memory, tasks, budget).prefetch
        self.guesses = None if self.disk is None else Guesses(self.disk, self.snapshots)
        self.readers = SequentialReaders(budget, clock)
        self.uploads = Uploads(tasks, budget)
        self.copier = Copier(self.snapshots, self.uploads, budget)
        self._local_copies: LocalCopies | None = None
        _open.add(self)

    def local_copies(self) -> "LocalCopies":
        """Made on first use. With no disk tier, they have one to themselves."""
        if self._local_copies is None:
            with hold_forks():
                from tffs.cache.disk import DiskCache
                from tffs.core.folders import LocalCopies
            directory = self.settings.disk_cache_dir or user_cache_dir()
            cache = self.disk or DiskCache(directory, self.settings.disk_cache_size)
            here, retry_time = self.locate(directory), self.settings.retry_time
            self._local_copies = LocalCopies(
                cache, self._disk_tier, self.shared, self.copier, self.budget, here, retry_time
            )
        return self._local_copies

    def cancellable(self) -> "Components":
        """A view for one call, whose writes and tree operations end when its `tasks` do."""
        view = copy.copy(self)
        view.tasks = self.tasks.child()
        view.uploads = Uploads(view.tasks, self.budget)
        return view

    def invalidate_all(self) -> None:
        self.stats.invalidate_where(lambda name: True)
        self.blocks.drop_where(lambda name: True)

    def stop_threads(self) -> None:
        """Calls still work afterwards, in their own thread, as finalizers may need."""
        self.tasks.pool.close()
        self._memory.stop_fetching()
        if self.shared is not None:
            self.shared.stop_threads(_EXIT_SECONDS)
        self.tasks.pool.close(wait=_EXIT_SECONDS)

    def close(self) -> None:
        self._memory.close()
        if self.shared is not None:
            self.shared.stop_threads(_EXIT_SECONDS)
            self.shared.place.top.store.close()
        self._stores.close()
        self.tasks.pool.close()
        self.invalidate_all()
        if self.disk is not None:
            self.disk.close()
        elif self._local_copies is not None:
            self._local_copies.cache.close()
        if self._trace is not None:
            self._trace.close()


def _open_disk_cache(settings: Settings) -> "DiskCache | None":
    if settings.disk_cache_dir is None or settings.disk_cache_size == 0:
        return None
    with hold_forks():
        from tffs.cache.disk import DiskCache  # Few need SQLite, and it is slow to import.
    return DiskCache(settings.disk_cache_dir, settings.disk_cache_size)


def _open_shared_tier(
    settings: Settings, below: StoreTier, retry: RetryPolicy, clock: Callable[[], float]
) -> "SharedTier | None":
    if settings.shared_cache is None or settings.shared_cache_size == 0:
        return None
    with hold_forks():
        from tffs.core.shared import SharedTier, open_place
    url, limit = settings.shared_cache, settings.shared_cache_size
    return SharedTier(open_place(url, settings.options, limit, retry, clock), below)


@after_exit_hooks
def _stop_at_exit() -> None:
    # A thread that is still inside OpenSSL while the process cleans up can crash it.
    for components in list(_open):
        components.stop_threads()
