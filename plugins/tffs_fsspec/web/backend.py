"""http:// and https://. Only GET is used, since signed URLs and many servers refuse HEAD.

No Content-Encoding is undone. Mirrors that give one file different ETags look like a changing file.
"""

import io
import re
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from tffs.errors import UnsupportedError
from tffs.plugin import Download, Page, Stat, current_attempt, path_error
from tffs_fsspec.common.downloads import PieceDownload
from tffs_fsspec.common.errors import status_error
from tffs_fsspec.common.spools import Spool, SpoolCache
from tffs_fsspec.common.versions import file_stat
from tffs_fsspec.common.waiter import Waiter
from tffs_fsspec.web.session import WebReply, WebSession

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")


class WebBackend:
    def __init__(self, filesystem_class: Any, options: Mapping[str, Any]) -> None:
        self._session = WebSession(filesystem_class, options)
        self._spools = SpoolCache()

    def stat(self, path: str) -> Stat:
        return self._stat(None, Waiter(path, timeout_factor=1))

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        waiter = Waiter(path, timeout_factor=1)
        spooled = self._spools.download(version, offset, length, waiter)
        return spooled or self._start(offset, length, version, waiter)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        raise path_error(UnsupportedError, path, "HTTP has no listings; name each file")

    def close(self) -> None:
        self._spools.clear()
        self._session.close()

    def _stat(self, expected: str | None, waiter: Waiter) -> Stat:
        download = self._start(0, 1, expected, waiter, only_stat=True)
        download.close()
        return download.stat

    def _start(
        self,
        offset: int,
        length: int,
        version: str | None,
        waiter: Waiter,
        *,
        only_stat: bool = False,
    ) -> Download:
        path = waiter.path
        reply = self._get(waiter, Range=f"bytes={offset}-{offset + max(length, 1) - 1}")
        if reply.status == 416 and offset:
            # Past the end. Such a reply need not describe the file.
            reply.close()
            return Download(self._stat(version, waiter), io.BytesIO())
        if reply.status != 200:
            served = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 206 and served and int(served[1]) == offset:
                stat = _describe(reply, int(served[3]), version)
                return _body(reply, stat, offset, length, waiter)
            reply.close()  # An empty file, or a range that is not the one asked for.
            reply = self._get(waiter)
            if reply.status != 200:
                reply.close()
                raise status_error(path, reply.status, reply.reason)

        declared = reply.headers.get("Content-Length", "")
        if declared.isdigit():
            stat = _describe(reply, int(declared), version)
            if only_stat or (offset == 0 and length >= stat.size):
                return _body(reply, stat, 0, length, waiter)
            spool = Spool(reply)
        else:
            spool = Spool(reply)
            stat = _describe(reply, spool.fill(waiter), version)
        return self._spools.add(path, stat, spool).download(stat, offset, length, waiter)

    def _get(self, waiter: Waiter, **headers: str) -> WebReply:
        current_attempt().requests += 1
        reply = self._session.get({"Accept-Encoding": "identity", **headers}, waiter)
        if reply.status not in (200, 206, 416):
            reply.close()
            raise status_error(waiter.path, reply.status, reply.reason)
        return reply


def _body(reply: WebReply, stat: Stat, offset: int, length: int, waiter: Waiter) -> Download:
    return PieceDownload(
        stat, offset, length, waiter, lambda *_: reply.receive(waiter), reply.close
    )


def _describe(reply: WebReply, size: int, expected: str | None) -> Stat:
    modified = reply.headers.get("Last-Modified")
    try:
        moment = parsedate_tz(modified)
        mtime_ns = mktime_tz(moment) * 10**9 if moment else 0
    except (IndexError, OverflowError, ValueError):
        mtime_ns = 0
    tag = reply.headers.get("ETag", "").removeprefix("W/")
    # A script may stamp each reply with the present time, which says nothing about the content.
    if not tag and modified == reply.headers.get("Date"):
        modified = None
    return file_stat(size, mtime_ns, tag or modified, expected)
