"""HEADs and ranged GETs, checked against what was asked for."""

import io
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from tffs.errors import FileChangedError, UnsupportedError
from tffs.plugin import Download, SentRead, Stat, current_attempt, path_error
from tffs_s3.http.errors import network_error
from tffs_s3.http.headers import parse_size
from tffs_s3.protocol.addresses import Address
from tffs_s3.protocol.replies import Body, Refusal, Reply, bad_reply, etag_of, stat_of
from tffs_s3.session.client import Client

if TYPE_CHECKING:  # It is slow to import.
    from tffs_s3.http.connections import Response

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-(\d{1,19})/(\d{1,19}|\*)")

# Past the end of any object, and still a number that every store can read.
_FARTHEST = 1 << 62

_TRANSCODED = (
    "The store sends other bytes than it holds, as GCS and R2 do when they undo a "
    "Content-Encoding. Remove that header from the object, or add Cache-Control: no-transform"
)


def start_download(
    client: Client, address: Address, offset: int, length: int, version: str | None
) -> Download:
    last = offset + (length or 1) - 1
    if last > _FARTHEST:
        offset, last = min(offset, _FARTHEST), _FARTHEST
    try:
        reply = _get(client, address, f"bytes={offset}-{last}", version)
    except Refusal as refusal:
        if refusal.status == 412:
            raise path_error(FileChangedError, address.url, "The file was replaced") from None
        if refusal.status != 416:
            raise
        stat = stat_from_head(address, _plain_head(client, address))
        if stat.size > offset and version in (None, stat.version):
            raise bad_reply(address.url, "refuses a range that the file has") from None
        return Download(stat, io.BytesIO())
    body: Body = reply.fields["Body"]
    try:
        start, end, stat = _served_range(client, address, reply, offset, length)
        if start > offset or end > stat.size or end <= offset < stat.size:
            raise bad_reply(address.url, "holds another range than was asked for")
        is_sized = "content-length" in reply.headers or end > offset + length
        kind = _RangeDownload if is_sized else _UnsizedDownload
        return kind(address.url, stat, body, offset - start, min(end - offset, length))
    except BaseException:
        body.close()
        raise


def head(client: Client, address: Address) -> Mapping[str, str]:
    """An object's headers."""
    try:
        return _plain_head(client, address)
    except Refusal as refusal:
        if refusal.status not in (400, 403):
            raise
    # A HEAD's refusal has no body. A GET's says why, and may be one that a new try can cure.
    try:
        _get(client, address, "bytes=0-0", None).fields["Body"].close()
    except Refusal as refusal:
        if refusal.status != 416:
            raise
    return _plain_head(client, address)


def stat_from_head(address: Address, headers: Mapping[str, str]) -> Stat:
    size = parse_size(headers.get("content-length", ""))
    if size is None:
        raise bad_reply(address.url, "states no size")
    return stat_of(address.url, headers, size)


def _plain_head(client: Client, address: Address) -> Mapping[str, str]:
    return client.call("HeadObject", address, Key=address.key).headers


def _get(client: Client, address: Address, span: str, version: str | None) -> Reply:
    if version is None or "conditional reads" in client.lacks:
        return client.call("GetObject", address, Key=address.key, Range=span)
    etag = etag_of(address.url, version)
    try:
        return client.call("GetObject", address, Key=address.key, Range=span, IfMatch=etag)
    except Refusal as refusal:
        if not refusal.may_dislike_header:
            raise
    reply = _get(client, address, span, None)  # The core still compares each reply's version.
    client.lacks.add("conditional reads")
    return reply


def _served_range(
    client: Client, address: Address, reply: Reply, offset: int, asked: int
) -> tuple[int, int, Stat]:
    """The start and end of what a reply holds, and the whole file's stat."""
    url, headers = address.url, reply.headers
    if reply.status not in (200, 206):
        raise bad_reply(url, f"has the unexpected status {reply.status}")
    if headers.get("transfer-encoding", "chunked").lower() != "chunked":
        raise bad_reply(url, "has an unknown transfer encoding")
    length = parse_size(headers.get("content-length", ""))
    if reply.status == 206 or "content-range" in headers:
        match = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        start, end = (int(match[1]), int(match[2]) + 1) if match else (0, 0)
        if match is None or end <= start or length not in (None, end - start):
            raise bad_reply(url, "has a range and a length that disagree")
        if match[3] == "*":
            return start, end, _confirmed_stat(client, address, headers)
        return start, end, stat_of(url, headers, int(match[3]))
    # The whole file, unless the store sent the range and did not say so.
    if length is not None and (length > asked or (length < asked and not offset)):
        return 0, length, stat_of(url, headers, length)
    stat = _confirmed_stat(client, address, headers)
    if length not in (None, stat.size):
        raise bad_reply(url, "does not say which range it holds")
    return 0, stat.size, stat


def _confirmed_stat(client: Client, address: Address, headers: Mapping[str, str]) -> Stat:
    version = stat_of(address.url, headers, 0).version
    stored = _plain_head(client, address)
    stat = stat_from_head(address, stored)
    if stat.version != version:
        raise path_error(FileChangedError, address.url, "The file was replaced")
    if stored.get("content-encoding", "identity") != headers.get("content-encoding", "identity"):
        raise path_error(UnsupportedError, address.url, _TRANSCODED)
    return stat


class _RangeDownload(Download):
    """`length` bytes of a body, after the `skip` that a store which ignores ranges sends first."""

    def __init__(self, url: str, stat: Stat, body: Body, skip: int, length: int) -> None:
        super().__init__(stat, body)
        self._url = url
        self._reply_body = body
        self._skip = skip
        self._left = max(length, 0)

    def readinto(self, buffer: memoryview) -> int:
        if not self._left:
            return 0
        body = self._reply_body
        try:
            while self._skip:
                count = body.readinto(memoryview(bytearray(min(self._skip, 64 << 10))))
                if not count:
                    return 0
                self._skip -= count
            count = body.readinto(buffer[: self._left])
        except OSError as error:
            raise network_error(error, self._url) from error
        self._left -= count
        return count

    def read_pieces(self, pieces: Sequence[memoryview], most: int) -> int:
        count = super().read_pieces(pieces, most)
        if count < len(pieces[0]) or not (most := min(most - count, self._left)):
            return count
        try:
            more = self._reply_body.read_arrived(islice(pieces, 1, None), most)
        except OSError as error:
            raise network_error(error, self._url) from error
        self._left -= more
        return count + more

    def interrupt(self) -> None:
        self._reply_body.interrupt()


class _UnsizedDownload(_RangeDownload):
    """The rest of a body of unstated length, which must end where it is believed to."""

    def readinto(self, buffer: memoryview) -> int:
        count = super().readinto(buffer)
        if self._left or not count:
            return count
        try:
            goes_on = self._reply_body.readinto(memoryview(bytearray(1)))
        except OSError as error:
            raise network_error(error, self._url) from error
        if goes_on:
            raise path_error(UnsupportedError, self._url, _TRANSCODED)
        return count


class SentGet(SentRead):
    """A GET for the first `length` bytes, whose reply is polled for. Only a plain 206 is taken."""

    def __init__(self, response: "Response", url: str, length: int) -> None:
        self._response = response
        self._url = url
        self._length = length
        self._attempt = current_attempt()

    def fileno(self) -> int:
        return self._response.fileno()

    def receive(self) -> tuple[Stat, bytes] | None:
        response = self._response
        body = response.poll(self._length)
        if body is None:
            return None
        headers = response.headers
        self._attempt.note_reply("GetObject", response.status, headers.get("x-amz-request-id", ""))
        if response.status >= 300:
            raise Refusal(response.status, "", "").as_error(self._url)
        span, _, total = headers.get("content-range", "").partition("/")
        size = parse_size(total)
        if (
            response.status != 206
            or size is None
            or len(body) != min(size, self._length)
            or span != f"bytes 0-{len(body) - 1}"
        ):
            raise bad_reply(self._url, "is not just the range that was asked for")
        return stat_of(self._url, headers, size), body

    def close(self) -> None:
        self._response.close()
