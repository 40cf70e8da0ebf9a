"""A session's credentials: found once for all threads, and kept out of errors."""

import threading
from typing import Any

from botocore import exceptions

from tffs.plugin import hold_signals, path_error, transient
from tffs_s3.transport.signing import Credentials

_NONE_FOUND = "No AWS credentials were found. For a public bucket, set the S3 option anonymous"

_PROVIDERS = {
    "explicit": "the keys in the S3 options",
    "env": "the variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "shared-credentials-file": "a profile in the AWS credentials file",
    "config-file": "a profile in the AWS config file",
    "iam-role": "this instance's role",
    "container-role": "this container's role",
}

# Whether an instance role has served this process or its parent. If so, finding no credentials
# means that the metadata service is busy, as it is when many workers start together.
_had_instance_role = False


class CredentialSource:
    def __init__(self, boto3_session: Any) -> None:
        self._session = boto3_session
        self._lock = threading.Lock()
        self._source: Any = None
        self._last: Credentials | None = None
        self._failure: tuple[str, bool] | None = None

    def current(self, url: str) -> Credentials:
        """Raises PermissionError. After one failure it always does, so replace the session."""
        if threading.get_ident() == threading.main_thread().ident and self._must_fetch():
            # A signal handler that used S3 would wait for the locks that its own thread holds.
            with hold_signals():
                return self._current(url)
        return self._current(url)

    def _must_fetch(self) -> bool:
        source = self._source
        return source is None or (hasattr(source, "refresh_needed") and source.refresh_needed())

    def _current(self, url: str) -> Credentials:
        if self._source is None:
            with self._lock:  # A search is slow, so threads share its failure too.
                if self._source is None and self._failure is None:
                    self._search()
        if self._failure is None and (credentials := self._refresh(self._source)):
            return credentials
        cause, may_pass = self._failure or (_NONE_FOUND, False)
        error = path_error(PermissionError, url, cause)
        raise transient(error) if may_pass else error

    def describe(self, url: str) -> str:
        """Name the provider of boto3's that the credentials come from."""
        try:
            self.current(url)
        except PermissionError:
            return "none"
        method = str(self._source.method)
        return _PROVIDERS.get(method, f"boto3's provider {method!r}")

    def hide_in(self, text: str) -> str:
        if self._last is not None:
            for secret in (self._last.secret_key, self._last.token):
                text = hide(secret, text)
        return text

    def _search(self) -> None:
        global _had_instance_role
        try:
            source = self._session.get_credentials()
        except Exception as error:
            self._fail(error)
            return
        if source is None:
            self._failure = (_NONE_FOUND, _had_instance_role)
        elif self._refresh(source):
            self._source = source
            _had_instance_role |= source.method == "iam-role"

    def _refresh(self, source: Any) -> Credentials | None:
        try:
            credentials: Credentials = source.get_frozen_credentials()  # One thread refreshes.
        except Exception as error:  # A provider runs programs and parses files: anything can come.
            self._fail(error)
            return None
        if credentials != self._last:
            text = f"{credentials.access_key}{credentials.secret_key}{credentials.token}"
            if not text.isprintable():
                self._failure = ("The AWS credentials have a line break in them", False)
                return None
            self._last = credentials
        return credentials

    def _fail(self, error: Exception) -> None:
        # The error is not kept as a cause, since it may hold all that a provider printed.
        may_pass = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
        if isinstance(error, exceptions.ClientError):
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            may_pass = status >= 500 or "Throttl" in str(error.response.get("Error"))
        elif isinstance(error, exceptions.CredentialRetrievalError):
            may_pass = error.kwargs.get("provider") in ("iam-role", "container-role")
        self._failure = (self.hide_in(f"Could not get AWS credentials: {error}"), may_pass)


def hide(secret: str | None, text: str) -> str:
    """Some stores quote a request's headers in their errors."""
    return text.replace(secret, "***") if secret and len(secret) >= 8 else text
