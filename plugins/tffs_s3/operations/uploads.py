"""Writes: one request for a small object, a multipart upload otherwise."""

import contextlib
import errno
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tffs.errors import FileChangedError
from tffs.plugin import Condition, Stat, Upload, current_attempt, path_error, transient
from tffs_s3.http.headers import parse_time
from tffs_s3.mocks import mock_ended
from tffs_s3.operations.claims import claimed
from tffs_s3.operations.downloads import head, stat_from_head
from tffs_s3.operations.inheritance import Inheritance, explain_refusal
from tffs_s3.operations.orphans import OrphanedUploads
from tffs_s3.options import LARGEST_PART
from tffs_s3.protocol.addresses import Address, is_directory_bucket, parse
from tffs_s3.protocol.attributes import (
    CREATING_OPERATIONS,
    ENCRYPTION,
    LARGEST_METADATA,
    MARK,
    METADATA,
    NEW_OBJECT,
    checked,
)
from tffs_s3.protocol.checksums import crc32c_header, md5_header
from tffs_s3.protocol.replies import (
    Refusal,
    Reply,
    bad_reply,
    etag_of,
    refusals_as_errors,
    version_of,
)
from tffs_s3.session.client import Client

MOST_PARTS = 10_000

_PROMISED_SIZE = 1 << 40

# A stream of unknown size keeps equal parts, which R2 requires, up to part 9,000 (70 GiB by
# default). These (first index, size) steps then take it past 1 TiB.
_LATE_PART_SIZES = ((9400, 1600 << 20), (9200, 256 << 20), (9000, 64 << 20))

_QUOTED = "quoted If-Match on writes"
_SIGNED_BODIES = "bodies with a signature and no checksum"


class S3Upload(Upload):
    """The first part to arrive starts the multipart upload, under `_lock`."""

    parallel = True
    _checksummed = True

    def __init__(
        self, client: Client, address: Address, condition: Condition, size: int | None
    ) -> None:
        self._client = client
        self._address = address
        self._condition = condition
        self._attributes, self._directive = _read_attributes(address, condition)
        self._inheritance: Inheritance | None = None
        if condition.inherits_from is not None:
            self._inherit_from(parse(condition.inherits_from))
        self._orphans = OrphanedUploads(client, address)
        self._size = size
        self._part_size = equal_parts(address, size or 0, client.options.part_size)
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
        is_plain = self._condition == Condition() and self._inheritance is None
        extra = {} if is_plain else self._description()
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
                part["ChecksumCRC32C"] = crc32c_header(pieces)
            self._tries.append(index)
            reply = self._call("UploadPart", UploadId=upload_id, Body=pieces, **part)
            self._parts[index] = ({**part, "ETag": self._etag(reply)}, sum(map(len, pieces)))

    def commit(self) -> Stat:
        if not self._parts:
            return self.put(memoryview(b""))
        self._orphans.abort(self._upload_id)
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
            self._orphans.abort(self._upload_id)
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
                if self._aborted:  # `abort` came while the request was under way.
                    self.abort()
        finally:
            self._lock.release()
        if self._upload_id is None or self._aborted:
            raise path_error(OSError, self._address.url, "The upload was aborted")
        return self._upload_id

    def _create(self) -> str:
        """Offer CRC32C, which is far cheaper than a signed payload, and use it if accepted."""
        create = partial(
            self._orphans.watch, self._call, "CreateMultipartUpload", **self._description()
        )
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
            reply.headers.get(ENCRYPTION, "AES256") == "AES256"
            and "SSECustomerKey" not in self._client.options.extra_args
            and not is_directory_bucket(self._address.bucket)
        )
        return str(reply.fields["UploadId"])

    def _inherit_from(self, source: Address) -> Inheritance:
        replaces = self._directive == "REPLACE"
        self._inheritance = Inheritance(
            self._client, source, self._address, self._attributes, replaces_metadata=replaces
        )
        return self._inheritance

    def _description(self) -> dict[str, Any]:
        """The parameters that describe the new object, beside those that the caller gave."""
        if (heir := self._inheritance) is not None:
            # If the source has gone, the write's condition or the read of its bytes says so.
            with contextlib.suppress(FileNotFoundError), refusals_as_errors(heir.source.url):
                found = head(self._client, heir.source)
                tagging = heir.tagging(found, always_ask=False)
                return {"Headers": self._marked(heir.headers(found)), **tagging}
        return {"Headers": self._marked({})}

    def _marked(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Add this upload's mark, if there is room."""
        given = {**self._client.options.extra_args, **self._attributes}
        headers = {**inherited, MARK: self._mark}
        metadata = [item for item in headers.items() if item[0].startswith(METADATA)]
        metadata += given.get("Metadata", {}).items()
        if sum(len(name + value) for name, value in metadata) > LARGEST_METADATA:
            del headers[MARK]
        return headers

    def _publish(self, operation: str, size: int, **parameters: Any) -> Stat:
        url = self._address.url
        with refusals_as_errors(url):
            if landed := self._check_first():
                return landed
            try:
                reply = self._call_on_condition(operation, parameters)
            except Refusal as refusal:
                if refusal.status in (404, 409, 412) and refusal.code != "NoSuchBucket":
                    return self._after_conflict(operation, refusal)
                if refusal.code == "InvalidPart" and len(self._tries) > len(self._parts):
                    self._take_stored_etags()
                    return self.commit()
                raise
        mtime = parse_time(reply.headers.get("date", ""))
        attributes = {"VersionId": reply.headers.get("x-amz-version-id")}
        return Stat(size, mtime, False, version_of(self._etag(reply)), attributes=attributes)

    def _take_stored_etags(self) -> None:
        """Use the store's ETags: an abandoned try may have replaced a part with the same bytes."""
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

    def _check_first(self) -> Stat | None:
        """Check a condition that other stores ignore. Returns the stat if an earlier try landed.

        MinIO ignores If-Match for a missing key, and If-None-Match on a copy. Some ignore all.
        """
        is_doubtful = self._condition != Condition() and not self._client.is_aws()
        return self._check_target() if is_doubtful else None

    def _check_target(self) -> Stat | None:
        """Raise unless the condition holds, or return the stat of what this upload wrote."""
        try:
            stat, is_ours = self._stat_target()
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
            header, value = "if-none-match", "*"
        elif condition.version is not None:
            header, value = "if-match", etag_of(url, condition.version)
        else:
            return self._call(operation, **parameters)
        feature = f"{header} on {operation}"
        if feature not in self._client.lacks:
            try:
                return self._call_with(header, value, operation, parameters)
            except Refusal as refusal:
                if not refusal.may_dislike_header:
                    raise
        with claimed(self._client, self._address, self._mark):
            stat, is_ours = self._stat_target()
            if not is_ours:
                condition.check(url, stat)
            reply = self._call(operation, **parameters)
        # Only now is it certain that the condition was what the store refused.
        self._client.lacks.add(feature)
        return reply

    def _call_with(
        self, header: str, value: str, operation: str, parameters: dict[str, Any]
    ) -> Reply:
        """Ceph and Spaces match only an ETag without its quotes, and so refuse the right one."""

        def call(spelling: str) -> Reply:
            headers = {**parameters.get("Headers", {}), header: spelling}
            return self._call(operation, **{**parameters, "Headers": headers})

        if _QUOTED not in self._client.lacks:
            try:
                return call(value)
            except Refusal as refusal:
                if refusal.status != 412 or not self._is_required_version():
                    raise
        reply = call(value.strip('"'))
        self._client.lacks.add(_QUOTED)
        return reply

    def _is_required_version(self) -> bool:
        if self._condition.version is not None and not self._client.is_aws():
            with contextlib.suppress(PermissionError), refusals_as_errors(self._address.url):
                stat, is_ours = self._stat_target()
                return not is_ours and stat is not None and stat.version == self._condition.version
        return False

    def _after_conflict(self, operation: str, refusal: Refusal) -> Stat:
        """An earlier try may have landed and lost its reply, so look before reporting failure."""
        url, condition = self._address.url, self._condition
        if landed := self._check_target():
            return landed
        if refusal.code == "ConditionalRequestConflict" and operation == "CompleteMultipartUpload":
            cause = "S3 gave the upload up, as another write met it. Write the file again"
            raise FileChangedError(errno.EAGAIN, cause, url)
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

    def _stat_target(self) -> tuple[Stat | None, bool]:
        """The target's stat now, and whether this upload wrote it."""
        try:
            headers = head(self._client, self._address)
        except Refusal as refusal:
            if refusal.status == 404:
                return None, False
            raise
        return stat_from_head(self._address, headers), self._is_ours(headers)

    def _is_ours(self, headers: Mapping[str, str]) -> bool:
        return headers.get(MARK) == self._mark

    def _call(self, operation: str, **parameters: Any) -> Reply:
        if self._outlived_mock():
            raise mock_ended(self._address.url)
        parameters["Key"] = self._address.key
        if self._attributes and operation in CREATING_OPERATIONS:
            parameters |= self._attributes
        if _SIGNED_BODIES not in self._client.lacks:
            try:
                return self._client.call(operation, self._address, **parameters)
            except Refusal as refusal:
                if not _wants_md5(refusal):
                    explain_refusal(refusal, parameters)
                    raise
            self._client.lacks.add(_SIGNED_BODIES)
        if "Body" in parameters and "ChecksumCRC32C" not in parameters:
            parameters["ContentMD5"] = md5_header(parameters["Body"])
        return self._client.call(operation, self._address, **parameters)

    def _outlived_mock(self) -> bool:
        return self._began_in_mock and not self._client.follow_mock()

    def _etag(self, reply: Reply) -> str:
        fields = reply.fields
        result = fields.get("CopyObjectResult") or fields.get("CopyPartResult") or fields
        etag = result.get("ETag") or reply.headers.get("etag")
        if not etag:
            raise bad_reply(self._address.url, "has no ETag")
        return str(etag)


def _read_attributes(address: Address, condition: Condition) -> tuple[dict[str, Any], str | None]:
    """The boto3 parameters of the new object, and whether it is to COPY or REPLACE the old ones."""
    if not condition.attributes:
        return {}, None
    owner = f"S3 arguments for {address.url!r}"
    attributes = checked(condition.attributes, (*NEW_OBJECT, "MetadataDirective"), owner)
    directive = attributes.pop("MetadataDirective", None)
    if directive not in (None, "COPY", "REPLACE"):
        raise ValueError(f"MetadataDirective must be COPY or REPLACE, in the {owner}")
    return attributes, directive


def _wants_md5(refusal: Refusal) -> bool:
    """A bucket with Object Lock does not take a signed payload for a checksum."""
    return refusal.status == 400 and "content-md5" in refusal.message.lower()


def equal_parts(address: Address, size: int, least: int) -> int:
    part_size = max(least, -(-size // MOST_PARTS))
    if part_size > LARGEST_PART:
        raise OSError(errno.EFBIG, "The file is larger than an S3 object can be", address.url)
    return part_size
