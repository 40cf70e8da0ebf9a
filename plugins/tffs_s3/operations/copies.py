"""Uploads whose bytes the store takes from one version of an object: copies and appends."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tffs.errors import FileChangedError, UnsupportedError
from tffs.plugin import Condition, Stat, path_error
from tffs_s3.operations.downloads import head, stat_from_head
from tffs_s3.operations.inheritance import MISSING_METADATA
from tffs_s3.operations.uploads import S3Upload, equal_parts
from tffs_s3.options import LARGEST_PART, SMALLEST_PART
from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.attributes import MARK, OWN_KEY
from tffs_s3.protocol.replies import Refusal, etag_of, refusals_as_errors, version_of
from tffs_s3.session.client import Client

# Copies above this size go in parallel parts of this size.
_COPY_PART = 128 << 20

# An append spends about this many parts at most on the old bytes, and leaves the rest for new ones.
_MOST_OLD_PARTS = 1000


class _UploadFromObject(S3Upload):
    _checksummed = False

    def __init__(
        self, client: Client, source: Address, stat: Stat, target: Address, condition: Condition
    ) -> None:
        super().__init__(client, target, condition, None)
        self._source = source
        self._heir = self._inherit_from(source)
        self._stat = stat
        version = {"VersionId": source.version_id} if source.version_id else {}
        self._from_source = {
            "CopySource": {"Bucket": source.bucket, "Key": source.key, **version},
            "CopySourceIfMatch": etag_of(source.url, stat.version),
        }

    def _steps(self, count: int) -> list[Callable[[], None]]:
        return [partial(self._copy_part, index) for index in range(count)]

    def _copy_part(self, index: int) -> None:
        url, start = self._address.url, index * self._part_size
        end = min(start + self._part_size, self._stat.size)
        with refusals_as_errors(url):
            upload_id = self._begin()
            self._tries.append(index)
            try:
                reply = self._call(
                    "UploadPartCopy",
                    UploadId=upload_id,
                    PartNumber=index + 1,
                    CopySourceRange=f"bytes={start}-{end - 1}",
                    **self._from_source,
                )
            except Refusal as refusal:
                if refusal.status in (400, 404, 412, 416):
                    self._check_source()
                if refusal.may_dislike_header:
                    raise path_error(UnsupportedError, url, refusal.message) from None
                raise
        if not reply.fields.get("CopyPartResult"):  # The store mistook it for an empty part.
            raise path_error(UnsupportedError, url, "The store does not copy parts")
        self._parts[index] = ({"PartNumber": index + 1, "ETag": self._etag(reply)}, end - start)

    def _check_source(self) -> Mapping[str, str]:
        """The source's headers, if it is still the version that is being copied."""
        with refusals_as_errors(self._source.url):
            headers = head(self._client, self._source)
        if stat_from_head(self._source, headers).version != self._stat.version:
            raise path_error(FileChangedError, self._source.url, "The file changed during the copy")
        return headers


class S3Append(_UploadFromObject):
    """The parts are equal, as R2 demands, and of a size that leaves only a few old bytes over."""

    def __init__(self, client: Client, address: Address, stat: Stat) -> None:
        if stat.size < SMALLEST_PART:
            raise path_error(UnsupportedError, address.url)
        # A stat that comes straight from the store names the old version, and may have gaps.
        given, of_old = (stat.attributes or {}).items(), ("VersionId", OWN_KEY)
        attributes = {name: it for name, it in given if it is not None and name not in of_old}
        unchanged = Condition(version=stat.version, attributes=attributes)
        super().__init__(client, address, stat, address, unchanged)
        wanted = min(stat.size // client.options.part_size, _MOST_OLD_PARTS)
        count = max(wanted, -(-stat.size // LARGEST_PART))
        self._part_size = stat.size // count
        self.steps = self._steps(count)


class S3Copy(_UploadFromObject):
    """The copy gets its source's headers, metadata, tags and KMS key, unless it is given others."""

    def __init__(
        self, client: Client, source: Address, stat: Stat, target: Address, condition: Condition
    ) -> None:
        super().__init__(client, source, stat, target, condition)
        self._size = stat.size
        self._part_size = equal_parts(target, stat.size, _COPY_PART)
        self._unmarked_tries = 0
        count = -(-stat.size // self._part_size)
        in_parts = count > 1 and (stat.size > LARGEST_PART or self._can_describe_source())
        self.steps = self._steps(count) if in_parts else []

    def commit(self) -> Stat:
        if self._parts:
            if not self._client.is_aws():
                self._check_source()  # moto ignores CopySourceIfMatch.
            return super().commit()
        source = self._check_source()
        copy = partial(self._publish, "CopyObject", self._stat.size, **self._from_source)
        if "Tagging" in self._attributes:
            copy = partial(copy, TaggingDirective="REPLACE")
        with refusals_as_errors(self._address.url):
            if self._attributes or self._directive == "REPLACE":
                headers = self._marked(self._heir.headers(source))
                return copy(MetadataDirective="REPLACE", Headers=headers)
            # Adding the mark means sending all the headers again, so it is left out if that could
            # change one.
            if self._condition != Condition():
                if MISSING_METADATA not in source:
                    headers = self._marked(self._heir.headers(source))
                    if "".join(headers.values()).isascii() and MARK in headers:
                        return copy(MetadataDirective="REPLACE", Headers=headers)
                self._unmarked_tries += 1
            return copy(Headers=self._heir.encryption(source))

    def _can_describe_source(self) -> bool:
        """A copy in parts must send the metadata and tags. In one request, the store keeps them."""
        return MISSING_METADATA not in self._check_source() and self._heir.read_tags() is not None

    def _description(self) -> dict[str, Any]:
        source = self._check_source()
        tagging = self._heir.tagging(source, always_ask=True)
        return {"Headers": self._marked(self._heir.headers(source)), **tagging}

    def _is_ours(self, headers: Mapping[str, str]) -> bool:
        # With no mark, the source's ETag at the target is the only sign that a try has landed.
        is_same = version_of(headers.get("etag", "")) == self._stat.version
        return (is_same and self._unmarked_tries > 1) or super()._is_ours(headers)

    def _after_conflict(self, operation: str, refusal: Refusal) -> Stat:
        try:
            return super()._after_conflict(operation, refusal)
        except (OSError, Refusal):
            if operation == "CopyObject":  # Its 404 or 412 may be about the source.
                self._check_source()
            raise
