"""Listings of buckets and keys, and what they show about directories."""

import calendar
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tffs.plugin import DIRECTORY, Page, Stat, as_directory, path_error
from tffs_s3.protocol.addresses import Address, is_directory_bucket, parse
from tffs_s3.protocol.attributes import listed_attributes
from tffs_s3.protocol.replies import Refusal, bad_reply, refusals_as_errors, version_of
from tffs_s3.session.client import Client


def list_buckets(client: Client, url: str, token: str | None) -> Page:
    """The account's buckets, as directories whose time is that of their creation."""
    more = {} if token is None else {"ContinuationToken": token}
    with refusals_as_errors(url):
        fields = client.call("ListBuckets", Address(url, "", ""), **more).fields
    entries = []
    for bucket in fields.get("Buckets", ()):
        if not bucket.get("Name"):
            raise bad_reply(url, "lists a bucket without a name")
        seconds = int(bucket["CreationDate"].timestamp()) if "CreationDate" in bucket else 0
        entries.append((bucket["Name"], replace(DIRECTORY, mtime_ns=seconds * 10**9)))
    return Page(entries, fields.get("ContinuationToken") or None)


def stat_by_listing(client: Client, address: Address, denial: Refusal) -> Stat:
    """The directory at a key that was denied. Raises `denial` if a file may be there.

    A policy for `team/*` denies the key `team`, and may deny the missing keys below it too.
    """

    def first_key(prefix: str) -> str | None:
        try:
            return _first_key(client, address, prefix)
        except Refusal as refusal:
            if refusal.status not in (400, 403):
                raise
            return None

    if address.version_id:
        raise denial
    first = first_key(address.key)  # The key itself sorts before all others that start so.
    if first != address.key:
        below = first_key(as_directory(address.key))
        if below:
            return DIRECTORY
        if first is not None and below is not None:
            raise path_error(FileNotFoundError, address.url)
    raise denial


def is_directory(client: Client, address: Address) -> bool:
    if address.version_id:
        return False
    prefix = address.key and as_directory(address.key)
    return bool(_first_key(client, address, prefix)) or not prefix


def _first_key(client: Client, address: Address, prefix: str) -> str:
    """Empty if no key starts with `prefix`."""
    tokens: set[str | None] = set()
    token = None
    while token not in tokens:  # A page can be empty, and still have another after it.
        tokens.add(token)
        fields, token = _list_objects(client, address, prefix, token, MaxKeys=1)
        if contents := fields.get("Contents"):
            return str(contents[0].get("Key") or prefix)
        if token is None or not prefix:
            return ""
    raise path_error(OSError, address.url, "The store's listing repeats a page")


def list_page(client: Client, path: str, prefix: str, token: str | None, **parameters: Any) -> Page:
    address = parse(as_directory(path))._replace(url=path)
    start = address.key + ("" if is_directory_bucket(address.bucket) else prefix)
    with refusals_as_errors(path):
        fields, token = _list_objects(client, address, start, token, **parameters)
    try:
        found = [(item["Prefix"], DIRECTORY) for item in fields.get("CommonPrefixes", ())]
        found += [(item["Key"], _listed_stat(item)) for item in fields.get("Contents", ())]
    except (KeyError, OverflowError, ValueError):
        raise bad_reply(path, "lists a file without a valid name, size and time") from None
    skip = len(address.key)
    entries = [
        (key[skip:].removesuffix("/"), stat)
        for key, stat in found
        if key.startswith(address.key) and key != address.key
    ]
    return Page(entries, token)


def _list_objects(
    client: Client, address: Address, prefix: str, token: str | None, **parameters: Any
) -> tuple[Mapping[str, Any], str | None]:
    if token is not None:
        parameters["ContinuationToken"] = token
    fields = client.call("ListObjectsV2", address, Prefix=prefix, **parameters).fields
    if "IsTruncated" not in fields:
        raise bad_reply(address.url, "is not a listing")
    if not fields["IsTruncated"]:
        return fields, None
    if not fields.get("NextContinuationToken"):
        raise bad_reply(address.url, "is a listing that is cut short, with no way to go on")
    return fields, fields["NextContinuationToken"]


def _listed_stat(item: Mapping[str, Any]) -> Stat:
    if item["Key"].endswith("/"):
        return replace(DIRECTORY, size=max(item["Size"], 0))  # A marker may hold bytes to lose.
    if not item["Key"] or item["Size"] < 0:
        raise ValueError
    # Whole seconds, as in a HEAD's reply, so that a stat is the same from either.
    mtime = calendar.timegm(item["LastModified"].utctimetuple()) * 10**9
    attributes = listed_attributes(item.get("StorageClass"))
    return Stat(item["Size"], mtime, False, version_of(item.get("ETag", "")), attributes=attributes)
