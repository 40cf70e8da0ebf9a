"""The boto3 transport: any operation, through botocore's client and its hooks."""

import contextlib
import http.client
import io
from collections.abc import Iterator, Mapping
from typing import Any

import urllib3.exceptions
from botocore import exceptions, parsers, xform_name

from tffs.plugin import path_error
from tffs_s3.replies import Refusal, Reply, bad_reply, network_error

_STREAM_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException)
_CREDENTIAL_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.PartialCredentialsError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


def call(client: Any, operation: str, url: str, parameters: Mapping[str, Any]) -> Reply:
    if "Body" in parameters:
        parameters = {**parameters, "Body": _ViewReader(parameters["Body"])}
    with botocore_errors(url):
        fields = getattr(client, xform_name(operation))(**parameters)
    if operation == "GetObject":
        fields["Body"] = _Body(fields["Body"])
    metadata = fields["ResponseMetadata"]
    return Reply(metadata["HTTPStatusCode"], metadata["HTTPHeaders"], fields)


@contextlib.contextmanager
def botocore_errors(url: str) -> Iterator[None]:
    """Let no exception of botocore's out, except as a cause."""
    try:
        yield
    except exceptions.ClientError as error:
        metadata = error.response.get("ResponseMetadata", {})
        details = error.response.get("Error", {})
        status = metadata.get("HTTPStatusCode", 500)
        code, message = str(details.get("Code") or ""), details.get("Message") or ""
        if error.operation_name.startswith(("AssumeRole", "GetRoleCredentials")) and status < 500:
            cause = f"Could not get AWS credentials: {code} {message}"
            raise path_error(PermissionError, url, cause) from error
        region = metadata.get("HTTPHeaders", {}).get("x-amz-bucket-region") or details.get("Region")
        code = "" if code.isdigit() else code
        raise Refusal(500 if status < 300 else status, code, message, region) from error
    except exceptions.NoCredentialsError as error:
        cause = "No AWS credentials were found. For a public bucket, set the S3 option anonymous"
        raise path_error(PermissionError, url, cause) from error
    except _CREDENTIAL_ERRORS as error:
        raise path_error(PermissionError, url, f"Could not get AWS credentials: {error}") from error
    except (exceptions.ConnectionError, exceptions.HTTPClientError, *_STREAM_ERRORS) as error:
        raise network_error(_socket_error(error), url) from error
    except (parsers.ResponseParserError, exceptions.IncompleteReadError) as error:
        raise bad_reply(url, "is cut short or garbled") from error
    except exceptions.ParamValidationError as error:
        raise ValueError(f"botocore refused the request's parameters: {url!r}") from error
    except exceptions.BotoCoreError as error:
        raise path_error(OSError, url, f"Bad AWS configuration: {error}") from error


def _socket_error(error: BaseException) -> BaseException:
    """The socket's own error, from under the wrappers of botocore and urllib3."""
    inner: BaseException | None = error
    for _ in range(8):
        if inner is None:
            break
        if isinstance(inner, OSError) and not isinstance(inner, exceptions.BotoCoreError):
            return inner
        inner = inner.__cause__ or inner.__context__
    timeouts = (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError)
    return TimeoutError() if isinstance(error, timeouts) else ConnectionError(str(error))


class _Body:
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

    def interrupt(self) -> None:
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            self._stream.shutdown()

    def close(self) -> None:
        with contextlib.suppress(OSError, *_STREAM_ERRORS):
            if getattr(self._stream, "length_remaining", None) == 0:
                self._stream.read()  # Seeing the end returns the connection to its pool.
            self._stream.close()


class _ViewReader(io.RawIOBase):
    """A request body that botocore can hash and rewind, with no copy of the whole."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        data = bytes(self._view[self._position : end])
        self._position += len(data)
        return data
