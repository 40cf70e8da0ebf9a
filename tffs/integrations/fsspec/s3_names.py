"""What a name means under `s3://`, and what s3fs would say of it. Versions are named here."""

import datetime
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

from fsspec.utils import stringify_path, tokenize

from tffs.core.store import Location, Request
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.names import stat_of
from tffs.integrations.fsspec.options import refuse_s3_arguments
from tffs.integrations.fsspec.patterns import Info
from tffs.plugin import DIRECTORY, Stat

VERSION_MARK = "?versionId="

_START = re.compile(r"^(s3a?://)?/*")
_BUCKET = re.compile(r"arn:[^/]+:(?:outpost/[^/]+/)?(?:accesspoint|bucket)/[^/]+|[^/]*")

_NOT_IN_LISTINGS = ("ContentType", "VersionId")

# Caches keep a file's `ukey` on disk, so the keys of `info` that it is made from must not change.
_IDENTITY = ("name", "size", "type", "ETag", "mtime", "LastModified")


class S3Names(TffsFileSystem):
    """Names are `bucket/key`, and with `version_aware` also `bucket/key?versionId=ID`."""

    def __init__(self, *, version_aware: bool = False, **storage_options: Any) -> None:
        super().__init__(**storage_options)
        self.version_aware = bool(version_aware)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _START.sub("", stringify_path(path)).rstrip("/")

    def split_path(self, path: Any) -> tuple[str, str, str | None]:
        """The bucket, the key and the version."""
        name, version_id = self._strip_protocol(path), None
        if self.version_aware:
            name, _, version_id = name.partition(VERSION_MARK)
        bucket = _BUCKET.findall(name)[0]
        return bucket, name[len(bucket) + 1 :], version_id or None

    def _tffs_url(self, path: Any) -> str:
        if self.version_aware:
            return self._url_of_version(path, None)
        return f"s3://{self._strip_protocol(path)}"

    def _url_of_version(self, path: Any, version_id: str | None) -> str:
        """The version goes before the key, so that no cache can take it for the current file."""
        bucket, key, named = self.split_path(path)
        if named and version_id and named != version_id:
            raise ValueError(f"version_id={version_id!r} is not the version in {path!r}")
        if version_id := version_id or named:
            url = f"s3://{bucket}{VERSION_MARK}{quote(version_id, safe='')}/{key}"
            location = self._core.locate(url)
            extras_of(location)
            if version_id == "null":  # The one version that a write can replace.
                location.store.invalidate_stat(location.name)
            return url
        return f"s3://{bucket}/{key}".removesuffix("/") if bucket else "s3://"

    def _source(self, path: Any, arguments: Mapping[str, Any]) -> Location:
        if not arguments.get("version_id"):
            return super()._source(path, arguments)
        location = self._core.locate(self._url_of_version(path, arguments["version_id"]))
        refuse_s3_arguments(location.path, {**arguments, "version_id": None})
        return location

    def _require_version_aware(self, path: Any, argument: str) -> None:
        if not self.version_aware:
            raise ValueError(f"{argument} needs the storage option version_aware=True: {path!r}")

    def _describe(self, name: str, stat: Stat) -> Info:
        info = super()._describe(name, stat)
        info["Key"], info["Size"] = name, stat.size
        if stat.is_dir:
            info["StorageClass"] = "DIRECTORY" if "/" in name else "BUCKET"
        else:
            info["ETag"] = f'"{stat.version}"'
            info["LastModified"] = datetime.datetime.fromtimestamp(info["mtime"], datetime.UTC)
            info.update(stat.attributes or ())
        return info

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        name = self._strip_protocol(path)
        if not name:
            return self._describe(name, DIRECTORY)
        if kwargs.get("version_id"):
            self._require_version_aware(path, "version_id")
        if self.version_aware:
            name = name.partition(VERSION_MARK)[0]
        location = self._source(path, kwargs)
        stat = stat_of(location, fresh=refresh)
        if stat.is_dir or "ContentType" in (stat.attributes or ()):
            return self._describe(name, stat)
        info = _ListedInfo(self._describe(name, stat))
        info.look_again = lambda: self._describe(name, location.stat(fresh=True))
        return info

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return not self._strip_protocol(path) or super().exists(path, **kwargs)

    def isdir(self, path: Any) -> bool:
        return not self._strip_protocol(path) or super().isdir(path)

    def isfile(self, path: Any) -> bool:
        return bool(self._strip_protocol(path)) and super().isfile(path)

    def ukey(self, path: Any) -> str:
        return hashlib.sha256(str(_identity(self.info(path))).encode()).hexdigest()

    def checksum(self, path: Any, refresh: bool = False) -> int:
        return int(tokenize(_identity(self.info(path, refresh))), 16)

    def ls(
        self,
        path: Any,
        detail: bool = False,
        refresh: bool = False,
        versions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """The names in a directory, or at the top the buckets. `versions` adds the old files."""
        if versions:
            self._require_version_aware(path, "versions")
        if not self._strip_protocol(path) or not (versions or (detail and self.version_aware)):
            return super().ls(path, detail, **kwargs)
        found = self._list_versions(path, old=versions)
        if not found:
            return super().ls(path, detail, **kwargs)
        return [found[name] for name in sorted(found)] if detail else sorted(found)

    def walk(self, path: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any, Any]]:
        if not self._strip_protocol(path):
            raise ValueError("A walk needs a bucket, as in s3://bucket")
        return super().walk(path, *args, **kwargs)

    def object_version_info(self, path: Any, **kwargs: Any) -> list[dict[str, Any]]:
        """S3's record of each version of a file, newest first, or of the files in a directory."""
        self._require_version_aware(path, "object_version_info")
        bucket, key, _ = self.split_path(path)
        return [
            version
            for page in self._version_pages(bucket, Prefix=key)
            for version in page.get("Versions", ())
            if not key or f"{version['Key']}/".startswith(f"{key}/")
        ]

    def _list_versions(self, path: Any, *, old: bool) -> dict[str, Info]:
        bucket, key, _ = self.split_path(path)
        inside, records = key and f"{key}/", []
        found: dict[str, Info] = {}
        for page in self._version_pages(bucket, Prefix=inside, Delimiter="/"):
            records += [record for record in page.get("Versions", ()) if record["Key"] != inside]
            if old:  # These include folders whose files are all deleted.
                names = (
                    f"{bucket}/{each['Prefix'][:-1]}" for each in page.get("CommonPrefixes", ())
                )
                found |= {name: self._describe(name, DIRECTORY) for name in names}
        if key and not records and not found:
            records = [record for record in self.object_version_info(path) if record["Key"] == key]
        if not old:
            found = {info["name"]: info for info in super().ls(path, detail=True)}
        for record in records:
            if old or record["IsLatest"]:
                name, version_id = f"{bucket}/{record['Key']}", record["VersionId"]
                name += f"{VERSION_MARK}{version_id}" if old and version_id != "null" else ""
                mtime = int(record["LastModified"].timestamp()) * 10**9
                stat = Stat(record["Size"], mtime, False, record["ETag"].strip('"'))
                found[name] = record | self._describe(name, stat)
        return found

    def _version_pages(self, bucket: str, **parameters: Any) -> Iterator[Mapping[str, Any]]:
        return self._pages(bucket, "ListObjectVersions", "VersionIdMarker", **parameters)

    def _pages(
        self, bucket: str, operation: str, marker: str, **parameters: Any
    ) -> Iterator[Mapping[str, Any]]:
        """A listing that goes on from a key and a second `marker`."""
        start: dict[str, str] = {}
        while True:
            page = self._call("list", bucket, operation, **parameters, **start)
            yield page
            if not page.get("IsTruncated"):
                return
            following = {name: page.get(f"Next{name}") for name in ("KeyMarker", marker)}
            last, start = start, {name: value for name, value in following.items() if value}
            if start in (last, {}):
                raise path_error(OSError, f"s3://{bucket}", "The store's listing repeats a page")

    def _call(self, kind: str, path: Any, operation: str, **parameters: Any) -> Any:
        return ask(kind, self._locate(path), "call", operation, **parameters)


class _ListedInfo(dict[str, Any]):
    """The `info` of a file whose stat came from a listing. What that lacks is fetched on use.

    Libraries call `info` on each file that they have listed, and few want more than its size.
    """

    look_again: Callable[[], Info]

    def __missing__(self, key: str) -> Any:
        if key not in _NOT_IN_LISTINGS:
            raise KeyError(key)
        self.update(dict.fromkeys(_NOT_IN_LISTINGS) | self.look_again())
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


def _identity(info: Info) -> Info:
    return {key: info[key] for key in _IDENTITY if key in info}


def extras_of(location: Location) -> Any:
    """The S3 plugin's operations that are no part of the contract."""
    extras = getattr(location.store.plugin, "extras", None)
    if extras is None:
        cause = "This needs tffs's own S3 plugin, and another is registered"
        raise path_error(UnsupportedError, location.path, cause)
    return extras


def ask(kind: str, location: Location, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call one of the extras with the usual retries. `kind` is what `metrics()` counts it as."""
    call = partial(getattr(extras_of(location), method), location.path, *args, **kwargs)
    return location.store.requests.send(Request(kind, location.path, count=0), call)
