"""What S3 can do beyond the plugin contract. The fsspec filesystem for `s3://` calls these."""

import contextlib
import errno
from collections.abc import Mapping
from typing import Any

from tffs.plugin import path_error
from tffs_s3.operations.downloads import head
from tffs_s3.protocol.addresses import parse
from tffs_s3.protocol.attributes import user_metadata
from tffs_s3.protocol.replies import Refusal, refusals_as_errors
from tffs_s3.session.client import Client

_LONGEST_SIGNATURE = 7 * 24 * 3600

# S3 refuses us-east-1 as a bucket's location, and the other two are not real regions.
_DEFAULT_REGIONS = ("us-east-1", "aws-global", "auto")


class Extras:
    """Each method is one try, as a plugin's operations are."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def call(self, path: str, operation: str, **parameters: Any) -> Mapping[str, Any]:
        """Any of boto3's operations on a bucket or an object, with its reply."""
        address = parse(path)
        key = {"Key": address.key} if address.key else {}
        with refusals_as_errors(path):
            try:
                return self._client.call(operation, address, **key, **parameters).fields
            except Refusal as refusal:
                if refusal.code == "NoSuchUpload":
                    raise path_error(FileNotFoundError, path, "The upload has ended") from None
                raise

    def metadata(self, path: str) -> dict[str, str]:
        address = parse(path)
        if not address.key:
            raise path_error(IsADirectoryError, path, "Is a bucket")
        with refusals_as_errors(path):
            return user_metadata(head(self._client, address))

    def sign(self, path: str, method: str, seconds: int, parameters: Mapping[str, Any]) -> str:
        """A URL that lets anyone call boto3's `method` on `path`."""
        if not 1 <= seconds <= _LONGEST_SIGNATURE:
            raise ValueError(f"A signed URL lasts from 1 second to 7 days, not {seconds}: {path!r}")
        address = parse(path)
        if self._client.is_aws() and address.bucket not in self._client.regions:
            # A signature holds only in the bucket's own region, which even a refusal names.
            with contextlib.suppress(Refusal):
                self._client.call("HeadBucket", address)
            self._client.regions.setdefault(address.bucket, self._client.region_of(address))
        place = {"Bucket": address.bucket, "Key": address.key, "VersionId": address.version_id}
        named = {name: value for name, value in place.items() if value}
        return self._client.sign(address, method, seconds, {**named, **parameters})

    def make_bucket(self, path: str, region: str | None, acl: str | None) -> None:
        address = parse(path)
        if region:
            self._client.regions[address.bucket] = region
        region = self._client.region_of(address)
        parameters: dict[str, Any] = {"ACL": acl} if acl else {}
        if region not in _DEFAULT_REGIONS:
            parameters["CreateBucketConfiguration"] = {"LocationConstraint": region}
        try:
            self._client.call("CreateBucket", address, **parameters)
        except Refusal as refusal:
            if refusal.code == "BucketAlreadyExists":
                raise path_error(FileExistsError, path, "Another account has this name") from None
            if refusal.code != "BucketAlreadyOwnedByYou":  # By an earlier try, or another rank.
                raise refusal.as_error(path) from None

    def remove_bucket(self, path: str) -> None:
        try:
            self._client.call("DeleteBucket", parse(path))
        except Refusal as refusal:
            if refusal.code == "BucketNotEmpty":
                raise OSError(errno.ENOTEMPTY, "The bucket is not empty", path) from None
            raise refusal.as_error(path) from None
