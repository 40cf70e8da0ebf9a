"""`options={"s3": {...}}`, checked. Messages name options, and never their values."""

import base64
import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

from tffs.plugin import hold_forks
from tffs_s3.protocol.attributes import CREATING_OPERATIONS, NEW_OBJECT, checked
from tffs_s3.protocol.checksums import md5_header

SMALLEST_PART = 5 << 20
LARGEST_PART = 5 << 30

_CUSTOMER_KEY = ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")
_SESSION_OPTIONS = {"aws_access_key_id", "aws_secret_access_key", "profile_name"}
_EVERY_REQUEST = ("ExpectedBucketOwner", "RequestPayer")
_ARGUMENTS_BY_OPERATION = {
    **dict.fromkeys(CREATING_OPERATIONS, NEW_OBJECT + _CUSTOMER_KEY),
    **dict.fromkeys(("GetObject", "HeadObject", "UploadPart", "UploadPartCopy"), _CUSTOMER_KEY),
    **dict.fromkeys(("CompleteMultipartUpload", "ListParts"), _CUSTOMER_KEY),
}


@dataclass(frozen=True, repr=False)
class S3Options:
    endpoint_url: str | None = None
    region_name: str | None = None
    profile_name: str | None = None
    aws_access_key_id: str | None = None
    aws_secret_access_key: str | None = None
    aws_session_token: str | None = None
    anonymous: bool = False
    addressing_style: str | None = None
    verify: bool | str | None = None
    requester_pays: bool = False
    extra_args: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    part_size: int = 8 << 20  # In a sweep, 5 to 16 MiB wrote alike, and 32 a third slower.
    transport: str = "auto"
    session: Callable[[], Any] | None = None
    fast_tls: bool = True

    @property
    def option_that_needs_boto3(self) -> str | None:
        if self.transport != "auto":
            return "transport"
        if self.session is not None:
            return "session"
        return "config" if set(self.config) - {"s3"} else None

    def arguments_for(self, operation: str) -> dict[str, Any]:
        """The boto3 parameters that these options add to an operation."""
        if not self.extra_args or operation == "CreateBucket":
            return {}
        names = _EVERY_REQUEST + _ARGUMENTS_BY_OPERATION.get(operation, ())
        arguments = {name: self.extra_args[name] for name in names if name in self.extra_args}
        if "Bucket" in operation:
            arguments.pop("RequestPayer", None)
        if operation in ("CopyObject", "UploadPartCopy"):
            arguments |= {f"CopySource{n}": arguments[n] for n in _CUSTOMER_KEY if n in arguments}
        return arguments


def read_options(given: Mapping[str, Any]) -> S3Options:
    known = [option.name for option in fields(S3Options)]
    if unknown := sorted(set(given) - set(known)):
        raise ValueError(f"Unknown S3 options {unknown}; the options are {', '.join(known)}")
    values = {name: value for name, value in given.items() if value is not None}
    if isinstance(values.get("verify"), os.PathLike):
        values["verify"] = os.fspath(values["verify"])
    for name, value in values.items():
        is_valid, expected = _CHECKS.get(name, (_is_text, "a str of one line"))
        if not is_valid(value):
            raise ValueError(f"The S3 option {name} must be {expected}")
    if ("aws_access_key_id" in values) != ("aws_secret_access_key" in values):
        raise ValueError("The S3 options aws_access_key_id and aws_secret_access_key go together")
    if "aws_session_token" in values and "aws_access_key_id" not in values:
        raise ValueError("The S3 option aws_session_token needs aws_access_key_id")
    if "session" in values:
        # An older boto3 imports this for its first S3 client, which would fail during exit.
        with contextlib.suppress(RuntimeError), hold_forks():
            import concurrent.futures.thread  # noqa: F401
    if "session" in values and (ignored := sorted(set(values) & _SESSION_OPTIONS)):
        raise ValueError(f"The S3 option session replaces {ignored}: give them to the session")
    if values.get("config"):
        _check_config(values["config"])
    values["extra_args"] = _read_extra_args(values)
    return S3Options(**values)


def _check_config(config: Mapping[str, Any]) -> None:
    with hold_forks():
        from botocore.config import Config

    if unknown := sorted(set(config) - set(Config.OPTION_DEFAULTS)):
        raise ValueError(f"Unknown names {unknown} in the S3 option config: see botocore's Config")


def _read_extra_args(values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(values.get("extra_args", {}))
    if values.get("requester_pays"):
        arguments["RequestPayer"] = "requester"
    key = arguments.get("SSECustomerKey")
    if isinstance(key, str | bytes):
        raw = key.encode() if isinstance(key, str) else key
        arguments.setdefault("SSECustomerAlgorithm", "AES256")
        arguments["SSECustomerKey"] = base64.b64encode(raw).decode()
        arguments["SSECustomerKeyMD5"] = md5_header([raw])
    return checked(arguments, NEW_OBJECT + _CUSTOMER_KEY + _EVERY_REQUEST, "S3 extra_args")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_endpoint(value: Any) -> bool:
    if not _is_text(value):
        return False
    try:
        url = urlsplit(value)
        has_place = bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return url.scheme in ("http", "https") and has_place and "@" not in url.netloc


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_TABLE = (lambda value: isinstance(value, Mapping), "a dict")
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "endpoint_url": (_is_endpoint, "an http:// or https:// URL with no password in it"),
    "anonymous": _FLAG,
    "addressing_style": (lambda value: value in ("auto", "path", "virtual"), "path or virtual"),
    "verify": (
        lambda value: isinstance(value, bool) or (_is_text(value) and os.path.exists(value)),
        "True, False or the path of a CA bundle that exists",
    ),
    "fast_tls": _FLAG,
    "requester_pays": _FLAG,
    "extra_args": _TABLE,
    "config": _TABLE,
    "part_size": (
        lambda value: isinstance(value, int) and SMALLEST_PART <= value <= LARGEST_PART,
        "a number of bytes from 5 MiB to 5 GiB",
    ),
    "transport": (lambda value: value in ("auto", "boto3"), "'auto' or 'boto3'"),
    "session": (callable, "a function that returns a boto3.Session"),
}
