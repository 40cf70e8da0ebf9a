"""Ranged GETs, checked against what was asked for."""

import io
import re
import time

from tffs.errors import FileChangedError
from tffs.plugin import Download, Stat, current_attempt, path_error
from tffs_s3.addresses import Address
from tffs_s3.client import Client
from tffs_s3.replies import Body, Refusal, Reply, bad_reply, network_error, stat_of

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")

# A body that comes more slowly than this many bytes a second is treated as stalled.
_SLOWEST_RATE = 256


def start_download(
    client: Client, address: Address, offset: int, length: int, version: str | None
) -> Download:
    wanted = {"Key": address.key, "Range": f"bytes={offset}-{offset + length - 1}"}
    if version is not None and "conditional reads" not in client.lacks:
        wanted["IfMatch"] = f'"{version}"'
    try:
        reply = client.call("GetObject", address, **wanted)
    except Refusal as refusal:
        if refusal.status == 412:
            raise path_error(FileChangedError, address.url, "The file was replaced") from None
        if refusal.status == 416:
            stat = _plain_head(client, address)
            if stat.size > offset and version in (None, stat.version):
                raise bad_reply(address.url, "refuses a range that the file has") from None
            return Download(stat, io.BytesIO())
        if "IfMatch" not in wanted or not refusal.is_unsupported:
            raise
        client.lacks.add("conditional reads")  # The core still compares each reply's version.
        return start_download(client, address, offset, length, version)
    body: Body = reply.fields["Body"]
    try:
        start, end, stat = _served_range(client, address, reply)
        if start > offset or end <= offset < stat.size:
            raise bad_reply(address.url, "holds another range than was asked for")
        return _Range(address.url, stat, body, offset - start, min(end - offset, length))
    except BaseException:
        body.close()
        raise


def head(client: Client, address: Address) -> Stat:
    try:
        return _plain_head(client, address)
    except Refusal as refusal:
        if refusal.status not in (400, 403):
            raise
    # A HEAD's refusal has no body. A GET's says why, and may be one that a new try can cure.
    download = start_download(client, address, 0, 1, None)
    download.close()
    return download.stat


def _plain_head(client: Client, address: Address) -> Stat:
    headers = client.call("HeadObject", address, Key=address.key).headers
    if not headers.get("content-length", "").isdecimal():
        raise bad_reply(address.url, "states no size")
    return stat_of(address.url, headers, int(headers["content-length"]))


def _served_range(client: Client, address: Address, reply: Reply) -> tuple[int, int, Stat]:
    """The start and end of what a reply holds, and the whole file's stat."""
    headers = reply.headers
    length = headers.get("content-length")
    start, end, size = 0, None, length
    if reply.status == 206 or "content-range" in headers:
        match = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
        if match is None or length not in (None, str(int(match[2]) + 1 - int(match[1]))):
            raise bad_reply(address.url, "has a range and a length that disagree")
        start, end, size = int(match[1]), int(match[2]) + 1, match[3]
    if size is not None and size.isdecimal():
        stat = stat_of(address.url, headers, int(size))
    else:
        stat = _plain_head(client, address)
        if stat.version != stat_of(address.url, headers, 0).version:
            raise path_error(FileChangedError, address.url, "The file was replaced")
    return start, stat.size if end is None else end, stat


class _Range(Download):
    """`length` bytes of a body, after the `skip` that a store which ignores ranges sends first."""

    def __init__(self, url: str, stat: Stat, body: Body, skip: int, length: int) -> None:
        super().__init__(stat, body)
        self._url = url
        self._reply_body = body
        self._skip = skip
        self._left = max(length, 0)
        self._patience = current_attempt().timeout
        self._owed = 0
        self._due = 0.0

    def readinto(self, buffer: memoryview) -> int:
        if not self._left:
            return 0
        try:
            while self._skip:
                count = self._receive(memoryview(bytearray(min(self._skip, 64 << 10))))
                if not count:
                    return 0
                self._skip -= count
            count = self._receive(buffer[: self._left])
        except OSError as error:
            raise network_error(error, self._url) from error
        self._left -= count
        return count

    def interrupt(self) -> None:
        self._reply_body.interrupt()

    def _receive(self, buffer: memoryview) -> int:
        if self._owed <= 0:
            self._owed = int(_SLOWEST_RATE * self._patience)
            self._due = time.monotonic() + self._patience
        count = self._reply_body.readinto(buffer)
        self._owed -= count
        if self._owed > 0 and count < len(buffer) and time.monotonic() > self._due:
            raise TimeoutError
        return count
