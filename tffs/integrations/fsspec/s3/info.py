"""What s3fs's `info` says of a file, a directory or a bucket."""

import datetime
from collections.abc import Callable
from typing import Any

from tffs.integrations.fsspec.namespace import listing
from tffs.integrations.fsspec.namespace.listing import Info
from tffs.plugin import Stat

_NOT_IN_LISTINGS = ("ContentType", "VersionId")


def describe(name: str, stat: Stat) -> Info:
    info = listing.describe(name, stat)
    info["Key"], info["Size"] = name, stat.size
    if stat.is_dir:
        info["StorageClass"] = "DIRECTORY" if "/" in name else "BUCKET"
    else:
        info["ETag"] = f'"{stat.version}"'
        info["LastModified"] = datetime.datetime.fromtimestamp(info["mtime"], datetime.UTC)
        info.update(stat.attributes or ())
    return info


class LazyInfo(dict[str, Any]):
    """The `info` of a file whose stat came from a listing. It fetches the missing keys on use.

    Libraries call `info` on each file that they have listed, and few want more than its size.
    """

    fetch: Callable[[], Info]

    def __missing__(self, key: str) -> Any:
        if key not in _NOT_IN_LISTINGS:
            raise KeyError(key)
        self.update(dict.fromkeys(_NOT_IN_LISTINGS) | self.fetch())
        return self[key]

    def __contains__(self, key: object) -> bool:
        return key in _NOT_IN_LISTINGS or super().__contains__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)

    def __eq__(self, other: object) -> bool:
        """Programs compare two results to learn whether a file has changed."""
        unknown = dict.fromkeys(_NOT_IN_LISTINGS)
        return isinstance(other, dict) and {**self, **unknown} == {**other, **unknown}

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
