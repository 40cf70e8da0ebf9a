"""The logger "tffs", which never shows a URL's password or query, or a terminal escape."""

import logging
import os

from tffs.errors import escaped, hide_secrets

log = logging.getLogger("tffs")

_stderr = logging.StreamHandler()
_stderr.setFormatter(logging.Formatter("%(asctime)s tffs[%(process)d] %(message)s"))


def log_to_stderr_if_asked() -> None:
    """Follow the variable TFFS_LOG, which names a level."""
    if name := os.environ.get("TFFS_LOG", "").strip():
        if name.upper() not in logging.getLevelNamesMapping():
            raise ValueError(f"TFFS_LOG must be a level such as debug or warning, not {name!r}")
        log.setLevel(name.upper())
        log.addHandler(_stderr)


def _make_safe(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(
            escaped(hide_secrets(str(each))) if isinstance(each, str | BaseException) else each
            for each in record.args
        )
    return True


log.addFilter(_make_safe)
