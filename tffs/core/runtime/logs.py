"""The logger "tffs", which never shows a URL's password or query, or a terminal escape."""

import logging
import os
import re

from tffs.errors import escaped

log = logging.getLogger("tffs")

_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")

_stderr = logging.StreamHandler()
_stderr.setFormatter(logging.Formatter("%(asctime)s tffs[%(process)d] %(message)s"))


def log_to_stderr_if_asked() -> None:
    """Follow the variable TFFS_LOG, which names a level."""
    if name := os.environ.get("TFFS_LOG", "").strip():
        if name.upper() not in logging.getLevelNamesMapping():
            raise ValueError(f"TFFS_LOG must be a level such as debug or warning, not {name!r}")
        log.setLevel(name.upper())
        log.addHandler(_stderr)


def hide_url_secrets(text: str) -> str:
    """A query has no reliable end, so all the text after its start is dropped."""
    start, scheme_end, rest = _PASSWORD.sub("***@", text).partition("://")
    path, question_mark, _ = rest.partition("?")
    return start + scheme_end + path + ("?***" if question_mark else "")


def _make_safe(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            escaped(hide_url_secrets(str(each))) if isinstance(each, str | BaseException) else each
            for each in record.args
        )
    return True


log.addFilter(_make_safe)
