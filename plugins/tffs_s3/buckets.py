"""Operations on buckets themselves."""

from dataclasses import replace

from tffs.plugin import DIRECTORY, Page
from tffs_s3.addresses import Address
from tffs_s3.client import Client
from tffs_s3.replies import bad_reply, refusals_as_errors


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
