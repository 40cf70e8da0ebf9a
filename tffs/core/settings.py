"""A FileSystem's settings: their defaults, their variables and their checks."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tffs._interpreter.forks import hold_forks
from tffs.cache.machine import make_private
from tffs.core.runtime import log

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    f"{letter}i": 1024**power for power, letter in enumerate("kmgt", start=1)
}


class _Unset:
    def __repr__(self) -> str:
        return "<default>"


UNSET: Any = _Unset()
"""An argument that was left out, so its variable or its default applies."""


@dataclass(frozen=True, slots=True)
class Settings:
    memory_cache_size: int = 512 << 20
    block_size: int = 256 << 10
    max_block_age: float | None = None
    stat_ttl: float = 5.0
    disk_cache_dir: str | None = None
    disk_cache_size: int | None = None
    shared_cache: str | None = field(default=None, repr=False)  # Its query may hold keys.
    shared_cache_size: int | None = None
    trace_file: str | None = None
    max_connections: int | None = None
    retry_time: float = 300.0
    hedge: bool = True
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)


def read_settings(options: Mapping[str, Mapping[str, Any]] | None, **arguments: Any) -> Settings:
    """Take each setting from its argument, else its TFFS_ variable, else its default."""
    for variable in list(os.environ):
        if variable.upper().startswith("TFFS_") and variable not in _VARIABLES:
            _warn_of_unknown(variable)
    values = {}
    for name, value in arguments.items():
        variable = f"TFFS_{name.upper()}"
        if value is not UNSET:
            values[name] = _PARSERS[name](value, name)
        elif text := os.environ.get(variable, "").strip():
            values[name] = _PARSERS[name](text, variable)
    return Settings(options=_parse_options(options), **values)


@functools.cache  # Once for each.
def _warn_of_unknown(variable: str) -> None:
    with hold_forks():
        import difflib

    [nearest] = difflib.get_close_matches(variable.upper(), _VARIABLES, n=1, cutoff=0)
    log.warning("The variable %s is unknown and has no effect. Is %s meant?", variable, nearest)


def parse_size(value: object, name: str) -> int:
    """A number of bytes, from a number or text such as "512MiB" or "1.5 GB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?\s*", value.lower())
        if match and (match[2] or float(match[1]).is_integer()):
            return round(float(match[1]) * _UNITS[match[2]])
    elif not isinstance(value, bool):
        number = _as_float(value)
        if number >= 0 and number.is_integer():
            return int(number)
    raise ValueError(f"{name} must be a number of bytes or a size such as '512MiB', not {value!r}")


def _parse_optional_size(value: object, name: str) -> int | None:
    return None if _is_none(value) else parse_size(value, name)


def _parse_block_size(value: object, name: str) -> int:
    size = parse_size(value, name)
    if not 0 < size <= 1 << 30:
        raise ValueError(f"{name} must be from 1 byte to 1GiB, not {value!r}")
    return size


def _parse_seconds(value: object, name: str) -> float:
    seconds = _as_float(value)
    if isinstance(value, bool) or not seconds >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value!r}")
    return seconds


def _parse_age(value: object, name: str) -> float | None:
    if _is_none(value):
        return None
    seconds = _parse_seconds(value, name)
    if not seconds:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit")
    return None if math.isinf(seconds) else seconds


def _parse_connections(value: object, name: str) -> int | None:
    if _is_none(value):
        return None
    number = _as_float(value)
    if isinstance(value, bool) or not (number.is_integer() and 1 <= number <= 1024):
        raise ValueError(f"{name} must be a whole number from 1 to 1024, or None, not {value!r}")
    return int(number)


def _parse_flag(value: object, name: str) -> bool:
    text = str(value).lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return text in ("1", "true", "yes", "on")


def _parse_local_path(value: object, name: str) -> str | None:
    if _is_none(value):
        return None
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "://" in path:
        raise ValueError(f"{name} must be a local path, not {value!r}")
    if (path := os.path.expanduser(path)).partition("/")[0] == "~":
        raise ValueError(f"{name} starts with ~, but there is no home folder. Set HOME: {value!r}")
    return os.path.abspath(path)


def _parse_path_or_url(value: object, name: str) -> str | None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(path, str) and re.match(r"[\w+.-]+:/", path):
        return path
    if not (_is_none(path) or (isinstance(path, str) and path)):
        raise ValueError(f"{name} must be a path or a URL, not {value!r}")
    return _parse_local_path(path, name)


def _parse_options(options: object) -> dict[str, dict[str, Any]]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(
        isinstance(scheme, str) and isinstance(values, Mapping)
        for scheme, values in options.items()
    ):
        raise ValueError('options must map a scheme to its options: {"s3": {"endpoint_url": ...}}')
    return {scheme.lower(): dict(values) for scheme, values in options.items()}


def _is_none(value: object) -> bool:
    """A launcher that writes its configuration into variables turns None into text."""
    return value is None or (isinstance(value, str) and value.lower() == "none")


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "memory_cache_size": parse_size,
    "block_size": _parse_block_size,
    "max_block_age": _parse_age,
    "stat_ttl": _parse_seconds,
    "disk_cache_dir": _parse_local_path,
    "disk_cache_size": _parse_optional_size,
    "shared_cache": _parse_path_or_url,
    "shared_cache_size": lambda value, name: None if _is_none(value) else parse_size(value, name),
    "trace_file": _parse_local_path,
    "max_connections": _parse_connections,
    "retry_time": _parse_seconds,
    "hedge": _parse_flag,
}
_VARIABLES = ["TFFS_LOG", *(f"TFFS_{name.upper()}" for name in _PARSERS)]


def user_cache_dir() -> str:
    """Make tffs's private folder in the user's cache, or with no usable home, in `TMPDIR`."""
    named = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))
    is_named = os.path.isabs(named)  # The XDG specification says to ignore a relative one.
    base = named if is_named else os.path.expanduser("~/.cache")
    if os.path.isabs(base):
        folder = os.path.abspath(f"{base}/tffs")
        with contextlib.suppress(OSError):  # Whoever writes there reports it.
            os.makedirs(folder, 0o700, exist_ok=True)
            if (status := os.stat(folder)).st_uid == os.geteuid() and status.st_mode & 0o077:
                os.chmod(folder, 0o700)
        if is_named or os.path.isdir(folder):
            return folder
    with hold_forks():
        import tempfile
    folder = os.path.join(tempfile.gettempdir(), f"tffs-{os.geteuid()}")
    try:
        make_private(folder)
    except OSError as error:
        error.add_note("There is no home folder to keep caches in. Set HOME or XDG_CACHE_HOME")
        raise
    return folder
