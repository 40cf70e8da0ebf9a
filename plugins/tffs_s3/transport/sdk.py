"""The boto3 transport: any operation, through botocore's client and its hooks."""

import contextlib
import http.client
import io
import ssl
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import urllib3.exceptions
from botocore import exceptions, parsers, xform_name
from urllib3.util.ssl_match_hostname import CertificateError

from tffs.plugin import current_attempt, path_error
from tffs_s3.http.errors import network_error
from tffs_s3.http.sockets import shut_down
from tffs_s3.mocks import mock_ended
from tffs_s3.protocol.replies import Refusal, Reply, bad_reply

_STREAM_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException)

# botocore lets through whatever a garbled number or date in a reply causes.
_PARSING_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class MockEnded(Exception):
    """Stops a request that was prepared under `mock_aws` and would be sent after it."""


def call(client: Any, operation: str, url: str, parameters: Mapping[str, Any]) -> Reply:
    """Make one request. botocore's exceptions leave only as the cause of an OSError."""
    if "Body" in parameters:
        parameters = {**parameters, "Body": _ViewReader(parameters["Body"])}
    try:
        fields = getattr(client, xform_name(operation))(**parameters)
    except exceptions.ClientError as error:
        response = error.response  # It can quote a session token, so it stays out of the chain.
    except MockEnded:
        raise mock_ended(url) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, *_STREAM_ERRORS) as error:
        raise network_error(_socket_error(error), url) from error
    except exceptions.ParamValidationError as error:
        raise path_error(OSError, url, "botocore refused the request's parameters") from error
    except (parsers.ResponseParserError, exceptions.IncompleteReadError) as error:
        raise bad_reply(url, "is cut short or garbled") from error
    except exceptions.BotoCoreError as error:
        raise path_error(OSError, url, f"Bad AWS configuration: {error}") from error
    except OSError as error:
        raise network_error(error, url) from error
    except _PARSING_ERRORS as error:
        raise bad_reply(url, f"could not be read ({type(error).__name__})") from error
    else:
        if operation == "GetObject":
            fields["Body"] = _StreamBody(fields["Body"])
        metadata = fields["ResponseMetadata"]
        _note_reply(operation, metadata)
        return Reply(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], fields)
    _note_reply(operation, response.get("ResponseMetadata", {}))
    raise _refusal(response)


def _note_reply(operation: str, metadata: Mapping[str, Any]) -> None:
    attempt = current_attempt()
    attempt.note_reply(operation, metadata.get("HTTPStatusCode", 0), metadata.get("RequestId", ""))


def _refusal(response: Mapping[str, Any]) -> Refusal:
    metadata, details = response.get("ResponseMetadata", {}), response.get("Error", {})
    status = metadata.get("HTTPStatusCode", 500)
    code = str(details.get("Code") or "")
    region = metadata.get("HTTPHeaders", {}).get("x-amz-bucket-region") or details.get("Region")
    return Refusal(
        status,
        "" if code.isdigit() else code,
        str(details.get("Message") or ""),
        region if isinstance(region, str) else None,
    )


def _socket_error(error: BaseException) -> BaseException:
    """The socket's own error, from under the wrappers of botocore and urllib3."""
    # `__context__` is no guide: botocore raises anew, so it may be an error of the caller's.
    inner: object = error
    while isinstance(inner, BaseException):
        if isinstance(inner, OSError) and not isinstance(inner, exceptions.BotoCoreError):
            return inner
        if isinstance(inner, CertificateError):  # urllib3 checks the host's name itself.
            return ssl.SSLCertVerificationError(1, str(inner))
        wrapped = [getattr(inner, "kwargs", {}).get("error"), *inner.args, inner.__cause__]
        inner = next((item for item in wrapped if isinstance(item, BaseException)), None)
    timeouts = (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError)
    return TimeoutError() if isinstance(error, timeouts) else ConnectionError(str(error))


class _StreamBody:
    """Reads urllib3's stream itself, which returns what has arrived and can be shut down."""

    def __init__(self, body: Any) -> None:
        self._stream = body.__enter__()

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            data = self._stream.read1(min(len(buffer), 1 << 20))
        except _STREAM_ERRORS as error:
            raise _socket_error(error) from error
        buffer[: len(data)] = data
        return len(data)

    def read_arrived(self, pieces: Iterable[memoryview], most: int) -> int:
        return 0

    def interrupt(self) -> None:
        # urllib3's own `shutdown` turns TLS off, so a later read would return ciphertext.
        with contextlib.suppress(AttributeError, TypeError):
            if self._stream.connection is not None:  # Or the socket is back in the pool.
                shut_down(self._stream._sock_shutdown.__self__)

    def close(self) -> None:
        with contextlib.suppress(OSError, *_STREAM_ERRORS):
            if getattr(self._stream, "length_remaining", None) == 0:
                self._stream.read()  # Seeing the end returns the connection to its pool.
        with contextlib.suppress(OSError, *_STREAM_ERRORS):
            self._stream.close()


class _ViewReader(io.RawIOBase):
    """A request body that botocore can hash and rewind, with no copy of the whole."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self._pieces = pieces
        self._size = sum(map(len, pieces))
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:  # awscrt's signer reads this way.
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int | None = -1, /) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else start + size
        wanted = []
        for piece in self._pieces:
            if start < len(piece) and end > 0:
                wanted.append(piece[max(start, 0) : end])
            start, end = start - len(piece), end - len(piece)
        data = b"".join(wanted)
        self._position += len(data)
        return data
