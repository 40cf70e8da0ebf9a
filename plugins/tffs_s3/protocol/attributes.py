"""What an object has besides its bytes: content type, metadata, storage class and so on."""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from email.utils import format_datetime
from typing import Any

METADATA = "x-amz-meta-"
LARGEST_METADATA = 2048

# Object metadata by which a writer whose reply was lost knows its own object.
MARK = "x-amz-meta-tffs-write"

NEW_OBJECT = (
    "ACL",
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "Metadata",
    "SSEKMSEncryptionContext",
    "SSEKMSKeyId",
    "ServerSideEncryption",
    "StorageClass",
    "Tagging",
    "WebsiteRedirectLocation",
)
"""The boto3 parameters that describe a new object."""

CREATING_OPERATIONS = ("PutObject", "CreateMultipartUpload", "CopyObject")

_CONTENT_HEADERS = (
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
)
_STORAGE_HEADERS = ("x-amz-storage-class", "x-amz-website-redirect-location")

ENCRYPTION = "x-amz-server-side-encryption"
KMS_KEY = "x-amz-server-side-encryption-aws-kms-key-id"

OWN_KEY = "EncryptedWithOwnKey"
"""In the `Stat.attributes` of an object that is under a KMS key or a customer's key."""

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def checked(given: Mapping[str, Any], allowed: Iterable[str], owner: str) -> dict[str, Any]:
    """`given` in a form that both transports can send as headers. Messages show no value."""
    if unknown := sorted(set(given) - set(allowed)):
        raise ValueError(f"Unknown {owner}: {unknown}; they are {', '.join(sorted(allowed))}")
    arguments = dict(given)
    if isinstance(expires := arguments.get("Expires"), datetime):
        moment = expires.astimezone(UTC) if expires.tzinfo else expires.replace(tzinfo=UTC)
        arguments["Expires"] = format_datetime(moment, usegmt=True)
    for name, value in arguments.items():
        if name != "Metadata":
            if not _is_line(value):
                raise ValueError(f"{name} must be a line of ASCII text, in the {owner}")
        elif isinstance(value, Mapping) and all(map(_is_metadata, value.items())):
            arguments[name] = {key.lower(): text for key, text in value.items()}
        else:
            cause = "Metadata must map names with no spaces to lines of ASCII text"
            raise ValueError(f"{cause}, in the {owner}")
    return arguments


def described_headers(source: Mapping[str, str], *, with_metadata: bool) -> dict[str, str]:
    """The headers of `source` that describe its content, as a request must send them."""
    names: tuple[str, ...] = _CONTENT_HEADERS
    if with_metadata:
        names += tuple(name for name in source if name.startswith(METADATA) and name != MARK)
    return {name: _as_text(source[name]) for name in names if name in source}


def storage_headers(source: Mapping[str, str]) -> dict[str, str]:
    return {name: _as_text(source[name]) for name in _STORAGE_HEADERS if name in source}


def user_metadata(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name.removeprefix(METADATA): _as_text(value)
        for name, value in headers.items()
        if name.startswith(METADATA) and name != MARK
    }


def attributes_of(headers: Mapping[str, str]) -> Mapping[str, Any]:
    """`Stat.attributes` from the reply to a HEAD or GET."""
    get = headers.get
    found = _attributes(get("content-type"), get("x-amz-storage-class"), get("x-amz-version-id"))
    if get(ENCRYPTION, "AES256") != "AES256" or f"{ENCRYPTION}-customer-algorithm" in headers:
        return {**found, OWN_KEY: True}
    return found


@functools.lru_cache(maxsize=256)  # So that the stats of many files share one dict.
def _attributes(
    content_type: str | None, storage: str | None, version: str | None
) -> Mapping[str, Any]:
    return {**listed_attributes(storage), "ContentType": content_type, "VersionId": version}


@functools.lru_cache(maxsize=16)
def listed_attributes(storage_class: str | None) -> Mapping[str, Any]:
    """`Stat.attributes` from a listing."""
    return {"StorageClass": storage_class or "STANDARD"}


def _is_line(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def _is_metadata(item: tuple[object, object]) -> bool:
    name, value = item
    return isinstance(name, str) and bool(_HEADER_NAME.fullmatch(name)) and _is_line(value)


def _as_text(header: str) -> str:
    """Both transports read a header as Latin-1, and write it as UTF-8."""
    with contextlib.suppress(UnicodeError):
        return header.encode("latin-1").decode()
    return header
