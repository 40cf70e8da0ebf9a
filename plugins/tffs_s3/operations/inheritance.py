"""What a copy or an append takes over from its source: headers, metadata, tags and encryption.

An object that replaces its source also keeps its storage class and its ACL.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from tffs.plugin import path_error
from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.attributes import ENCRYPTION, KMS_KEY, described_headers, storage_headers
from tffs_s3.protocol.replies import Refusal
from tffs_s3.session.client import Client

MISSING_METADATA = "x-amz-missing-meta"
"""S3 counts here the items of metadata that it cannot show as headers."""


class Inheritance:
    """What the caller has `given` for the new object wins. `found` holds the source's headers."""

    def __init__(
        self,
        client: Client,
        source: Address,
        target: Address,
        given: Mapping[str, Any],
        *,
        replaces_metadata: bool,
    ) -> None:
        self.source = source
        self._client = client
        self._target = target
        self._given = given
        self._replaces_metadata = replaces_metadata

    def headers(self, found: Mapping[str, str]) -> dict[str, str]:
        headers = self.encryption(found)
        if self.source.url == self._target.url:
            headers |= storage_headers(found) | self._grants()
        if self._replaces_metadata:
            return headers
        if MISSING_METADATA in found:
            cause = (
                "The file has metadata that S3 cannot show as a header, and which would be lost. "
                "Read the file, and write it anew"
            )
            raise path_error(OSError, self.source.url, cause)
        return headers | described_headers(found, with_metadata="Metadata" not in self._given)

    def encryption(self, found: Mapping[str, str]) -> dict[str, str]:
        given, algorithm = {**self._client.options.extra_args, **self._given}, found.get(ENCRYPTION)
        if "SSECustomerKey" in given or given.get("ServerSideEncryption", algorithm) != algorithm:
            return {}
        is_same_bucket = self.source.bucket == self._target.bucket
        if algorithm == "AES256":  # AWS does at least this to every object.
            is_kept = is_same_bucket and not self._client.is_aws()
        else:
            uses_kms = (algorithm or "").startswith("aws:kms")
            is_kept = uses_kms and (is_same_bucket or not self._target_has_own_key())
        return {name: found[name] for name in (ENCRYPTION, KMS_KEY) if is_kept and name in found}

    def tagging(self, found: Mapping[str, str], *, always_ask: bool) -> dict[str, str]:
        """The parameter Tagging, if the source has tags."""
        has_tags = found.get("x-amz-tagging-count", "0") != "0"
        if "Tagging" in self._given or not (has_tags or always_ask):
            return {}
        tags = self.read_tags()
        if tags is None and has_tags:
            cause = "The file's tags would be lost. To keep them, allow s3:GetObjectTagging"
            raise path_error(PermissionError, self.source.url, cause)
        if not tags:
            return {}
        defaults = dict(parse_qsl(self._client.options.extra_args.get("Tagging", ""), True))
        return {"Tagging": urlencode(defaults | tags, quote_via=quote)}

    def read_tags(self) -> dict[str, str] | None:
        """None if they may not be read."""
        try:
            reply = self._client.call("GetObjectTagging", self.source, Key=self.source.key)
        except Refusal as refusal:
            if refusal.status == 403:
                return None
            if refusal.may_dislike_header:  # The store has no tags.
                return {}
            raise refusal.as_error(self.source.url) from None
        return {tag["Key"]: tag["Value"] for tag in reply.fields.get("TagSet", ())}

    def _grants(self) -> dict[str, str]:
        """The headers that repeat the source's ACL, if that lets in anyone but its owner."""
        client, lack = self._client, f"ACLs in {self.source.bucket}"
        if "ACL" in {**client.options.extra_args, **self._given} or lack in client.lacks:
            return {}
        try:
            acl = client.call("GetObjectAcl", self.source, Key=self.source.key).fields
        except Refusal as refusal:
            # moto answers 500 for an object that has no ACL.
            if refusal.status > 501 or (refusal.status == 500 and client.is_aws()):
                raise
            if refusal.status == 403 or refusal.is_unsupported:
                client.lacks.add(lack)
            return {}
        grantees: dict[str, list[str]] = defaultdict(list)
        for grant in acl.get("Grants", ()):
            name = "x-amz-grant-" + grant["Permission"].lower().replace("_", "-")
            grantee = grant.get("Grantee", {})
            grantees[name] += [
                f'{k.lower()}="{grantee[k]}"' for k in ("ID", "URI") if grantee.get(k)
            ]
        owner = f'id="{acl.get("Owner", {}).get("ID")}"'
        if all(each == owner for listed in grantees.values() for each in listed):
            return {}
        return {name: ", ".join(listed) for name, listed in grantees.items() if listed}

    def _target_has_own_key(self) -> bool:
        """Whether the target's bucket encrypts new objects with KMS, as far as it will say."""
        try:
            reply = self._client.call("GetBucketEncryption", self._target)
        except Refusal as refusal:
            if refusal.status >= 500 and not refusal.is_unsupported:
                raise
            return False
        rules = reply.fields.get("ServerSideEncryptionConfiguration", {}).get("Rules", ())
        defaults = (rule.get("ApplyServerSideEncryptionByDefault", {}) for rule in rules)
        return any(each.get("SSEAlgorithm", "").startswith("aws:kms") for each in defaults)


def explain_refusal(refusal: Refusal, parameters: Mapping[str, Any]) -> None:
    """Add the way out, if the store may have refused what a new object inherits."""
    if refusal.status in (400, 403) and KMS_KEY in parameters.get("Headers", ()):
        refusal.message += (
            " The new file keeps its source's KMS key. For another, set ServerSideEncryption and "
            "SSEKMSKeyId in the S3 option extra_args"
        )
    if any(name.startswith("x-amz-grant-") for name in parameters.get("Headers", ())):
        refusal.message += (
            " The file keeps its ACL. For another, set ACL in the S3 option extra_args"
        )
    if refusal.status == 403 and parameters.get("Tagging"):
        refusal.message += " The new file has tags, which needs s3:PutObjectTagging"
