"""The lean transport: the hot operations, signed here and sent on pooled sockets.

It takes the same parameters as boto3's client, and answers in the same shape. On both
transports, a request's Body is a list of views, and its Headers are sent as they are, unless
another parameter sets the same one.
"""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tffs.plugin import current_attempt
from tffs_s3.http.connections import ConnectionPool, Response
from tffs_s3.http.errors import network_error
from tffs_s3.protocol.attributes import METADATA
from tffs_s3.protocol.replies import Reply
from tffs_s3.transport import documents, signing

METHODS = {
    "AbortMultipartUpload": "DELETE",
    "CompleteMultipartUpload": "POST",
    "CreateMultipartUpload": "POST",
    "DeleteObject": "DELETE",
    "GetObject": "GET",
    "HeadObject": "HEAD",
    "ListObjectsV2": "GET",
    "PutObject": "PUT",
    "UploadPart": "PUT",
}

_COMMON_HEADERS = "user-agent: tffs\r\naccept-encoding: identity\r\n"

_QUERY_NAMES = {
    "ContinuationToken": "continuation-token",
    "Delimiter": "delimiter",
    "MaxKeys": "max-keys",
    "PartNumber": "partNumber",
    "Prefix": "prefix",
    "UploadId": "uploadId",
    "VersionId": "versionId",
}

_HEADER_NAMES = {
    "ACL": "x-amz-acl",
    "CacheControl": "cache-control",
    "ChecksumAlgorithm": "x-amz-checksum-algorithm",
    "ChecksumCRC32C": "x-amz-checksum-crc32c",
    "ContentDisposition": "content-disposition",
    "ContentEncoding": "content-encoding",
    "ContentLanguage": "content-language",
    "ContentMD5": "content-md5",
    "ContentType": "content-type",
    "ExpectedBucketOwner": "x-amz-expected-bucket-owner",
    "Expires": "expires",
    "IfMatch": "if-match",
    "Range": "range",
    "RequestPayer": "x-amz-request-payer",
    "SSECustomerAlgorithm": "x-amz-server-side-encryption-customer-algorithm",
    "SSECustomerKey": "x-amz-server-side-encryption-customer-key",
    "SSECustomerKeyMD5": "x-amz-server-side-encryption-customer-key-md5",
    "SSEKMSEncryptionContext": "x-amz-server-side-encryption-context",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "StorageClass": "x-amz-storage-class",
    "Tagging": "x-amz-tagging",
    "WebsiteRedirectLocation": "x-amz-website-redirect-location",
}


Heads = Callable[[str], bytes]
"""Gives the head of one kind of request for any key."""


@dataclass
class Route:
    """Where boto3 would send a bucket's requests, and how it would sign them."""

    connections: ConnectionPool
    host: str
    root: str  # The path up to the key, ending in a slash.
    region: str
    last_polled: tuple[object, Heads] | None = field(default=None, repr=False)


def call(
    route: Route,
    credentials: signing.Credentials | None,
    operation: str,
    url: str,
    parameters: Mapping[str, Any],
    timeout: float,
) -> Reply:
    method = METHODS[operation]
    body: Sequence[memoryview] = parameters.get("Body", ())
    if method == "POST":
        upload = parameters.get("MultipartUpload")
        body = [memoryview(documents.list_of_parts(upload["Parts"]) if upload else b"")]
    head = _heads(route, credentials, operation, parameters, body)(parameters.get("Key", ""))
    try:
        expects = None if method == "HEAD" else _length_of(parameters.get("Range"))
        response = route.connections.exchange(head, body, timeout, expects=expects)
        request_id = response.headers.get("x-amz-request-id", "")
        current_attempt().note_reply(operation, response.status, request_id)
        if method == "POST":
            response.allow_keepalive_blanks()
        if operation == "GetObject" and response.status < 300:
            return Reply(response.status, response.headers, {"Body": response})
        document = response.read_all()
    except OSError as error:
        raise network_error(error, url) from error
    if response.status >= 300 or (method != "GET" and b"<Error" in document):
        raise documents.parse_refusal(response.status, response.headers, document)
    fields = {}
    if operation == "ListObjectsV2":
        fields = documents.parse_listing(url, document)
    elif method == "POST":
        fields = documents.parse_upload(url, document)
    return Reply(response.status, response.headers, fields)


def send_get(
    route: Route,
    credentials: signing.Credentials | None,
    key: str,
    parameters: Mapping[str, Any],
    timeout: float,
) -> Response | None:
    """Send a GetObject without waiting for its reply, if a connection is ready."""
    # The requests of one second differ only in their keys, so most of their head is made once.
    kind, last = (int(time.time()), credentials, parameters), route.last_polled
    if last is None or last[0] != kind:
        last = route.last_polled = kind, _heads(route, credentials, "GetObject", parameters, ())
    return route.connections.send_on_idle(last[1](key), timeout)


def _length_of(span: str | None) -> int:
    first, _, last = (span or "").removeprefix("bytes=").partition("-")
    return int(last) - int(first) + 1 if first and last else 0


def _heads(
    route: Route,
    credentials: signing.Credentials | None,
    operation: str,
    parameters: Mapping[str, Any],
    body: Sequence[memoryview],
) -> Heads:
    headers = {"host": route.host}
    query: dict[str, object] = {}
    for name, value in parameters.items():
        if name in _QUERY_NAMES:
            query[_QUERY_NAMES[name]] = value
        elif name == "Headers":
            headers = {**value, **headers}
        elif name == "Metadata":
            headers |= {METADATA + key: text for key, text in value.items()}
        elif name not in ("Bucket", "Key", "Body", "MultipartUpload"):
            headers[_HEADER_NAMES[name]] = value
    if operation == "CreateMultipartUpload":
        query["uploads"] = ""
    root = route.root
    if operation == "ListObjectsV2":
        query |= {"list-type": 2, "encoding-type": "url"}
        root = root.removesuffix("/") or "/"
    method, query_text = METHODS[operation], signing.encode_query(query) if query else ""
    if not body:
        payload_hash = signing.EMPTY_PAYLOAD
    elif "ChecksumCRC32C" in parameters:
        payload_hash = "UNSIGNED-PAYLOAD"  # The checksum's header is signed instead.
    else:
        digest = hashlib.sha256()
        for piece in body:
            digest.update(piece)
        payload_hash = digest.hexdigest()
    signer = None
    if credentials is not None:
        signer = signing.Signer(
            method,
            query_text,
            headers,
            payload_hash=payload_hash,
            credentials=credentials,
            region=route.region,
            now=time.time(),
        )
    elif body:
        headers["x-amz-content-sha256"] = payload_hash
    if body:
        headers["content-length"] = str(sum(map(len, body)))
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    after_path = f"{query_text and '?'}{query_text} HTTP/1.1\r\n{_COMMON_HEADERS}{lines}"

    def head(key: str) -> bytes:
        path = root + signing.encode_path(key)
        signature = f"authorization: {signer.authorization(path)}\r\n" if signer else ""
        return f"{method} {path}{after_path}{signature}\r\n".encode()

    return head
