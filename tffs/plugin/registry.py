"""Finds the plugin for a URL scheme: registered by hand, or through an entry point."""

import functools
import re
from typing import TYPE_CHECKING

from tffs._interpreter.forks import hold_forks
from tffs.errors import UnsupportedError, path_error
from tffs.plugin.contract import CONTRACT_VERSION, Plugin

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

SCHEME_PATTERN = r"[A-Za-z][A-Za-z0-9+.-]*"

# The entry point for schemes that have none. Its class says which with `serves(scheme)`.
_FALLBACK = "_fallback"

_registered: dict[str, type[Plugin] | str] = {}


def register(scheme: str, plugin: type[Plugin] | str, *, replace: bool = False) -> None:
    """Serve `scheme://` with a plugin class, or make it an alias of the scheme that a str names.

    A FileSystem that has already used the scheme keeps the plugin that it has.
    """
    if not re.fullmatch(SCHEME_PATTERN, scheme):
        raise ValueError(f"{scheme!r} is not a URL scheme")
    scheme = scheme.lower()
    _check(scheme, plugin)
    if not replace and scheme in schemes() and _registered.get(scheme) != plugin:
        raise ValueError(f"{scheme}:// has a plugin already; pass replace=True to replace it")
    _registered[scheme] = plugin


def schemes() -> list[str]:
    """The schemes that have a plugin of their own. Imports none of them."""
    return sorted({*_registered, *_entry_points()} - {_FALLBACK})


def find(scheme: str, path: str) -> tuple[str, type[Plugin]]:
    """The plugin class for `scheme`, and the scheme's name once aliases are followed."""
    seen = []
    while scheme not in seen:
        seen.append(scheme)
        found = _load(scheme) or _fallback_for(scheme)
        if found is None:
            known = ", ".join(schemes())
            raise path_error(UnsupportedError, path, f"Unknown scheme {scheme!r} (known: {known})")
        if not isinstance(found, str):
            return scheme, found
        scheme = found.lower()
    raise ValueError(f"The aliases {' -> '.join(seen)} form a loop: {path!r}")


def _load(name: str) -> type[Plugin] | str | None:
    if name not in _registered and name in _entry_points():
        entry = _entry_points()[name]
        try:
            with hold_forks():
                plugin = entry.load()
        except (ImportError, AttributeError) as error:
            message = f"Cannot load {entry.value}, the plugin for {name}://: {error}"
            raise ImportError(message) from error
        _check(name, plugin)
        _registered.setdefault(name, plugin)
    return _registered.get(name)


def _fallback_for(scheme: str) -> type[Plugin] | str | None:
    fallback = _load(_FALLBACK)
    serves = getattr(fallback, "serves", None)
    with hold_forks():
        return fallback if serves is not None and serves(scheme) else None


@functools.cache
def _entry_points() -> dict[str, "EntryPoint"]:
    with hold_forks():
        from importlib.metadata import entry_points  # Slow to import, and needed only now.

        return {entry.name.lower(): entry for entry in entry_points(group="tffs.plugins")}


def _check(scheme: str, plugin: object) -> None:
    if isinstance(plugin, str):
        return
    if not (isinstance(plugin, type) and issubclass(plugin, Plugin)):
        raise TypeError(f"The plugin for {scheme}:// must be a Plugin subclass, not {plugin!r}")
    name = f"{plugin.__name__}, the plugin for {scheme}://,"
    version = getattr(plugin, "contract_version", None)
    if type(version) is not int or version < 1:
        raise TypeError(f"{name} must state its contract_version")
    if version > CONTRACT_VERSION:
        raise TypeError(
            f"{name} needs contract version {version}, and this tffs has {CONTRACT_VERSION}: "
            "upgrade tffs"
        )
    if plugin.__abstractmethods__:
        missing = ", ".join(sorted(plugin.__abstractmethods__))
        raise TypeError(f"{name} lacks required operations: {missing}")
