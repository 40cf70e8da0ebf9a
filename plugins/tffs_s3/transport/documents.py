"""The XML that the lean transport sends and reads, in the shapes that boto3 gives it."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from tffs_s3.protocol.replies import Refusal, bad_reply

# The last two come from a document that declares an encoding which Python or expat lacks.
_XML_ERRORS = (ElementTree.ParseError, LookupError, ValueError)

# A reply repeats the key, which may have characters that XML forbids.
_ECHOED_KEY = re.compile(rb"<(Key|Location)>[^<]*</\1>")


def list_of_parts(parts: Iterable[Mapping[str, Any]]) -> bytes:
    """The body of the request that completes an upload."""
    root = ElementTree.Element(
        "CompleteMultipartUpload", xmlns="http://s3.amazonaws.com/doc/2006-03-01/"
    )
    for part in parts:
        element = ElementTree.SubElement(root, "Part")
        for name, value in part.items():
            ElementTree.SubElement(element, name).text = str(value)
    return ElementTree.tostring(root, encoding="unicode").encode()


def parse_upload(url: str, document: bytes) -> dict[str, Any]:
    """The reply to the start or the completion of an upload."""
    try:
        root = ElementTree.fromstring(_ECHOED_KEY.sub(b"", document).strip())
    except _XML_ERRORS:
        raise bad_reply(url, "is cut short or garbled") from None
    return {name: root.findtext(f"{{*}}{name}") for name in ("UploadId", "ETag")}


def parse_refusal(status: int, headers: Mapping[str, str], document: bytes) -> Refusal:
    try:
        root = ElementTree.fromstring(_ECHOED_KEY.sub(b"", document).strip())
    except _XML_ERRORS:
        root = ElementTree.Element("Error")
    return Refusal(
        status,
        root.findtext("{*}Code") or "",
        root.findtext("{*}Message") or "",
        headers.get("x-amz-bucket-region") or root.findtext("{*}Region"),
    )


def parse_listing(url: str, document: bytes) -> dict[str, Any]:
    try:
        root = ElementTree.fromstring(document.strip())
        space, _, tag = root.tag.rpartition("}")
        if tag == "Error":
            raise parse_refusal(200, {}, document)
        space += "}" if space else ""
        decode = unquote_plus if root.findtext(f"{space}EncodingType") == "url" else str
        fields: dict[str, Any] = {
            "NextContinuationToken": root.findtext(f"{space}NextContinuationToken"),
            "CommonPrefixes": [
                {"Prefix": decode(item.findtext(f"{space}Prefix", ""))}
                for item in root.findall(f"{space}CommonPrefixes")
            ],
            "Contents": [
                {
                    "Key": decode(item.findtext(f"{space}Key", "")),
                    "Size": int(item.findtext(f"{space}Size", "")),
                    "ETag": item.findtext(f"{space}ETag", ""),
                    "StorageClass": item.findtext(f"{space}StorageClass"),
                    "LastModified": datetime.fromisoformat(
                        item.findtext(f"{space}LastModified", "")
                    ),
                }
                for item in root.findall(f"{space}Contents")
            ],
        }
    except _XML_ERRORS as error:
        raise bad_reply(url, f"is not a whole listing ({error})") from None
    if (truncated := root.findtext(f"{space}IsTruncated")) is not None:
        fields["IsTruncated"] = truncated.strip().lower() == "true"
    return fields
