"""Lets one conditional write of a key run at a time, on a store that refuses conditions.

Each writer stores a claim, and then lists the claims. Of two writers at least one sees the other,
and steps back.
"""

import contextlib
import hashlib
from collections.abc import Iterator

from tffs.plugin import path_error, transient
from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.replies import Refusal
from tffs_s3.session.client import Client

# A claim lasts for two requests. One that is this old was left by a writer that was killed.
_STALE_SECONDS = 120


@contextlib.contextmanager
def claimed(client: Client, address: Address, writer: str) -> Iterator[None]:
    """Raises a transient error while another writer has the claim."""
    folder, slash, name = address.key.rpartition("/")
    prefix = f"{folder}{slash}.tffs-claim-{hashlib.sha256(name.encode()).hexdigest()[:16]}-"
    try:
        try:
            client.call("PutObject", address, Key=prefix + writer, Body=[])
            _refuse_if_taken(client, address, prefix, prefix + writer)
        except Refusal as refusal:
            if refusal.status == 403:
                refusal.message += (
                    " This store refuses conditional writes, so tffs must write and list "
                    f"{prefix}*. Allow that, or write with no condition, as overwrite=True does"
                )
            raise
        yield
    finally:
        _delete(client, address, prefix + writer)


def _refuse_if_taken(client: Client, address: Address, prefix: str, own: str) -> None:
    listed = client.call("ListObjectsV2", address, Prefix=prefix).fields.get("Contents", ())
    times = {item["Key"]: item["LastModified"] for item in listed}
    now = times.pop(own, None)  # By the store's clock.
    if now is None:
        raise transient(path_error(OSError, address.url, "The store's listing is out of date"))
    for key, time in times.items():
        if (now - time).total_seconds() < _STALE_SECONDS:
            raise transient(path_error(OSError, address.url, f"Another writer holds {key}"))
        _delete(client, address, key)


def _delete(client: Client, address: Address, key: str) -> None:
    with contextlib.suppress(OSError, Refusal):  # It goes stale, and the next writer deletes it.
        client.call("DeleteObject", address, Key=key)
