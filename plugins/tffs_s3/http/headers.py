"""Numbers and dates in a reply's headers, which may be garbled."""

import functools
from email.utils import mktime_tz, parsedate_tz


def parse_size(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None


@functools.lru_cache(maxsize=1024)
def parse_time(http_date: str) -> int:
    """Nanoseconds since 1970, or 0 if the date makes no sense."""
    try:
        parsed = parsedate_tz(http_date)
        return 0 if parsed is None else mktime_tz(parsed) * 10**9
    except (IndexError, OverflowError, ValueError):
        return 0
