"""Sends an operation by the right session, region and transport."""

import encodings.idna  # noqa: F401 (a first connection would import it, perhaps during a fork)
import sys
import threading
from typing import TYPE_CHECKING, Any

from tffs.plugin import current_attempt, hold_forks
from tffs_s3 import lean
from tffs_s3.addresses import Address
from tffs_s3.options import S3Options
from tffs_s3.replies import EXPIRED_CODES, Refusal, Reply

if TYPE_CHECKING:
    from tffs_s3.sessions import Session

# The store works on these for a long time, and not every store sends blanks meanwhile.
_SLOW_OPERATIONS = {"CompleteMultipartUpload", "CopyObject", "DeleteObjects", "UploadPartCopy"}
_SLOW_FACTOR = 4


class Client:
    def __init__(self, options: S3Options) -> None:
        self.options = options
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._regions: dict[str, str] = {}
        self._mocked_store: object = None
        self._mocks_seen = 0

        self.lacks: set[str] = set()
        """The features that this store has refused, which are not tried again."""

    def store_id(self) -> str:
        mock = self._follow_mock()
        try:
            return self._current_session("s3://").endpoint + mock
        except (OSError, Refusal):
            return mock  # The request that follows meets the same error, and names its path.

    def call(self, operation: str, address: Address, **parameters: Any) -> Reply:
        """Make one try. Raises Refusal for an error that S3 itself answers with."""
        parameters |= self.options.arguments_for(operation)
        parameters["Bucket"] = address.bucket
        self._follow_mock()
        session = self._current_session(address.url)
        region = self._regions.get(address.bucket)
        try:
            try:
                return self._send(session, region, operation, address, parameters)
            except Refusal as refusal:
                # Only the region's name is taken from a redirect: no other host gets a request.
                if refusal.status not in (301, 307, 400) or refusal.region in (None, region):
                    raise
                assert refusal.region is not None
                region = self._regions[address.bucket] = refusal.region
                return self._send(session, region, operation, address, parameters)
        except Refusal as refusal:
            if refusal.code in EXPIRED_CODES:
                self._retire(session)
            raise
        except PermissionError:  # There were no credentials. There may be by the next call.
            self._retire(session)
            raise

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def _send(
        self,
        session: "Session",
        region: str | None,
        operation: str,
        address: Address,
        parameters: dict[str, Any],
    ) -> Reply:
        attempt = current_attempt()
        route = None
        if operation in lean.METHODS:
            route = session.route(address.bucket, region, address.url)
        attempt.requests += 1
        if route is not None:
            return lean.call(route, operation, address.url, parameters, attempt.timeout)
        from tffs_s3 import sdk

        timeout = attempt.timeout * (_SLOW_FACTOR if operation in _SLOW_OPERATIONS else 1)
        with sdk.botocore_errors(address.url):
            client = session.client(region, timeout)
        return sdk.call(client, operation, address.url, parameters)

    def _current_session(self, url: str) -> "Session":
        session = self._session
        if session is None:
            with hold_forks(), self._lock:
                from tffs_s3.sdk import botocore_errors  # boto3 is slow to import.
                from tffs_s3.sessions import Session

                with botocore_errors(url):
                    session = self._session = self._session or Session(
                        self.options, lean=self._mocked_store is None
                    )
        return session

    def _retire(self, session: "Session") -> None:
        """Look for credentials anew. Of many threads that fail at once, only the first does."""
        with self._lock:
            if self._session is session:
                self._session = None

    def _follow_mock(self) -> str:
        """Start afresh whenever moto's in-process `mock_aws` begins, ends or is reset.

        Under it every request goes through boto3, which moto intercepts, and a session that is
        older than moto's import would not be intercepted.
        """
        store = _mocked_store()
        if store is not self._mocked_store:
            with self._lock:
                if store is not self._mocked_store:
                    self._session = None
                    self._regions = {}
                    self._mocks_seen += 1
                    self._mocked_store = store
        return "" if store is None else f" (mock {self._mocks_seen})"


def _mocked_store() -> object:
    """None outside `mock_aws`. Inside it, an object that is another one in the next test."""
    stubber = getattr(sys.modules.get("moto.core.models"), "botocore_stubber", None)
    if not getattr(stubber, "enabled", False):
        return None
    accounts = getattr(sys.modules.get("moto.s3.models"), "s3_backends", {})
    return next(iter(dict(accounts).values()), stubber)
