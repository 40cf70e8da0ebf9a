"""Sends an operation by the right session, region and transport."""

import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tffs.errors import UnsupportedError
from tffs.plugin import hold_forks, path_error
from tffs_s3.mocks import mocked_store
from tffs_s3.options import S3Options
from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.replies import EXPIRED_CODES, Refusal, Reply

if TYPE_CHECKING:
    from tffs_s3.http.connections import Response
    from tffs_s3.session.sessions import Session

_REGION = re.compile(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", re.IGNORECASE | re.ASCII)

_READS = ("GetObject", "HeadObject")
_ON_A_VERSION = (*_READS, "GetObjectTagging", "PutObjectTagging")


class Client:
    """`_lock` guards the making and dropping of the session.

    It is taken inside `hold_forks`, so that no signal handler runs while it is held.
    """

    def __init__(self, options: S3Options) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._endpoint: str | None = None
        self.regions: dict[str, str] = {}
        self._mocked_store: object = None
        self._mocks_seen = 0

        self.lacks: set[str] = set()
        """The features that this store has refused, which are not tried again."""

    def store_id(self) -> str:
        mock = self.follow_mock()
        if self._endpoint is None:
            try:
                url = urlsplit(self._current_session("s3://").settings(None, "s3://").endpoint_url)
            except OSError:
                return mock  # The request that follows meets the same error, and names its path.
            self._endpoint = url.netloc + url.path.rstrip("/")
        return f"{self._endpoint}{mock}"

    def is_aws(self) -> bool:
        """Whether the store is S3 itself, and so neither a mock nor an imitation."""
        return self.store_id().endswith((".amazonaws.com", ".amazonaws.com.cn"))

    def call(self, operation: str, address: Address, **parameters: Any) -> Reply:
        """Make one try. Raises Refusal for an error that S3 itself answers with."""
        if address.bucket:
            if defaults := self.options.arguments_for(operation):
                parameters = defaults | parameters
            parameters["Bucket"] = address.bucket
        if address.version_id:
            return self._call_on_version(operation, address, parameters)
        session = self._current_session(address.url)
        region = self.regions.get(address.bucket)
        try:
            try:
                return session.send(region, operation, address, parameters)
            except Refusal as refusal:
                other = _region_after(refusal, session, region, address)
                if other in (None, region):
                    raise
            self.regions[address.bucket] = str(other)
            return session.send(other, operation, address, parameters)
        except Refusal as refusal:
            if refusal.code in EXPIRED_CODES:
                self._retire(session)
            raise
        except PermissionError:  # No credentials were found. The next call looks again.
            self._retire(session)
            raise

    def send_get(self, address: Address, **parameters: Any) -> "Response | None":
        """Send a GetObject without waiting. Raises UnsupportedError if the transport cannot."""
        parameters |= self.options.arguments_for("GetObject")
        session = self._current_session(address.url)
        return session.send_get(self.regions.get(address.bucket), address, parameters)

    def describe(self, address: Address) -> dict[str, str]:
        session = self._current_session(address.url)
        return session.describe(self.regions.get(address.bucket), address)

    def region_of(self, address: Address) -> str:
        """The region that a bucket's next request goes to."""
        session = self._current_session(address.url)
        return self.regions.get(address.bucket) or session.settings(None, address.url).region_name

    def sign(
        self, address: Address, method: str, seconds: int, parameters: Mapping[str, Any]
    ) -> str:
        session, region = self._current_session(address.url), self.regions.get(address.bucket)
        try:
            return session.sign(region, address.url, method, seconds, parameters)
        except PermissionError:
            self._retire(session)
            raise

    def follow_mock(self) -> str:
        """Drop the session whenever moto's `mock_aws` begins, ends or is reset.

        Returns a label for the current mock, which is empty outside one. Under a mock every
        request goes through boto3, and moto intercepts only sessions made after its import.
        """
        store = mocked_store()
        if store is not self._mocked_store:
            with hold_forks(), self._lock:
                if store is not self._mocked_store:
                    self._session = self._endpoint = None
                    self.regions = {}
                    self._mocks_seen += 1
                    self._mocked_store = store
        return "" if store is None else f" (mock {self._mocks_seen})"

    def close(self) -> None:
        if session := self._session:
            session.close()

    def _call_on_version(
        self, operation: str, address: Address, parameters: dict[str, Any]
    ) -> Reply:
        url, wanted = address.url, address.version_id
        if operation not in _ON_A_VERSION:
            raise path_error(UnsupportedError, url, "A version of a file can only be read")
        try:
            reply = self.call(
                operation, address._replace(version_id=None), **parameters, VersionId=wanted
            )
        except Refusal as refusal:
            if refusal.status == 405:  # The version is a delete marker.
                raise Refusal(404, "NoSuchVersion", "") from None
            raise
        if operation in _READS and reply.headers.get("x-amz-version-id", "null") != wanted:
            if "Body" in reply.fields:
                reply.fields["Body"].close()
            cause = "The store ignores the version that is asked for"
            raise path_error(UnsupportedError, url, cause)
        return reply

    def _current_session(self, url: str) -> "Session":
        self.follow_mock()
        session = self._session
        if session is None:
            with hold_forks(), self._lock:
                from tffs_s3.session.sessions import Session  # boto3 is slow to import.

                mocked = self._mocked_store is not None
                session = self._session = self._session or Session(self.options, url, mocked=mocked)
        return session

    def _retire(self, session: "Session") -> None:
        """Look for credentials anew. Of many threads that fail at once, only the first does."""
        with hold_forks(), self._lock:
            if self._session is session:
                self._session = None


def _region_after(
    refusal: Refusal, session: "Session", region: str | None, address: Address
) -> str | None:
    """Where a refusal says the bucket is. Only a region's name is ever taken, and never a host."""
    moved = refusal.status in (301, 302, 307) or refusal.code.startswith("IllegalLocation")
    other = refusal.region if moved or refusal.status == 400 else None
    if moved and other is None and address.bucket:
        try:
            reply = session.send(region, "HeadBucket", address, {"Bucket": address.bucket})
            other = reply.headers.get("x-amz-bucket-region")
        except Refusal as second:
            other = second.region
    return other if other and _REGION.fullmatch(other) else None
