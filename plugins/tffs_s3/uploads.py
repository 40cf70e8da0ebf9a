"""Writes and server-side copies: one request for a small object, a multipart upload otherwise."""

import base64
import errno
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tffs.errors import FileChangedError
from tffs.plugin import Condition, Stat, Upload, current_attempt, path_error, transient
from tffs_s3.addresses import Address, is_directory_bucket
from tffs_s3.checksums import crc32c
from tffs_s3.client import Client
from tffs_s3.downloads import head, stat_from_head
from tffs_s3.mocks import mock_ended
from tffs_s3.options import LARGEST_PART
from tffs_s3.replies import (
    Refusal,
    Reply,
    bad_reply,
    etag_of,
    parse_time,
    refusals_as_errors,
    version_of,
)

MOST_PARTS = 10_000

_PROMISED_SIZE = 1 << 40

# A stream of unknown size keeps equal parts, which R2 requires, up to part 9,000 (70 GiB by
# default). These (first index, size) steps then take it past 1 TiB.
_LATE_PART_SIZES = ((9400, 1600 << 20), (9200, 256 << 20), (9000, 64 << 20))

# Copies above this size go in parallel parts of this size.
_COPY_PART = 128 << 20

# Object metadata by which a writer whose reply was lost knows its own object.
_MARK = "tffs-write"

_COPIED_HEADERS = {
    "cache-control": "CacheControl",
    "content-disposition": "ContentDisposition",
    "content-encoding": "ContentEncoding",
    "content-language": "ContentLanguage",
    "content-type": "ContentType",
}


class S3Upload(Upload):
    """`_lock` guards the start of the multipart upload, which the first part to come makes."""

    parallel = True
    _checksummed = True

    def __init__(
        self, client: Client, address: Address, condition: Condition, size: int | None
    ) -> None:
        self._client = client
        self._address = address
        self._condition = condition
        self._size = size
        self._part_size = _equal_parts(address, size or 0, client.options.part_size)
        self._mark = os.urandom(16).hex()
        self._lock = threading.Lock()
        self._upload_id: str | None = None
        self._uses_crc = False
        self._aborted = False
        self._began_in_mock = bool(client.follow_mock())
        self._tries: list[int] = []  # The index of each part, once for each time that it was sent.
        self._parts: dict[int, tuple[dict[str, Any], int]] = {}

    def part_size(self, index: int) -> int:
        if self._size is None and self._part_size * MOST_PARTS < _PROMISED_SIZE:
            for first, size in _LATE_PART_SIZES:
                if index >= first:
                    return max(size, self._part_size)
        return self._part_size

    def put(self, data: memoryview) -> Stat:
        extra = {} if self._condition == Condition() else self._new_object()
        if "plain puts" in self._client.lacks:
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            extra["ContentMD5"] = base64.b64encode(digest).decode()
        return self._publish("PutObject", len(data), Body=[data], **extra)

    def write(self, index: int, data: memoryview) -> None:
        self.write_pieces(index, [data])

    def write_pieces(self, index: int, pieces: Sequence[memoryview]) -> None:
        if index >= MOST_PARTS:
            cause = f"An upload has at most {MOST_PARTS} parts: raise the S3 option part_size"
            raise OSError(errno.EFBIG, cause, self._address.url)
        with refusals_as_errors(self._address.url):
            part: dict[str, Any] = {"PartNumber": index + 1}
            upload_id = self._begin()
            if self._uses_crc:
                part["ChecksumCRC32C"] = crc32c(pieces)
            self._tries.append(index)
            reply = self._call("UploadPart", UploadId=upload_id, Body=pieces, **part)
            self._parts[index] = ({**part, "ETag": self._etag(reply)}, sum(map(len, pieces)))

    def commit(self) -> Stat:
        if not self._parts:
            return self.put(memoryview(b""))
        parts = [self._parts[index] for index in range(len(self._parts))]
        return self._publish(
            "CompleteMultipartUpload",
            sum(size for _, size in parts),
            UploadId=self._upload_id,
            MultipartUpload={"Parts": [part for part, _ in parts]},
        )

    def abort(self) -> None:
        self._aborted = True
        if self._upload_id is not None and not self._outlived_mock():
            try:
                self._call("AbortMultipartUpload", UploadId=self._upload_id)
            except Refusal as refusal:
                if refusal.status != 404:
                    raise refusal.as_error(self._address.url) from None

    def _begin(self) -> str:
        if not self._lock.acquire(timeout=current_attempt().timeout * 2):
            raise transient(path_error(TimeoutError, self._address.url, "The upload did not start"))
        try:
            if self._upload_id is None and not self._aborted:
                self._upload_id = self._create()
                if self._aborted:  # While the request was under way.
                    self.abort()
        finally:
            self._lock.release()
        if self._upload_id is None or self._aborted:
            raise path_error(OSError, self._address.url, "The upload was aborted")
        return self._upload_id

    def _create(self) -> str:
        """Offer CRC32C, which is far cheaper than a signed payload, and use it if accepted."""
        create = partial(self._call, "CreateMultipartUpload", **self._new_object())
        if not self._checksummed or "checksums" in self._client.lacks:
            reply = create()
        else:
            try:
                reply = create(ChecksumAlgorithm="CRC32C")
            except Refusal as refusal:
                if not refusal.may_dislike_header:
                    raise
                reply = create()
                self._client.lacks.add("checksums")
        if not reply.fields.get("UploadId"):
            raise bad_reply(self._address.url, "names no upload")
        self._uses_crc = reply.headers.get("x-amz-checksum-algorithm", "").upper() == "CRC32C"
        # A hedge's loser may replace the winner's part, which is harmless if their ETags are equal.
        self.may_hedge = (
            reply.headers.get("x-amz-server-side-encryption", "AES256") == "AES256"
            and "SSECustomerKey" not in self._client.options.extra_args
            and not is_directory_bucket(self._address.bucket)
        )
        return str(reply.fields["UploadId"])

    def _new_object(self) -> dict[str, Any]:
        return {"Metadata": {_MARK: self._mark}}

    def _publish(self, operation: str, size: int, **parameters: Any) -> Stat:
        url = self._address.url
        with refusals_as_errors(url):
            if landed := self._check_first(operation):
                return landed
            try:
                reply = self._call_on_condition(operation, parameters)
            except Refusal as refusal:
                if refusal.status in (404, 409, 412) and refusal.code != "NoSuchBucket":
                    return self._after_conflict(operation, refusal)
                if refusal.code == "InvalidPart" and len(self._tries) > len(self._parts):
                    self._take_stored_etags()
                    return self.commit()
                if (
                    _wants_md5(refusal)
                    and operation == "PutObject"
                    and "ContentMD5" not in parameters
                ):
                    self._client.lacks.add("plain puts")
                    return self.put(*parameters["Body"])
                raise
        mtime = parse_time(reply.headers.get("date", ""))
        return Stat(size, mtime, is_dir=False, version=version_of(self._etag(reply)))

    def _take_stored_etags(self) -> None:
        """A part that was given up may have landed after its repeat, with the same bytes."""
        self._tries, marker = [], 0
        while True:
            page = self._call("ListParts", UploadId=self._upload_id, PartNumberMarker=marker).fields
            for stored in page.get("Parts", ()):
                part, size = self._parts.get(stored.get("PartNumber", 0) - 1, ({}, None))
                if stored.get("Size") == size:
                    part["ETag"] = stored.get("ETag", "")
            if not page.get("IsTruncated") or page.get("NextPartNumberMarker", 0) <= marker:
                return
            marker = page["NextPartNumberMarker"]

    def _check_first(self, operation: str) -> Stat | None:
        """Check a condition that other stores ignore. Returns the stat if an earlier try landed.

        MinIO ignores If-Match for a missing key, and If-None-Match on a copy. moto ignores more.
        """
        condition = self._condition
        is_doubtful = condition.version is not None or (
            condition.must_be_absent and operation != "PutObject"
        )
        return self._check_target() if is_doubtful and not self._client.is_aws() else None

    def _check_target(self) -> Stat | None:
        """Raise unless the condition holds, or return the stat of what this upload wrote."""
        try:
            stat, is_ours = self._look()
        except Refusal as refusal:
            if refusal.status != 403:  # A writer need not be allowed to read.
                raise
            return None
        if is_ours:
            return stat
        self._condition.check(self._address.url, stat)
        return None

    def _call_on_condition(self, operation: str, parameters: dict[str, Any]) -> Reply:
        url, condition = self._address.url, self._condition
        if condition.must_be_absent:
            header, value = "IfNoneMatch", "*"
        elif condition.version is not None:
            header, value = "IfMatch", etag_of(url, condition.version)
        else:
            return self._call(operation, **parameters)
        feature = f"{header} on {operation}"
        if feature not in self._client.lacks:
            try:
                return self._call(operation, **parameters, **{header: value})
            except Refusal as refusal:
                if not refusal.may_dislike_header or _wants_md5(refusal):
                    raise
        stat, is_ours = self._look()
        if not is_ours:
            condition.check(url, stat)
        reply = self._call(operation, **parameters)
        # Only now is it certain that the condition was what the store refused.
        if feature not in self._client.lacks:
            self._client.lacks.add(feature)
            logging.getLogger("tffs").warning(
                "The store of %s refuses %s: tffs checks first and then writes, "
                "so two racing writers may both succeed",
                url,
                feature,
            )
        return reply

    def _after_conflict(self, operation: str, refusal: Refusal) -> Stat:
        """An earlier try may have landed and lost its reply, so look before reporting failure."""
        url, condition = self._address.url, self._condition
        if landed := self._check_target():
            return landed
        if refusal.status == 409:  # Another write is under way, and the next try shows who won.
            raise transient(refusal.as_error(url))
        if refusal.status == 412 and condition.must_be_absent:
            raise path_error(FileExistsError, url)
        if refusal.code == "NoSuchUpload":
            cause = "The upload was aborted, or it landed unheard and the file has changed since"
            raise path_error(FileChangedError, url, cause)
        if condition.version is None:
            raise refusal
        raise path_error(FileChangedError, url, "The file is not the required version")

    def _look(self) -> tuple[Stat | None, bool]:
        """The target's stat now, and whether this upload wrote it."""
        try:
            headers = head(self._client, self._address)
        except Refusal as refusal:
            if refusal.status == 404:
                return None, False
            raise
        is_ours = headers.get(f"x-amz-meta-{_MARK}") == self._mark
        return stat_from_head(self._address, headers), is_ours

    def _call(self, operation: str, **parameters: Any) -> Reply:
        if self._outlived_mock():
            raise mock_ended(self._address.url)
        return self._client.call(operation, self._address, Key=self._address.key, **parameters)

    def _outlived_mock(self) -> bool:
        return self._began_in_mock and not self._client.follow_mock()

    def _etag(self, reply: Reply) -> str:
        fields = reply.fields
        result = fields.get("CopyObjectResult") or fields.get("CopyPartResult") or fields
        etag = result.get("ETag") or reply.headers.get("etag")
        if not etag:
            raise bad_reply(self._address.url, "has no ETag")
        return str(etag)


class S3Copy(S3Upload):
    """An upload whose bytes the store takes from one version of another object."""

    _checksummed = False

    def __init__(
        self, client: Client, source: Address, stat: Stat, target: Address, condition: Condition
    ) -> None:
        super().__init__(client, target, condition, stat.size)
        self._source = source
        self._stat = stat
        self._part_size = _equal_parts(target, stat.size, _COPY_PART)
        self._from_source = {
            "CopySource": {"Bucket": source.bucket, "Key": source.key},
            "CopySourceIfMatch": etag_of(source.url, stat.version),
        }

    def steps(self) -> list[Callable[[], None]]:
        count = -(-self._stat.size // self._part_size)
        return [partial(self._copy_part, index) for index in range(count)] if count > 1 else []

    def commit(self) -> Stat:
        if not self._client.is_aws() and (self._parts or self._condition == Condition()):
            self._check_source()  # moto ignores CopySourceIfMatch.
        if self._parts:
            return super().commit()
        # The copy gets the source's metadata, said aloud only where it must also carry our mark.
        if self._condition == Condition():
            return self._publish("CopyObject", self._stat.size, **self._from_source)
        metadata = {"MetadataDirective": "REPLACE", **self._new_object()}
        return self._publish("CopyObject", self._stat.size, **self._from_source, **metadata)

    def _copy_part(self, index: int) -> None:
        start = index * self._part_size
        end = min(start + self._part_size, self._stat.size)
        with refusals_as_errors(self._address.url):
            upload_id = self._begin()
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
                raise
        self._parts[index] = ({"PartNumber": index + 1, "ETag": self._etag(reply)}, end - start)

    def _new_object(self) -> dict[str, Any]:
        headers = self._check_source()
        metadata = {
            name.removeprefix("x-amz-meta-"): value
            for name, value in headers.items()
            if name.startswith("x-amz-meta-")
        }
        kept = {name: headers[key] for key, name in _COPIED_HEADERS.items() if key in headers}
        return {**kept, "Metadata": {**metadata, _MARK: self._mark}}

    def _after_conflict(self, operation: str, refusal: Refusal) -> Stat:
        try:
            return super()._after_conflict(operation, refusal)
        except (OSError, Refusal):
            if operation == "CopyObject":  # Its 404 or 412 may be about the source.
                self._check_source()
            raise

    def _check_source(self) -> Mapping[str, str]:
        """The source's headers, if it is still the version that is being copied."""
        with refusals_as_errors(self._source.url):
            headers = head(self._client, self._source)
        if stat_from_head(self._source, headers).version != self._stat.version:
            raise path_error(FileChangedError, self._source.url, "The file changed during the copy")
        return headers


def _wants_md5(refusal: Refusal) -> bool:
    """A bucket with Object Lock does not take a signed payload for a checksum."""
    return refusal.status == 400 and "content-md5" in refusal.message.lower()


def _equal_parts(address: Address, size: int, least: int) -> int:
    part_size = max(least, -(-size // MOST_PARTS))
    if part_size > LARGEST_PART:
        raise OSError(errno.EFBIG, "The file is larger than an S3 object can be", address.url)
    return part_size
