"""What both transports return and raise, and what S3's refusals mean."""

import contextlib
import errno
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from tffs.errors import FileChangedError, UnsupportedError
from tffs.plugin import Stat, path_error, transient
from tffs_s3.http.headers import parse_time
from tffs_s3.protocol.attributes import attributes_of

_THROTTLING_CODES = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"}
_TRANSIENT_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}

# An error that comes inside a 200 has only its code. Any that is not here counts as a 500.
_USUAL_STATUS = {
    **dict.fromkeys(("EntityTooLarge", "EntityTooSmall", "InvalidPart", "InvalidPartOrder"), 400),
    **dict.fromkeys(("InvalidArgument", "InvalidRequest"), 400),
    **dict.fromkeys(("AccessDenied", "AllAccessDisabled", "InvalidObjectState"), 403),
    **dict.fromkeys(("NoSuchBucket", "NoSuchKey", "NoSuchUpload"), 404),
    "ConditionalRequestConflict": 409,
    "PreconditionFailed": 412,
}

EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}


class Body(Protocol):
    """A reply's body. Its methods raise plain OSErrors, which name no path."""

    def readinto(self, buffer: memoryview, /) -> int: ...

    def read_arrived(self, pieces: Iterable[memoryview], most: int) -> int: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # With lower-case names.
    fields: Mapping[str, Any]  # As boto3 parses them. A GET's "Body" is a `Body`.


class Refusal(Exception):
    """An error reply from S3. It leaves this package only through `as_error`."""

    def __init__(self, status: int, code: str, message: str, region: str | None = None) -> None:
        if status < 300 or status == 500:  # botocore reports an error inside a 200 as a 500.
            status = _USUAL_STATUS.get(code, 500)
        super().__init__(status, code)
        self.status = status
        self.code = code
        self.message = message
        self.region = region

    @property
    def is_unsupported(self) -> bool:
        """Whether the store lacks the operation, or a header that was sent."""
        return self.status in (405, 501) or self.code in ("NotImplemented", "UnsupportedHeader")

    @property
    def may_dislike_header(self) -> bool:
        """Whether the same request is worth a try without its optional header."""
        return self.is_unsupported or self.code in ("InvalidArgument", "InvalidRequest")

    def as_error(self, url: str) -> OSError:
        cause = f"S3 answered {self.status} {self.code}".rstrip()
        cause += f": {self.message}" if self.message else ""
        if self.code == "NoSuchBucket":
            return path_error(FileNotFoundError, url, "The bucket does not exist")
        if self.status == 404 and self.code != "NoSuchUpload":
            return path_error(FileNotFoundError, url)
        if self.code in EXPIRED_CODES:
            return transient(path_error(PermissionError, url, cause))
        if self.code == "RequestTimeTooSkewed":
            return path_error(PermissionError, url, f"This machine's clock is wrong. {cause}")
        if self.status in (401, 403):
            return path_error(PermissionError, url, cause)
        if self.is_unsupported:
            return path_error(UnsupportedError, url, cause)
        if 300 <= self.status < 400:
            return path_error(OSError, url, f"tffs follows no redirect to another host. {cause}")
        if self.status == 507:
            return OSError(errno.ENOSPC, cause, url)
        error = path_error(OSError, url, cause)
        if self.status in (429, 503) or self.code in _THROTTLING_CODES:
            return transient(error, throttled=True)
        if self.status >= 500 or self.status == 408 or self.code in _TRANSIENT_CODES:
            return transient(error)
        return error


@contextlib.contextmanager
def refusals_as_errors(url: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.as_error(url) from None


def bad_reply(url: str, fault: str) -> OSError:
    return transient(path_error(OSError, url, f"The store's reply {fault}"))


def version_of(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')


def etag_of(url: str, version: str) -> str:
    if not (version.isascii() and version.isprintable()):  # It would break the request's head.
        raise path_error(FileChangedError, url, "The file is not the required version")
    return f'"{version}"'


def stat_of(url: str, headers: Mapping[str, str], size: int) -> Stat:
    version = version_of(headers.get("etag", ""))
    if not version:
        raise bad_reply(url, "has no ETag: is the endpoint an S3 store?")
    mtime = parse_time(headers.get("last-modified", ""))
    return Stat(size, mtime, False, version, attributes=attributes_of(headers))
