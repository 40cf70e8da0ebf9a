"""A plugin's operations, each made as a request, and kept in step with the caches."""

import builtins
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tffs._interpreter.forks import abandon, hold_forks, repair_after_fork
from tffs.cache.blocks import BlockCache
from tffs.cache.names import Name
from tffs.cache.stats import StatCache, Ticket
from tffs.core.runtime import TaskGroup
from tffs.core.store.attempts import Request
from tffs.core.store.downloads import RangeStream
from tffs.core.store.polling import PolledRead
from tffs.core.store.requests import Requests
from tffs.core.store.uploads import StoreUpload
from tffs.errors import path_error
from tffs.plugin import Condition, Page, Plugin, Stat, Upload, as_directory

Entry = tuple[str, Stat]
"""A name in a listing, and its stat."""


class Store:
    """One scheme of one FileSystem. Its plugin is made on first use, and again after a fork.

    Stats come from the stat cache, and listings fill it. Writing or deleting one file invalidates
    it. Other code uses `plugin` only for what makes no request, such as `is_link`.
    """

    def __init__(
        self,
        scheme: str,
        new_plugin: Callable[[], Plugin],
        requests: Requests,
        stats: StatCache[Name, Stat],
        blocks: BlockCache,
    ) -> None:
        self.scheme = scheme
        self.requests = requests
        self._new_plugin = new_plugin
        self._stats = stats
        self._blocks = blocks
        self._plugin: Plugin | None = None
        self._lock = threading.Lock()
        self._closed = False
        repair_after_fork(self)

    @property
    def plugin(self) -> Plugin:
        plugin = self._plugin
        if plugin is None:
            with hold_forks(), self._lock:
                if self._closed:
                    raise ValueError("The FileSystem is closed")
                if self._plugin is None:
                    self._plugin = self._new_plugin()
                plugin = self._plugin
        return plugin

    @property
    def is_local(self) -> bool:
        """Whether the kernel caches its files, so that they skip tffs's caches."""
        return self.plugin.uses_descriptors

    def name_of(self, path: str) -> Name:
        """What the caches know a path by."""
        plugin = self.plugin
        return plugin.store_id(), plugin.real_path(path)

    def without_stat_cache(self) -> "Store":
        """A view for one call's reading, whose stats are all fresh, and none of them kept."""
        return self._view(self.requests, StatCache(0, time.monotonic))

    def with_own_stat_cache(self) -> "Store":
        """A view for one call's reading, none of whose stats is older than the view."""
        stats: StatCache[Name, Stat] = StatCache(
            float("inf"), time.monotonic, keep=lambda stat: not stat.is_dir
        )
        return self._view(self.requests, stats)

    def with_few_tries(self) -> "Store":
        """A view for optional work, whose requests do not wait out an outage."""
        return self._view(self.requests.with_few_tries(), self._stats)

    def requests_at_once(self) -> int:
        """How many requests one transfer should have in flight now."""
        return self.requests.controller.for_one_transfer

    def has_answered(self, path: str) -> bool:
        """Whether the server of `path` is known to exist, so that its outages are waited out."""
        return self.requests.outages.has_answered(path)

    def mark_answered(self, path: str) -> None:
        """Take it that the server of `path` exists, because another process has reached it."""
        self.requests.outages.answered(path)

    # Reading.

    def stat(self, path: str, *, fresh: bool = False) -> Stat:
        if self.is_local or path.endswith("/"):
            return self.request_stat(path)
        name = self.name_of(path)
        if fresh:
            self._stats.invalidate(name)
        return self.cached_stat(name, partial(self.request_stat, path))

    def cached_stat(self, name: Name, ask: Callable[[], Stat]) -> Stat:
        """The stat in the cache, or else the one that `ask` gets. Threads share one call."""
        return self._stats.lookup_or_compute(name, ask, self.requests.metrics.waiting_for)

    def last_stat(self, name: Name) -> Stat | None:
        """The last stat that was cached, as a hint. It may be out of date."""
        return self._stats.peek(name)

    def request_stat(self, path: str) -> Stat:
        """Ask the store, and leave the stat cache alone."""
        request = self._query("stat", path)
        request.size = 0
        return self.requests.send(request, self.plugin.stat, path)

    def read(
        self, tasks: TaskGroup, path: str, offset: int, end: int, stat: Stat | None
    ) -> RangeStream:
        """A range of the version in `stat`, or with None, of the current one."""
        plugin = self.plugin
        request = Request("read", path, 1, tasks, (offset, end), plugin.may_hedge)
        return RangeStream(self.requests, plugin.read, request, stat, tasks)

    def send_read(self, path: str, length: int) -> PolledRead | None:
        """Ask for the start of the current version without waiting. May raise UnsupportedError."""
        plugin = self.plugin
        request = Request("read", path, 1, None, (0, length), plugin.may_hedge)
        return self.requests.send_polled(request, partial(plugin.send_read, path, length))

    def ticket(self) -> Ticket:
        """Take before a request whose stat will go to `keep_stat`."""
        return self._stats.ticket()

    def keep_stat(self, name: Name, stat: Stat, ticket: Ticket) -> None:
        self._stats.misses += 1
        self._stats.store([(name, stat)], ticket)

    def list(
        self, path: str, prefix: str = "", *, recursive: bool = False
    ) -> Iterator[builtins.list[Entry]]:
        """The pages of a listing. A `recursive` one may raise UnsupportedError."""
        token, tokens = None, set()
        while True:
            ticket, store_id = self._stats.ticket(), self.plugin.store_id()
            page = self.list_page(path, prefix, token, recursive=recursive)
            entries = [entry for entry in page.entries if entry[0].startswith(prefix)]
            if not self.is_local:
                real_path = self.plugin.real_path
                stats = (
                    ((store_id, real_path(join(path, name))), stat)
                    for name, stat in entries
                    if stat.version
                )
                self._stats.store(stats, ticket)
            yield entries
            token = page.next_token
            if token is None:
                return
            if token in tokens:
                raise path_error(OSError, path, "The store's listing repeats a page")
            tokens.add(token)

    def list_page(self, path: str, prefix: str, token: str | None, *, recursive: bool) -> Page:
        """One page, exactly as the plugin gives it."""
        operation = self.plugin.list_tree if recursive else self.plugin.list
        return self.requests.send(self._query("list", path), operation, path, prefix, token)

    # Writing. All but `write` may raise UnsupportedError.

    def write(self, path: str, condition: Condition, size: int | None) -> StoreUpload:
        request = Request("write", path, count=0)
        return self._wrap(
            path, self.requests.send(request, self.plugin.write, path, condition, size)
        )

    def append(self, path: str) -> tuple[StoreUpload, int]:
        upload, size = self.requests.send(Request("write", path, count=0), self.plugin.append, path)
        return self._wrap(path, upload), size

    def extend(
        self, path: str, stat: Stat, attributes: Mapping[str, Any] | None = None
    ) -> tuple[StoreUpload, Sequence[Callable[[], None]]]:
        """`attributes` describe the new file, as a `Condition`'s do."""
        request, stat = Request("copy", path, count=0), replace(stat, attributes=attributes)
        upload, steps = self.requests.send(request, self.plugin.extend, path, stat)
        return self._wrap(path, upload), steps

    def copy(
        self, source: str, stat: Stat, target: str, condition: Condition
    ) -> tuple[StoreUpload, Sequence[Callable[[], None]]]:
        request = Request("copy", target, count=0)
        upload, steps = self.requests.send(
            request, self.plugin.copy, source, stat, target, condition
        )
        return self._wrap(target, upload), steps

    def rename(self, source: str, target: str, condition: Condition) -> None:
        request = Request("copy", target, count=0)
        try:
            self.requests.send(request, self.plugin.rename, source, target, condition)
        finally:
            self.invalidate_tree(source)
            self.invalidate_tree(target)

    # Deleting, and directories.

    def delete(self, path: str) -> None:
        try:
            self.requests.send(self._change("delete", path), self.plugin.delete, path)
        finally:
            self.invalidate(path)

    def delete_many(self, paths: Sequence[str]) -> None:
        """May raise UnsupportedError."""
        try:
            self.requests.send(Request("delete", paths[0], count=0), self.plugin.delete_many, paths)
        finally:
            for path in paths:
                self.invalidate(path)

    def make_directory(self, path: str) -> None:
        self.requests.send(self._change("write", path), self.plugin.make_directory, path)

    def remove_directory(self, path: str) -> None:
        self.requests.send(self._change("delete", path), self.plugin.remove_directory, path)

    # The caches.

    def invalidate(self, path: str) -> None:
        if not self.is_local:
            self._forget(self.name_of(path))

    def invalidate_stat(self, name: Name) -> None:
        """Keeps the blocks, which files that are open on the old version may still read."""
        self._stats.invalidate(name)

    def invalidate_tree(self, path: str) -> None:
        """Forget a path and all below it."""
        if self.is_local:
            return
        store_id, top = self.name_of(path)
        inside = as_directory(top)

        def matches(name: Name) -> bool:
            return name[0] == store_id and name[1].startswith(inside)

        self._forget((store_id, top))
        if self._stats.holds_below(inside):
            self._stats.invalidate_where(matches)
        if self._blocks.holds_below(inside):
            self._blocks.drop_where(matches)

    def close(self) -> None:
        with self._lock:
            plugin, self._plugin, self._closed = self._plugin, None, True
        if plugin is not None:
            plugin.close()

    def _view(self, requests: Requests, stats: StatCache[Name, Stat]) -> "Store":
        return Store(self.scheme, lambda: self.plugin, requests, stats, self._blocks)

    def _query(self, operation: str, path: str) -> Request:
        plugin = self.plugin
        return Request(
            operation, path, int(not plugin.uses_descriptors), may_hedge=plugin.may_hedge
        )

    def _change(self, operation: str, path: str) -> Request:
        return Request(operation, path, int(not self.is_local))

    def _wrap(self, path: str, upload: Upload) -> StoreUpload:
        invalidate = None if self.is_local else partial(self._forget, self.name_of(path))
        return StoreUpload(self.requests, upload, path, invalidate, may_hedge=self.plugin.may_hedge)

    def _forget(self, name: Name) -> None:
        self._stats.invalidate(name)
        self._blocks.drop(name)

    def _after_fork(self) -> None:
        if self._plugin is not None:
            abandon(self._plugin)
        self._plugin = None
        self._lock = threading.Lock()


def join(directory: str, relative: str) -> str:
    """Add a relative name to a directory. Unlike `os.path.join`, the name is taken literally."""
    return as_directory(directory) + relative if directory else relative
