"""http:// and https://. Only GET is used, since signed URLs and many servers refuse HEAD."""

import re
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from tffs.errors import UnsupportedError
from tffs.plugin import Download, Page, Stat, current_attempt, path_error
from tffs_fsspec.failures import status_error
from tffs_fsspec.session import Reply, Session
from tffs_fsspec.spools import Spool, SpoolDownload, Spools
from tffs_fsspec.versions import file_stat
from tffs_fsspec.waiting import Patience, Pieces

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+)")


class Web:
    def __init__(self, backend: Any, options: Mapping[str, Any]) -> None:
        self._session = Session(backend, options)
        self._spools = Spools()

    def stat(self, path: str) -> Stat:
        download = self._start(0, 1, None, Patience(path), only_stat=True)
        download.close()
        return download.stat

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        patience = Patience(path)
        spooled = self._spools.read(version, offset, length, patience)
        return spooled or self._start(offset, length, version, patience)

    def children(self, path: str) -> Page:
        raise path_error(UnsupportedError, path, "HTTP has no listings; name each file")

    def close(self) -> None:
        self._spools.clear()
        self._session.close()

    def _start(
        self,
        offset: int,
        length: int,
        version: str | None,
        patience: Patience,
        *,
        only_stat: bool = False,
    ) -> Download:
        path = patience.path
        reply = self._get(patience, Range=f"bytes={offset}-{offset + max(length, 1) - 1}")
        if reply.status == 416 and offset:
            # Past the end. Such a reply need not describe the file.
            reply.close()
            first = self._start(0, 1, version, patience, only_stat=True)
            first.close()
            return Pieces(first.stat, offset, 0, patience)
        if reply.status != 200:
            served = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 206 and served and int(served[1]) == offset:
                stat = _describe(reply, int(served[3]), version)
                return _Body(reply, stat, offset, length, patience)
            reply.close()  # An empty file, or a range that is not the one asked for.
            reply = self._get(patience)
            if reply.status != 200:
                reply.close()
                raise status_error(path, reply.status, reply.reason)

        declared = reply.headers.get("Content-Length", "")
        if declared.isdigit():
            stat = _describe(reply, int(declared), version)
            if only_stat or (offset == 0 and length >= stat.size):
                return _Body(reply, stat, 0, length, patience)
            spool = Spool(reply)
        else:
            spool = Spool(reply)
            stat = _describe(reply, spool.fill(patience), version)
        return SpoolDownload(stat, self._spools.add(path, stat, spool), offset, length, patience)

    def _get(self, patience: Patience, **headers: str) -> Reply:
        current_attempt().requests += 1
        reply = self._session.get({"Accept-Encoding": "identity", **headers}, patience)
        if reply.status not in (200, 206, 416):
            reply.close()
            raise status_error(patience.path, reply.status, reply.reason)
        return reply


class _Body(Pieces):
    def __init__(
        self, reply: Reply, stat: Stat, offset: int, length: int, patience: Patience
    ) -> None:
        super().__init__(stat, offset, length, patience)
        self._reply = reply

    def close(self) -> None:
        self._reply.close()

    def _next_piece(self) -> bytes:
        return self._reply.receive(self._patience)


def _describe(reply: Reply, size: int, expected: str | None) -> Stat:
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
