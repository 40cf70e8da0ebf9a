"""Google Cloud Storage's JSON API, through the requests that gcsfs signs and sends.

This relies on gcsfs's undocumented `_call`, which makes its own retries inside each of tffs's
tries. Zonal buckets, and names that end in `#` and digits, cannot be written.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Condition, Page, Stat, path_error, transient
from tffs_fsspec.cloud.client import (
    MARK,
    CloudClient,
    ObjectAddress,
    PartUploader,
    network_error,
    object_stat,
)
from tffs_fsspec.common.versions import mark_of

# Every chunk but the last must be a multiple of 256 KiB.
_CHUNK_BYTES = 16 << 20


class _ResumableUploader(PartUploader):
    """A resumable upload. GCS publishes it when a request states the size, and has every byte."""

    parallel = False

    def __init__(self, address: ObjectAddress, condition: Condition, mark: str) -> None:
        super().__init__(address, condition, mark)
        self._session: str | None = None
        self._stored = 0
        self._start_of_last, self._last = 0, b""

    def size(self, index: int) -> int:
        return _CHUNK_BYTES

    async def send(self, client: "GcsClient", index: int, data: bytes) -> None:
        if len(data) < _CHUNK_BYTES:
            self._last = data  # Only the request that publishes may be this short.
            return
        start = index * _CHUNK_BYTES
        while self._stored < start + len(data):
            await self._post(client, start, data, "*")
        self._start_of_last = start + len(data)

    async def publish(self, client: "GcsClient", whole: bytes | None) -> Stat:
        start, last = (self._start_of_last, self._last) if whole is None else (0, whole)
        item = None
        while item is None:
            item = await self._post(client, start, last, start + len(last))
        return _describe(item)

    async def discard(self, client: "GcsClient") -> None:
        if self._session is not None:
            # As in gcsfs, the cancellation goes without the upload's condition.
            await client.fs._call("DELETE", re.sub(r"&ifGenerationMatch=\d+", "", self._session))
            self._session = None

    async def _post(self, client: "GcsClient", start: int, data: bytes, total: object) -> Any:
        """Send what GCS lacks of `data`, which lies at `start`. Returns the object, once whole."""
        self._session = self._session or await self._begin(client)
        rest = data[self._stored - start :]
        span = f"{self._stored}-{start + len(data) - 1}" if rest else "*"
        headers, body = await client.fs._call(
            "POST", self._session, headers={"Content-Range": f"bytes {span}/{total}"}, data=rest
        )
        if total != "*" and body and "Range" not in headers:
            return json.loads(body)
        stored = int(headers.get("Range", "bytes=0--1").partition("-")[2]) + 1
        if stored <= self._stored:
            raise transient(path_error(OSError, self._address.url, "GCS stored none of a chunk"))
        self._stored = stored
        return None

    async def _begin(self, client: "GcsClient") -> str:
        _, bucket, key = self._address
        version = self._condition.version
        generation = "0" if self._condition.must_be_absent else version and mark_of(version)
        endpoint = client.fs.base.removesuffix("/storage/v1/")
        headers, _ = await client.fs._call(
            "POST",
            f"{endpoint}/upload/storage/v1/b/{quote(bucket, safe='')}/o",
            uploadType="resumable",
            name=key,
            ifGenerationMatch=generation,
            headers={"X-Upload-Content-Type": "application/octet-stream"},
            json={"name": key, "metadata": {MARK: self._mark}},
        )
        return str(headers["Location"])


class GcsClient(CloudClient):
    uploader_class = _ResumableUploader

    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        self.fs = fs

    async def open(self) -> None:
        await self.fs._set_session()

    async def close(self) -> None:
        await self.fs.session.close()

    async def head(self, address: ObjectAddress) -> tuple[Stat, str | None]:
        item = await self.fs._call("GET", "b/{}/o/{}", address.bucket, address.key, json_out=True)
        return _describe(item), (item.get("metadata") or {}).get(MARK)

    async def get(self, address: ObjectAddress, start: int, end: int, version: str) -> bytes:
        """gcsfs reads some buckets by gRPC, with no condition, so the version is checked after."""
        try:
            data = await self.fs._cat_file(f"{address.bucket}/{address.key}", start=start, end=end)
        except Exception:
            await self._require(address, version)  # A shorter version refuses the range.
            raise
        await self._require(address, version)
        return bytes(data)

    async def _require(self, address: ObjectAddress, version: str) -> None:
        Condition(version=version).check(address.url, (await self.head(address))[0])

    async def buckets(self) -> Sequence[str]:
        self.fs.invalidate_cache()
        return [name.strip("/") for name in await self.fs._ls("", detail=False)]

    async def list(
        self, start: ObjectAddress, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        page = await self.fs._call(
            "GET",
            "b/{}/o",
            start.bucket,
            prefix=start.key or None,
            delimiter=None if flat else "/",
            maxResults=limit,
            pageToken=token,
            json_out=True,
        )
        entries = [(prefix, DIRECTORY) for prefix in page.get("prefixes", ())]
        entries += [(item["name"], _describe(item)) for item in page.get("items", ())]
        return Page(entries, page.get("nextPageToken"))

    async def delete(self, address: ObjectAddress) -> None:
        await self.fs._call("DELETE", "b/{}/o/{}", address.bucket, address.key)

    async def make_directory(self, address: ObjectAddress) -> None:
        await _ResumableUploader(_marker(address), Condition(), "").publish(self, b"")

    async def remove_directory(self, address: ObjectAddress) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self.delete(_marker(address))

    @staticmethod
    def translate(path: str, error: Exception) -> OSError:
        """gcsfs keeps no status for 403, or in some versions for 412."""
        if isinstance(error, FileExistsError) or getattr(error, "code", None) == 412:
            return path_error(FileChangedError, path, "The file is not the required version")
        if type(error) is OSError and str(error).startswith("Forbidden"):
            return path_error(PermissionError, path, str(error).partition("\n")[2])
        return network_error(path, error)


def _marker(directory: ObjectAddress) -> ObjectAddress:
    return directory._replace(key=directory.key + "/")


def _describe(item: Mapping[str, Any]) -> Stat:
    if item["name"].endswith("/"):
        return replace(DIRECTORY, size=int(item["size"]))  # A marker may hold bytes to lose.
    return object_stat(int(item["size"]), item.get("updated"), str(item["generation"]))
