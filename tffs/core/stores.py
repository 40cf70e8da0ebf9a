"""From a user's path to the plugin that serves it."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from tffs._forks import abandon, hold_forks, repair_after_fork
from tffs.cache.blocks import Name
from tffs.core.cancellation import Scope
from tffs.core.metrics import Counters
from tffs.core.retries import Pacer, Retrier, RetryPolicy
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Plugin, SentRead, as_directory, registry
from tffs.plugin.attempts import Attempt, running

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]

_URL = re.compile(rf"({registry.SCHEME_PATTERN}):(//?)")


class Store:
    """One scheme of one FileSystem. Its plugin is made on first use, and again after a fork."""

    def __init__(
        self, scheme: str, factory: Callable[[], Plugin], policy: RetryPolicy, counters: Counters
    ) -> None:
        self.scheme = scheme
        self.counters = counters
        self._factory = factory
        self._policy = policy
        self._pacer = Pacer()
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
                    self._plugin = self._factory()
                plugin = self._plugin
        return plugin

    @property
    def first_timeout(self) -> float:
        return self._policy.first_timeout

    def retrier(self, scope: Scope | None = None) -> Retrier:
        return Retrier(self._policy, self._pacer, self.counters, scope)

    def call(self, operation: Callable[..., Result], *args: object, requests: int = 1) -> Result:
        """Run one of the plugin's operations, with retries."""
        return self.retrier().call(operation, *args, requests=requests)

    def send_read(self, path: str, length: int) -> SentRead | None:
        """The one try that the plugin gets at this, unless the store is throttling."""
        if self._pacer.pause:
            return None
        outer = running.attempt
        try:
            running.attempt = Attempt(self.first_timeout)
            read = self.plugin.send_read(path, length)
        finally:
            running.attempt = outer
        self.counters.requests += read is not None
        return read

    def close(self) -> None:
        with self._lock:
            plugin, self._plugin, self._closed = self._plugin, None, True
        if plugin is not None:
            plugin.close()

    def _after_fork(self) -> None:
        if self._plugin is not None:
            abandon(self._plugin)
        self._plugin = None
        self._lock = threading.Lock()


class Location(NamedTuple):
    """A store, and a path as its plugin spells it."""

    store: Store
    path: str

    @property
    def name(self) -> Name:
        """What the caches know this path by."""
        plugin = self.store.plugin
        return plugin.store_id(), plugin.real_path(self.path)

    def child(self, relative: str) -> "Location":
        return Location(self.store, join(self.path, relative))

    def parent(self) -> "Location | None":
        """The directory that holds this path, or None at the top of the store."""
        root = _URL.match(self.path)
        start = root.end() if root else 0
        head, slash, _ = self.path[start:].removesuffix("/").rpartition("/")
        if not slash:
            return None
        return Location(self.store, self.path[:start] + head + slash)


def refuse_read_only(location: Location) -> None:
    if location.store.plugin.read_only:
        raise path_error(UnsupportedError, location.path, "The store is read-only")


def join(directory: str, relative: str) -> str:
    """Add a relative name to a directory. Unlike `os.path.join`, the name is taken literally."""
    return as_directory(directory) + relative if directory else relative


def as_text(path: PathLike) -> str:
    text = os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"A path must be a str or os.PathLike of str, not {text!r}")
    return text


class Stores:
    """The stores of one FileSystem, by scheme."""

    def __init__(
        self, options: Mapping[str, Mapping[str, Any]], policy: RetryPolicy, counters: Counters
    ) -> None:
        self._policy = policy
        self._counters = counters
        self._stores: dict[str, Store] = {}
        self._closed = False
        self._options: dict[str, dict[str, Any]] = {}
        for scheme, values in options.items():
            try:
                name, _ = registry.find(scheme, f"{scheme}://")
            except OSError as error:
                raise ValueError(f"Bad options: {error.strerror}") from None
            self._options.setdefault(name, {}).update(values)
        for scheme in self._options:
            _ = self._store(scheme, scheme).plugin  # A bad option should fail now.

    def locate(self, path: PathLike) -> Location:
        text = as_text(path)
        if self._closed:
            raise ValueError(f"The FileSystem is closed: {text!r}")
        url = _URL.match(text)
        if url is None:
            return Location(self._store("file", text), text)
        scheme, rest = url[1].lower(), text[url.end() :]
        if url[2] == "/" and scheme != "file":
            if scheme in ("gs", "az", "hf", "http", "https", *registry.schemes()):
                raise ValueError(
                    f"{text!r} has one slash after its scheme, which is what pathlib makes of a "
                    f"URL. Pass the str '{scheme}://{rest}' instead"
                )
            return Location(self._store("file", text), text)
        store = self._store(scheme, text)
        if store.scheme == "file":
            return Location(store, rest if url[2] == "//" else "/" + rest)
        return Location(store, f"{store.scheme}://{rest}")

    def close(self) -> None:
        self._closed = True
        for store in self._stores.copy().values():
            store.close()

    def _store(self, scheme: str, path: str) -> Store:
        store = self._stores.get(scheme)
        if store is None:
            name, plugin = registry.find(scheme, path)
            options = self._options.get(name, {})
            store = Store(name, lambda: plugin(name, options), self._policy, self._counters)
            store = self._stores[scheme] = self._stores.setdefault(name, store)
        return store
