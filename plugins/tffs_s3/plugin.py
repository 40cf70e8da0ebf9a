"""The plugin contract, in terms of `operations`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
    path_error,
)
from tffs_s3.extras import Extras
from tffs_s3.operations.copies import S3Append, S3Copy
from tffs_s3.operations.deletes import delete, delete_many
from tffs_s3.operations.downloads import SentGet, head, start_download, stat_from_head
from tffs_s3.operations.listings import is_directory, list_buckets, list_page, stat_by_listing
from tffs_s3.operations.uploads import S3Upload
from tffs_s3.options import read_options
from tffs_s3.protocol.addresses import parse, parse_object
from tffs_s3.protocol.attributes import OWN_KEY
from tffs_s3.protocol.checksums import checksum_in_etag
from tffs_s3.protocol.replies import Refusal, refusals_as_errors
from tffs_s3.session.client import Client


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

    def may_share(self, path: str, stat: Stat) -> bool:
        # Only a HEAD or a GET gives the type. Either shows the right to read, and the encryption.
        now = stat if "ContentType" in (stat.attributes or ()) else self.stat(path)
        return now.version == stat.version and OWN_KEY not in (now.attributes or ())

    def close(self) -> None:
        self._client.close()

    def stat(self, path: str) -> Stat:
        address = parse(path)
        with refusals_as_errors(path):
            if address.could_be_file:
                try:
                    return stat_from_head(address, head(self._client, address))
                except Refusal as refusal:
                    if refusal.code == "AccessDenied":
                        return stat_by_listing(self._client, address, refusal)
                    if refusal.status != 404:
                        raise
            if is_directory(self._client, address):
                return DIRECTORY
        raise path_error(FileNotFoundError, path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        address = parse(path)
        try:
            if address.could_be_file:
                return start_download(self._client, address, offset, length, version)
        except Refusal as refusal:
            if refusal.code == "AccessDenied" and version is None:
                with refusals_as_errors(path):
                    stat_by_listing(self._client, address, refusal)
                raise path_error(IsADirectoryError, path) from None
            if refusal.status != 404 or refusal.code == "NoSuchBucket" or version is not None:
                raise refusal.as_error(path) from None
        try:
            is_dir = is_directory(self._client, address)
        except Refusal as refusal:
            if refusal.status != 403 or not address.could_be_file:
                raise refusal.as_error(path) from None
            is_dir = False  # The store has said itself that there is no such file.
        raise path_error(IsADirectoryError if is_dir else FileNotFoundError, path)

    def send_read(self, path: str, length: int) -> SentRead | None:
        address = parse(path)
        if not address.could_be_file or address.version_id:
            return None
        response = self._client.send_get(address, Range=f"bytes=0-{length - 1}")
        return None if response is None else SentGet(response, path, length)

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return S3Upload(self._client, parse_object(path), condition, size)

    def copy(
        self, source: str, stat: Stat, target: str, condition: Condition
    ) -> tuple[Upload, Sequence[Callable[[], None]]]:
        upload = S3Copy(self._client, parse(source), stat, parse_object(target), condition)
        return upload, upload.steps

    def extend(self, path: str, stat: Stat) -> tuple[Upload, Sequence[Callable[[], None]]]:
        upload = S3Append(self._client, parse_object(path), stat)
        return upload, upload.steps

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        # Nothing else takes `s3://`, so that a URL which lost its bucket cannot reach them all.
        if path.partition("://")[2] == "":
            return list_buckets(self._client, path, token)
        return list_page(self._client, path, prefix, token, Delimiter="/")

    def list_tree(self, path: str, prefix: str, token: str | None) -> Page:
        return list_page(self._client, path, prefix, token)

    def delete(self, path: str) -> None:
        delete(self._client, path)

    def delete_many(self, paths: Sequence[str]) -> None:
        delete_many(self._client, paths)

    def make_directory(self, path: str) -> None:
        if parse(path).key:
            super().make_directory(path)
        else:
            self.stat(path)  # Only `extras` makes and removes buckets.

    def remove_directory(self, path: str) -> None:
        if parse(path).key:
            super().remove_directory(path)
