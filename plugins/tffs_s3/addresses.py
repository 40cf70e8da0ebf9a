"""Buckets and keys out of URLs."""

import errno
import re
from typing import NamedTuple

_LONGEST_KEY = 1024
_ACCESS_POINT = r"arn:[^/]+:(?:outpost/[^/]+/)?accesspoint/[^/]+"
_URL = re.compile(rf"[^:]+://({_ACCESS_POINT}|[\w.-]{{1,255}})(?:/(.*))?", re.DOTALL | re.ASCII)


class Address(NamedTuple):
    url: str
    bucket: str
    key: str


def parse(url: str) -> Address:
    match = _URL.fullmatch(url)
    if match is None:
        raise ValueError(f"An S3 URL needs a valid bucket name, as in s3://bucket/key: {url!r}")
    key = match[2] or ""
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        raise ValueError(f"An S3 key must be valid Unicode: {url!r}") from None
    if size > _LONGEST_KEY:
        raise OSError(errno.ENAMETOOLONG, f"An S3 key holds at most {_LONGEST_KEY} bytes", url)
    return Address(url, match[1], key)


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(("--x-s3", "--xa-s3"))


def is_ordinary_bucket(bucket: str) -> bool:
    """False for access points and directory buckets, which have their own ways to sign."""
    special = ("-s3alias", "--ol-s3", "--op-s3", ".mrap")
    return not (
        bucket.startswith("arn:") or bucket.endswith(special) or is_directory_bucket(bucket)
    )
