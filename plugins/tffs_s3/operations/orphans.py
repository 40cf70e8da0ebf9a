"""Aborts the empty multipart uploads that the store began, but whose replies were lost."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.replies import Refusal, Reply
from tffs_s3.session.client import Client


class OrphanedUploads:
    """Belongs to one upload. S3 does not say who began another, so any doubt leaves it alone."""

    def __init__(self, client: Client, address: Address) -> None:
        self._client = client
        self._address = address
        self._unanswered: list[float] = []  # When each such request was sent.
        self._answered_at = 0.0

    def watch(self, create: Callable[..., Reply], *args: Any, **parameters: Any) -> Reply:
        """Make a request that begins an upload."""
        sent_at = time.monotonic()
        try:
            reply = create(*args, **parameters)
        except (OSError, Refusal) as error:
            is_lost = isinstance(error, Refusal) and error.status in (500, 502, 504)
            if is_lost or not isinstance(error, Refusal | ConnectionRefusedError):
                self._unanswered.append(sent_at)
            raise
        self._answered_at = time.monotonic()
        return reply

    def abort(self, own_id: str | None) -> None:
        """Call this just before the upload ends. Another writer's has had time for a part."""
        unanswered, self._unanswered = self._unanswered, []
        if not unanswered:
            return
        with contextlib.suppress(
            OSError, Refusal, KeyError
        ):  # They hold no bytes, so cost nothing.
            suspects = self._begun_before(own_id, self._answered_at - unanswered[0] + 1)
            if len(suspects) <= len(unanswered):
                for upload_id in suspects:
                    if not self._call("ListParts", upload_id).fields.get("Parts"):
                        self._call("AbortMultipartUpload", upload_id)

    def _begun_before(self, own_id: str | None, seconds: float) -> list[str]:
        """The key's other uploads that began at most so long before this one."""
        key = self._address.key
        listed = self._client.call("ListMultipartUploads", self._address, Prefix=key).fields
        times = {it["UploadId"]: it["Initiated"] for it in listed["Uploads"] if it["Key"] == key}
        own = times.pop(own_id)
        return [other for other, at in times.items() if 0 <= (own - at).total_seconds() <= seconds]

    def _call(self, operation: str, upload_id: str) -> Reply:
        address = self._address
        return self._client.call(operation, address, Key=address.key, UploadId=upload_id)
