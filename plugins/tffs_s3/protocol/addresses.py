"""Buckets and keys out of URLs."""

import errno
import re
from typing import NamedTuple
from urllib.parse import unquote

from tffs.errors import UnsupportedError
from tffs.plugin import path_error

_LONGEST_KEY = 1024
_ACCESS_POINT = r"arn:[^/]+:(?:outpost/[^/]+/)?accesspoint/[^/?]+"
# One version of an object is `s3://bucket?versionId=ID/key`. After the key, it could be a name.
_VERSION = r"\?versionId=([\w.~%-]+)"
_URL = re.compile(
    rf"[^:]+://({_ACCESS_POINT}|[\w.-]{{1,255}})(?:{_VERSION})?(?:/(.*))?", re.DOTALL | re.ASCII
)


class Address(NamedTuple):
    url: str
    bucket: str
    key: str
    version_id: str | None = None

    @property
    def could_be_file(self) -> bool:
        return bool(self.key) and not self.key.endswith("/")


def parse(url: str) -> Address:
    match = _URL.fullmatch(url)
    if match is None:
        raise ValueError(f"An S3 URL needs a valid bucket name, as in s3://bucket/key: {url!r}")
    key = match[3] or ""
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        raise ValueError(f"An S3 key must be valid Unicode: {url!r}") from None
    if size > _LONGEST_KEY:
        raise OSError(errno.ENAMETOOLONG, f"An S3 key holds at most {_LONGEST_KEY} bytes", url)
    return Address(url, match[1], key, match[2] and unquote(match[2]))


def parse_object(url: str) -> Address:
    """The address of an object that is to be written or deleted."""
    address = parse(url)
    if not address.key:
        raise path_error(IsADirectoryError, url, "Is a bucket")
    if address.version_id:
        raise path_error(UnsupportedError, url, "A version of a file can only be read")
    return address


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def is_ordinary_bucket(bucket: str) -> bool:
    """False for access points and directory buckets, which have their own ways to sign."""
    special = ("-s3alias", "--ol-s3", "--op-s3", ".mrap")
    return not (
        bucket.startswith("arn:") or bucket.endswith(special) or is_directory_bucket(bucket)
    )
