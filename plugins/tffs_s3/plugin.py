"""The contract's operations, as S3 requests."""

import calendar
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tffs.errors import UnsupportedError
from tffs.plugin import (
    DIRECTORY,
    Condition,
    Download,
    FileChecksum,
    Page,
    Plugin,
    SentRead,
    Stat,
    Upload,
    as_directory,
    path_error,
)
from tffs_s3.addresses import Address, is_directory_bucket, parse
from tffs_s3.attributes import listed_attributes
from tffs_s3.buckets import list_buckets
from tffs_s3.checksums import checksum_in_etag
from tffs_s3.client import Client
from tffs_s3.copies import S3Append, S3Copy
from tffs_s3.downloads import head, start_download, stat_from_head
from tffs_s3.extras import Extras
from tffs_s3.options import read_options
from tffs_s3.replies import Refusal, bad_reply, refusals_as_errors, version_of
from tffs_s3.sent_reads import SentGet
from tffs_s3.uploads import S3Upload

# XML cannot carry control characters, and some stores trim the spaces around a name.
_UNSAFE_IN_XML = re.compile(r"[\x00-\x1f\x85\u2028\ufffe\uffff]|^\s|\s$")

# How a store that has no batch delete, or dislikes its checksum, may answer.
_NO_BATCH_CODES = {"InvalidArgument", "InvalidRequest", "MalformedXML", "MissingContentMD5"}


class S3Plugin(Plugin):
    contract_version = 1
    may_hedge = True

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._client = Client(read_options(options))
        self.extras = Extras(self._client)

    def store_id(self) -> str:
        return self._client.store_id()

    def describe(self, path: str) -> Mapping[str, str]:
        return self._client.describe(parse(path))

    def checksum(self, stat: Stat) -> FileChecksum | None:
        return checksum_in_etag(stat)

    def close(self) -> None:
        self._client.close()

    def stat(self, path: str) -> Stat:
        address = parse(path)
        with refusals_as_errors(path):
            if _could_be_file(address):
                try:
                    return stat_from_head(address, head(self._client, address))
                except Refusal as refusal:
                    if refusal.code == "AccessDenied":
                        return self._stat_by_listing(address, refusal)
                    if refusal.status != 404:
                        raise
            if self._is_directory(address):
                return DIRECTORY
        raise path_error(FileNotFoundError, path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        address = parse(path)
        try:
            if _could_be_file(address):
                return start_download(self._client, address, offset, length, version)
        except Refusal as refusal:
            if refusal.code == "AccessDenied" and version is None:
                with refusals_as_errors(path):
                    self._stat_by_listing(address, refusal)
                raise path_error(IsADirectoryError, path) from None
            if refusal.status != 404 or refusal.code == "NoSuchBucket" or version is not None:
                raise refusal.as_error(path) from None
        try:
            is_directory = self._is_directory(address)
        except Refusal as refusal:
            if refusal.status != 403 or not _could_be_file(address):
                raise refusal.as_error(path) from None
            is_directory = False  # The store has said itself that there is no such file.
        raise path_error(IsADirectoryError if is_directory else FileNotFoundError, path)

    def send_read(self, path: str, length: int) -> SentRead | None:
        address = parse(path)
        if not _could_be_file(address) or address.version_id:
            return None
        response = self._client.send_get(address, Key=address.key, Range=f"bytes=0-{length - 1}")
        return None if response is None else SentGet(response, path, length)

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return S3Upload(self._client, _object_address(path), condition, size)

    def copy(
        self, source: str, stat: Stat, target: str, condition: Condition
    ) -> tuple[Upload, Sequence[Callable[[], None]]]:
        upload = S3Copy(self._client, parse(source), stat, _object_address(target), condition)
        return upload, upload.steps

    def extend(self, path: str, stat: Stat) -> tuple[Upload, Sequence[Callable[[], None]]]:
        upload = S3Append(self._client, _object_address(path), stat)
        return upload, upload.steps

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        # Nothing else takes `s3://`, so that a URL which lost its bucket cannot reach them all.
        if path.partition("://")[2] == "":
            return list_buckets(self._client, path, token)
        return self._page(path, prefix, token, Delimiter="/")

    def list_tree(self, path: str, prefix: str, token: str | None) -> Page:
        return self._page(path, prefix, token)

    def delete(self, path: str) -> None:
        address = _object_address(path)
        with refusals_as_errors(path):
            self._client.call("DeleteObject", address, Key=address.key)

    def delete_many(self, paths: Sequence[str]) -> None:
        addresses = [_object_address(path) for path in paths]
        first = addresses[0]
        if "batch deletes" in self._client.lacks or any(
            address.bucket != first.bucket or _UNSAFE_IN_XML.search(address.key)
            for address in addresses
        ):
            raise path_error(UnsupportedError, first.url)
        batch = {"Objects": [{"Key": address.key} for address in addresses], "Quiet": True}
        try:
            reply = self._client.call("DeleteObjects", first, Delete=batch)
        except Refusal as refusal:
            if not (refusal.is_unsupported or refusal.code in _NO_BATCH_CODES):
                raise refusal.as_error(first.url) from None
            self._client.lacks.add("batch deletes")
            raise path_error(UnsupportedError, first.url) from None
        for failure in reply.fields.get("Errors", ()):
            code = failure.get("Code", "")
            if code != "NoSuchKey":
                status = 403 if "Denied" in code else 400
                url = first.url.removesuffix(first.key) + failure.get("Key", "")
                raise Refusal(status, code, failure.get("Message", "")).as_error(url)

    def make_directory(self, path: str) -> None:
        if parse(path).key:
            super().make_directory(path)
        else:
            self.stat(path)  # Only `extras` makes and removes buckets.

    def remove_directory(self, path: str) -> None:
        if parse(path).key:
            super().remove_directory(path)

    def _stat_by_listing(self, address: Address, denial: Refusal) -> Stat:
        """The directory at a key that was denied. Raises `denial` if a file may be there.

        A policy for `team/*` denies the key `team`, and may deny the missing keys below it too.
        """

        def first_key(prefix: str) -> str | None:
            try:
                return self._first_key(address, prefix)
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

    def _is_directory(self, address: Address) -> bool:
        if address.version_id:
            return False
        prefix = address.key and as_directory(address.key)
        return bool(self._first_key(address, prefix)) or not prefix

    def _first_key(self, address: Address, prefix: str) -> str:
        """Empty if no key starts with `prefix`."""
        tokens: set[str | None] = set()
        token = None
        while token not in tokens:  # A page can be empty, and still have another after it.
            tokens.add(token)
            fields, token = self._list_objects(address, prefix, token, MaxKeys=1)
            if contents := fields.get("Contents"):
                return str(contents[0].get("Key") or prefix)
            if token is None or not prefix:
                return ""
        raise path_error(OSError, address.url, "The store's listing repeats a page")

    def _page(self, path: str, prefix: str, token: str | None, **parameters: Any) -> Page:
        address = parse(as_directory(path))._replace(url=path)
        start = address.key + ("" if is_directory_bucket(address.bucket) else prefix)
        with refusals_as_errors(path):
            fields, token = self._list_objects(address, start, token, **parameters)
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
        self, address: Address, prefix: str, token: str | None, **parameters: Any
    ) -> tuple[Mapping[str, Any], str | None]:
        if token is not None:
            parameters["ContinuationToken"] = token
        fields = self._client.call("ListObjectsV2", address, Prefix=prefix, **parameters).fields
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
    version, attributes = (
        version_of(item.get("ETag", "")),
        listed_attributes(item.get("StorageClass")),
    )
    return Stat(item["Size"], mtime, False, version, attributes=attributes)


def _could_be_file(address: Address) -> bool:
    return bool(address.key) and not address.key.endswith("/")


def _object_address(path: str) -> Address:
    address = parse(path)
    if not address.key:
        raise path_error(IsADirectoryError, path, "Is a bucket")
    if address.version_id:
        raise path_error(UnsupportedError, path, "A version of a file can only be read")
    return address
