"""Stats for stores that may or may not say which version of a file they hold."""

import os
import time
from datetime import UTC, datetime

from tffs.plugin import Stat

_UNKNOWN = "unknown:"

# Some stores keep a file's time only to the even second.
_TICK_NS = 2 * 10**9


def file_stat(size: int, mtime_ns: int, mark: object, expected: str | None = None) -> Stat:
    """`mark` is whatever the store changes with the content, or None.

    With no mark, each look at the file invents a new version, so that cached blocks are never
    trusted for longer than a stat. A read of such a version accepts any file of the same size.
    """
    unknown = f"{_UNKNOWN}{size}:"
    if expected is not None and expected.startswith(unknown):
        version = expected
    elif mark is None:
        version = unknown + os.urandom(8).hex()
    else:
        version = f"{size}:{mark}"
    return Stat(size, mtime_ns, is_dir=False, version=version)


def time_mark(size: int, mtime_ns: int, expected: str | None) -> str:
    """The mark of a file that has only a time of change.

    A file that has just been written can change again and keep its time. So each look at it adds a
    random suffix, and what is cached then is not trusted for longer than a stat.
    """
    if expected is not None and expected.startswith(f"{size}:{mtime_ns}~"):
        return mark_of(expected)
    is_recent = mtime_ns % 10**9 == 0 and abs(time.time_ns() - mtime_ns) < _TICK_NS
    return f"{mtime_ns}~{os.urandom(8).hex()}" if is_recent else str(mtime_ns)


def stat_in_version(version: str | None, offset: int) -> Stat | None:
    """The stat that a version from `file_stat` implies, if that file reaches past `offset`."""
    size = (version or "").removeprefix(_UNKNOWN).partition(":")[0]
    if version and size.isdecimal() and offset < int(size):
        return Stat(int(size), 0, is_dir=False, version=version)
    return None


def mark_of(version: str) -> str:
    """The `mark` that `file_stat` made a version from."""
    return version.partition(":")[2]


def as_nanoseconds(moment: object) -> int:
    if isinstance(moment, str):
        try:
            compact = moment.isdigit()  # As FTP writes it.
            parse = datetime.fromisoformat
            moment = datetime.strptime(moment, "%Y%m%d%H%M%S") if compact else parse(moment)
        except ValueError:
            return 0
    if isinstance(moment, datetime):
        moment = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return round(moment * 1e6) * 1000 if isinstance(moment, int | float) else 0
