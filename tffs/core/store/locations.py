"""From a user's path to the Store that serves it."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tffs.cache.names import Name
from tffs.core.store.store import Store, join
from tffs.errors import UnsupportedError, path_error, quotable
from tffs.plugin import Plugin, Stat, registry

PathLike = str | os.PathLike[str]

_URL = re.compile(rf"({registry.SCHEME_PATTERN}):(//?)")
_ESCAPE = re.compile(rb"%([0-9A-Fa-f]{2})")
_FSSPEC_URL = re.compile(rf"tffs://({registry.SCHEME_PATTERN})(?:://|/|\Z)", re.IGNORECASE)


class Location(NamedTuple):
    """A store, and a path as its plugin spells it."""

    store: Store
    path: str

    @property
    def name(self) -> Name:
        """What the caches know this path by."""
        return self.store.name_of(self.path)

    def stat(self, *, fresh: bool = False) -> Stat:
        """A stat that is at most `stat_ttl` old, or with `fresh`, straight from the store."""
        return self.store.stat(self.path, fresh=fresh)

    def find(self, *, fresh: bool = False) -> Stat | None:
        """Like `stat`, but None if nothing is there."""
        try:
            return self.stat(fresh=fresh)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def invalidate(self) -> None:
        self.store.invalidate(self.path)

    def with_few_tries(self) -> "Location":
        """The same path, for optional work. Its children and parents give up early too."""
        return Location(self.store.with_few_tries(), self.path)

    def refuse_if_read_only(self) -> None:
        if self.store.plugin.read_only:
            raise path_error(UnsupportedError, self.path, "The store is read-only")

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

    def root(self) -> "Location":
        """The top of the store that holds this path: on S3, its bucket, with a last slash."""
        top = self
        while (parent := top.parent()) is not None:
            top = parent
        return Location(self.store, join(top.path, ""))


Locate = Callable[[PathLike], Location]


def as_text(path: PathLike) -> str:
    text = os.fspath(path)
    if not isinstance(text, str):
        raise TypeError(f"A path must be a str or os.PathLike of str, not {type(text).__name__}")
    return quotable(text)


def from_fsspec_url(text: str) -> str:
    """`tffs://s3/b/k` as `s3://b/k`, and `tffs://file/a` as `/a`. Other paths stay as they are."""
    if text[:7].lower() != "tffs://":
        return text
    url = _FSSPEC_URL.match(text)
    if url is None:
        raise ValueError(
            "A path must start with its store, as in tffs://s3/bucket/key or "
            f"tffs://file/abs/path: {text!r}"
        )
    rest = text[url.end() :]
    return "/" + rest.removeprefix("/") if url[1].lower() == "file" else f"{url[1]}://{rest}"


def from_file_url(text: str) -> str:
    """The local path of a `file:` URL. Other paths stay as they are."""
    url = _URL.match(text)
    if url is None or url[1].lower() != "file":
        return text
    path = text[url.end() :] if url[2] == "//" else text[url.end() - 1 :]
    host = path.partition("/")[0]
    if host.lower() in ("localhost", "127.0.0.1", os.uname().nodename.lower()):
        path = path[len(host) :] or "/"
    elif host and not os.path.lexists(host):  # fsspec's users write relative paths so.
        raise ValueError(
            f"{text!r} names the host {host!r}, which is not this machine. "
            "Pass a plain path, or three slashes before an absolute one"
        )
    return _unescaped(path) if "%" in path else path


def _unescaped(path: str) -> str:
    """Undo a URL's escapes, but not in a name that exists only with them, as listings give."""
    done = ""
    for name in re.split("(/)", path):
        plain = _ESCAPE.sub(lambda escape: bytes.fromhex(escape[1].decode()), os.fsencode(name))
        meant = done + os.fsdecode(plain)
        is_literal = "%" in name and os.path.lexists(done + name) and not os.path.lexists(meant)
        done = done + name if is_literal else meant
    return done


class Stores:
    """The stores of one FileSystem, by scheme."""

    def __init__(
        self,
        options: Mapping[str, Mapping[str, Any]],
        new_store: Callable[[str, Callable[[], Plugin]], Store],
    ) -> None:
        self._new_store = new_store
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
            if scheme in ("gs", "az", "hf", "http", "https", "tffs", *registry.schemes()):
                raise ValueError(
                    f"{text!r} has one slash after its scheme, which is what pathlib makes of a "
                    f"URL. Pass the str {quotable(f'{scheme}://{rest}')!r} instead"
                )
            return Location(self._store("file", text), text)
        if scheme == "tffs":
            return self.locate(from_fsspec_url(text))
        store = self._store(scheme, text)
        if store.scheme == "file":
            return Location(store, from_file_url(text))
        return Location(store, quotable(f"{store.scheme}://{rest}"))

    def close(self) -> None:
        self._closed = True
        for store in self._stores.copy().values():
            store.close()

    def _store(self, scheme: str, path: str) -> Store:
        store = self._stores.get(scheme)
        if store is None:
            name, plugin = registry.find(scheme, path)
            store = self._new_store(name, partial(plugin, name, self._options.get(name, {})))
            store = self._stores[scheme] = self._stores.setdefault(name, store)
        return store
