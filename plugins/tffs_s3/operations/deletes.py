"""Deletes of one object, and of up to 1,000 in one request."""

import re
from collections.abc import Sequence

from tffs.errors import UnsupportedError
from tffs.plugin import path_error
from tffs_s3.protocol.addresses import parse_object
from tffs_s3.protocol.replies import Refusal, refusals_as_errors
from tffs_s3.session.client import Client

# XML cannot carry control characters, and some stores trim the spaces around a name.
_UNSAFE_IN_XML = re.compile(r"[\x00-\x1f\x85\u2028\ufffe\uffff]|^\s|\s$")

# How a store that has no batch delete, or dislikes its checksum, may answer.
_NO_BATCH_CODES = {"InvalidArgument", "InvalidRequest", "MalformedXML", "MissingContentMD5"}


def delete(client: Client, path: str) -> None:
    address = parse_object(path)
    with refusals_as_errors(path):
        client.call("DeleteObject", address, Key=address.key)


def delete_many(client: Client, paths: Sequence[str]) -> None:
    addresses = [parse_object(path) for path in paths]
    first = addresses[0]
    if "batch deletes" in client.lacks or any(
        address.bucket != first.bucket or _UNSAFE_IN_XML.search(address.key)
        for address in addresses
    ):
        raise path_error(UnsupportedError, first.url)
    batch = {"Objects": [{"Key": address.key} for address in addresses], "Quiet": True}
    try:
        reply = client.call("DeleteObjects", first, Delete=batch)
    except Refusal as refusal:
        if not (refusal.is_unsupported or refusal.code in _NO_BATCH_CODES):
            raise refusal.as_error(first.url) from None
        client.lacks.add("batch deletes")
        raise path_error(UnsupportedError, first.url) from None
    for failure in reply.fields.get("Errors", ()):
        code = failure.get("Code", "")
        if code != "NoSuchKey":
            status = 403 if "Denied" in code else 400
            url = first.url.removesuffix(first.key) + failure.get("Key", "")
            raise Refusal(status, code, failure.get("Message", "")).as_error(url)
