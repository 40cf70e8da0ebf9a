"""What parsers raise. They know no paths, so their callers add one with `errors_with_path`."""

import contextlib
from collections.abc import Iterator

from tffs.errors import CorruptFileError, UnsupportedError, path_error


class Damaged(ValueError):
    """The bytes break the format's rules, or one of our limits."""


class DamagedAt(Damaged):
    """Damage at a known place in a file that is read from start to end."""

    def __init__(self, cause: str, offset: int, *, inflated: bool = False) -> None:
        where = " of the decompressed data" if inflated else ""
        super().__init__(f"{cause} (at offset {offset}{where})")
        self.cause = cause
        self.offset = offset


class Refused(Exception):
    """The bytes are valid, but use something that we do not read."""


class NeedsWholeFile(Exception):
    """The file's samples cannot be parsed one at a time, only by reading it from its start."""


@contextlib.contextmanager
def errors_with_path(path: str) -> Iterator[None]:
    """Turn a parser's error into the public error that names the file."""
    try:
        yield
    except Damaged as error:
        raise path_error(CorruptFileError, path, str(error)) from None
    except Refused as error:
        raise path_error(UnsupportedError, path, str(error)) from None
