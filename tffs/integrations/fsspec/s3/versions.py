"""The versions of objects: where each is found, and listings of them."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from tffs.core import extras
from tffs.core.store import Locate, Location
from tffs.integrations.fsspec.namespace.listing import Info
from tffs.integrations.fsspec.s3.info import describe
from tffs.plugin import DIRECTORY, Stat

MARK = "?versionId="


def locate_version(locate: Locate, bucket: str, key: str, version_id: str) -> Location:
    """The version goes before the key, so that no cache can take it for the current file."""
    location = locate(f"s3://{bucket}{MARK}{quote(version_id, safe='')}/{key}")
    extras.require(location)
    if version_id == "null":  # This is the one version that a write can replace.
        location.store.invalidate_stat(location.name)
    return location


def records_of(bucket: Location, key: str) -> list[dict[str, Any]]:
    """S3's record of each version of the file `key`, or of the files below it."""
    return [
        record
        for page in pages(bucket, Prefix=key)
        for record in page.get("Versions", ())
        if not key or f"{record['Key']}/".startswith(f"{key}/")
    ]


def list_versions(bucket: Location, key: str, *, old: bool) -> dict[str, Info]:
    """The info of each current file in a directory, or of the file `key`, with its `VersionId`.

    `old` adds the earlier versions, and the directories, even those whose files are all deleted.
    """
    top, inside = bucket.path.removeprefix("s3://"), key and f"{key}/"
    listed: list[dict[str, Any]] = []
    found: dict[str, Info] = {}
    for page in pages(bucket, Prefix=inside, Delimiter="/"):
        listed += [record for record in page.get("Versions", ()) if record["Key"] != inside]
        if old:
            names = (f"{top}/{each['Prefix'][:-1]}" for each in page.get("CommonPrefixes", ()))
            found |= {name: describe(name, DIRECTORY) for name in names}
    if key and not listed and not found:
        listed = [record for record in records_of(bucket, key) if record["Key"] == key]
    for record in listed:
        if old or record["IsLatest"]:
            name, version_id = f"{top}/{record['Key']}", record["VersionId"]
            name += f"{MARK}{version_id}" if old and version_id != "null" else ""
            mtime = int(record["LastModified"].timestamp()) * 10**9
            stat = Stat(record["Size"], mtime, False, record["ETag"].strip('"'))
            found[name] = record | describe(name, stat)
    return found


def pages(bucket: Location, **parameters: Any) -> Iterator[Mapping[str, Any]]:
    return extras.pages(bucket, "ListObjectVersions", "VersionIdMarker", **parameters)
