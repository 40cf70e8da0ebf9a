"""Google Cloud Storage's JSON API, on the session and with the credentials of gcsfs.

gcsfs's own requests would retry inside each of tffs's tries, lose some statuses, and undo gzip. So
this takes only its undocumented `_get_headers` and `_get_params`. Zonal buckets, and names that end
in `#` and digits, cannot be written.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote

from google.auth.exceptions import RefreshError, TransportError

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
from tffs_fsspec.common.errors import causes_of, status_error
from tffs_fsspec.common.versions import mark_of

# Every chunk but the last must be a multiple of 256 KiB.
_CHUNK_BYTES = 16 << 20

_CANCELLED = 499

_INHERITED = (
    "cacheControl",
    "contentDisposition",
    "contentEncoding",
    "contentLanguage",
    "contentType",
)


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class _Refusal(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.message = ""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self.message = str(json.loads(body)["error"]["message"])


class _ResumableUploader(PartUploader):
    """A resumable upload. GCS publishes it when a request states the size, and has every byte."""

    parallel = False

    def __init__(self, address: ObjectAddress, condition: Condition, mark: str) -> None:
        super().__init__(address, condition, mark)
        self._session: str | None = None
        self._stored = 0
        self._start_of_last, self._last = 0, b""
        self._description: dict[str, Any] = {"metadata": {MARK: mark}}
        self._kms_key: str | None = None

    def size(self, index: int) -> int:
        return _CHUNK_BYTES

    async def inherit(self, client: "GcsClient", source: ObjectAddress) -> None:
        item = await client.item(source)
        self._description = {name: item[name] for name in _INHERITED if item.get(name)}
        self._description["metadata"] = {**(item.get("metadata") or {}), MARK: self._mark}
        # A key serves one location, and another bucket may have its own.
        if item.get("kmsKeyName") and source.bucket == self._address.bucket:
            self._kms_key = item["kmsKeyName"].partition("/cryptoKeyVersions/")[0]

    async def send(self, client: "GcsClient", index: int, data: bytes) -> None:
        if len(data) < _CHUNK_BYTES:
            # Only the request that publishes may be this short.
            self._last, self.held_back = data, len(data)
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
            await client.call("DELETE", re.sub(r"&ifGenerationMatch=\d+", "", self._session))
            self._session = None

    async def _post(self, client: "GcsClient", start: int, data: bytes, total: object) -> Any:
        """Send what GCS lacks of `data`, which lies at `start`. Returns the object, once whole."""
        self._session = self._session or await self._begin(client)
        rest = data[self._stored - start :]
        span = f"{self._stored}-{start + len(data) - 1}" if rest else "*"
        _, headers, body = await client.call(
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
        kind = self._description.get("contentType", "application/octet-stream")
        reply = await client.call(
            "POST",
            client.url_of(bucket, service="upload/"),
            uploadType="resumable",
            name=key,
            ifGenerationMatch=generation,
            kmsKeyName=self._kms_key,
            headers={"X-Upload-Content-Type": kind, "Content-Type": "application/json"},
            data=json.dumps({"name": key, **self._description}).encode(),
        )
        return reply.headers["Location"]


class GcsClient(CloudClient):
    uploader_class = _ResumableUploader

    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None:
        self.fs = fs

    async def open(self) -> None:
        await self.fs._set_session()

    async def close(self) -> None:
        await self.fs.session.close()

    def url_of(self, bucket: str, key: str = "", *, service: str = "") -> str:
        root = self.fs.base.removesuffix("storage/v1/") + service
        url = f"{root}storage/v1/b/{quote(bucket, safe='')}/o"
        return f"{url}/{quote(key, safe='')}" if key else url

    async def call(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
        **query: object,
    ) -> _Reply:
        """One request. With `Accept-Encoding: gzip`, GCS sends an object's bytes as stored."""
        is_media = query.get("alt") == "media"
        async with self.fs.session.request(
            method,
            url,
            params=self.fs._get_params(query),
            headers=self.fs._get_headers(headers),
            data=data,
            timeout=self.fs.requests_timeout,
            auto_decompress=not is_media,
        ) as response:
            reply = _Reply(response.status, response.headers, await response.read())
        if reply.status == 404:
            raise FileNotFoundError
        if reply.status >= 400 and reply.status != _CANCELLED:
            raise _Refusal(reply.status, reply.body)
        return reply

    async def item(self, address: ObjectAddress) -> Any:
        return json.loads((await self.call("GET", self.url_of(address.bucket, address.key))).body)

    async def head(self, address: ObjectAddress) -> tuple[Stat, str | None]:
        item = await self.item(address)
        return _describe(item), (item.get("metadata") or {}).get(MARK)

    async def encryption(self, address: ObjectAddress) -> tuple[Stat, bool]:
        item = await self.item(address)
        return _describe(item), bool(item.get("kmsKeyName") or item.get("customerEncryption"))

    async def get(self, address: ObjectAddress, start: int, end: int, version: str) -> bytes:
        generation = mark_of(version)
        try:
            status, headers, data = await self.call(
                "GET",
                self.url_of(address.bucket, address.key, service="download/"),
                headers={"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"},
                alt="media",
                ifGenerationMatch=generation,
            )
        except _Refusal as refusal:
            if refusal.status != 400:
                raise
            # A zonal bucket serves only gRPC, which gcsfs speaks.
            name, status, headers = f"{address.bucket}/{address.key}", 206, {}
            data = bytes(await self.fs._cat_file(name, start=start, end=end))
        if headers.get("x-goog-generation") != generation:  # The condition may have been ignored.
            await self._require(address, version)
        is_whole = status == 200 and version.startswith(f"{len(data)}:")
        return data[start:end] if is_whole else data

    async def _require(self, address: ObjectAddress, version: str) -> None:
        Condition(version=version).check(address.url, (await self.head(address))[0])

    async def buckets(self) -> Sequence[str]:
        self.fs.invalidate_cache()
        return [name.strip("/") for name in await self.fs._ls("", detail=False)]

    async def list(
        self, start: ObjectAddress, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        reply = await self.call(
            "GET",
            self.url_of(start.bucket),
            prefix=start.key or None,
            delimiter=None if flat else "/",
            maxResults=limit,
            pageToken=token,
        )
        page = json.loads(reply.body)
        entries = [(prefix, DIRECTORY) for prefix in page.get("prefixes", ())]
        entries += [(item["name"], _describe(item)) for item in page.get("items", ())]
        return Page(entries, page.get("nextPageToken"))

    async def delete(self, address: ObjectAddress) -> None:
        await self.call("DELETE", self.url_of(address.bucket, address.key))

    async def make_directory(self, address: ObjectAddress) -> None:
        await _ResumableUploader(_marker(address), Condition(), "").publish(self, b"")

    async def remove_directory(self, address: ObjectAddress) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self.delete(_marker(address))

    @staticmethod
    def path_speller(options: Mapping[str, Any]) -> Callable[[str], str]:
        return lambda path: "gs://" + path.partition("://")[2]

    @staticmethod
    def translate(path: str, error: Exception) -> OSError:
        if isinstance(error, _Refusal):
            if error.status in (412, 416):
                return path_error(FileChangedError, path, "The file is not the required version")
            failure = status_error(path, error.status, error.message)
            return transient(failure) if "Invalid Credentials" in error.message else failure
        causes = causes_of(error)
        for cause in reversed(causes):
            if isinstance(cause, RefreshError | TransportError):
                text = f"Could not refresh the credentials: {cause}"
                is_outage = isinstance(cause, TransportError) or getattr(cause, "retryable", False)
                return transient(
                    path_error(ConnectionError if is_outage else PermissionError, path, text)
                )
        if type(error) is OSError and str(error).startswith("Forbidden"):  # From gcsfs's own calls.
            return path_error(PermissionError, path, str(error).partition("\n")[2])
        return network_error(path, error)


def _marker(directory: ObjectAddress) -> ObjectAddress:
    return directory._replace(key=directory.key + "/")


def _describe(item: Mapping[str, Any]) -> Stat:
    if item["name"].endswith("/"):
        return replace(DIRECTORY, size=int(item["size"]))  # A marker may hold bytes to lose.
    return object_stat(int(item["size"]), item.get("updated"), str(item["generation"]))
