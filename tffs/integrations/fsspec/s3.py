"""Serving `s3://` itself, in the place of s3fs."""

import datetime
import re
from typing import Any

import fsspec
from fsspec.utils import stringify_path

from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.patterns import Info
from tffs.plugin import Stat

_PROTOCOLS = ("s3", "s3a")
_START = re.compile(r"^(s3a?://)?/*")


class TffsS3FileSystem(TffsFileSystem):
    """Names are `bucket/key`, as in s3fs. Pickles refer to this class by its name."""

    protocol = _PROTOCOLS
    _may_remove_missing = True  # Programs written for s3fs count on a missing key being no error.

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _START.sub("", stringify_path(path)).rstrip("/")

    def _url(self, path: Any) -> str:
        return f"s3://{self._strip_protocol(path)}"

    def _describe(self, name: str, stat: Stat) -> Info:
        info = super()._describe(name, stat)
        if not stat.is_dir:
            info["ETag"] = f'"{stat.version}"'
            info["LastModified"] = datetime.datetime.fromtimestamp(info["mtime"], datetime.UTC)
        return info


def register_fsspec(protocol: str) -> None:
    """Make fsspec serve `s3://` (or `s3a://`) with tffs in this process, in the place of s3fs."""
    if protocol not in _PROTOCOLS:
        raise ValueError(
            f"tffs can stand in for 's3' or 's3a', not {protocol!r}. "
            "Every backend is served as tffs://SCHEME/path, with no call"
        )
    fsspec.register_implementation(protocol, TffsS3FileSystem, clobber=True)
