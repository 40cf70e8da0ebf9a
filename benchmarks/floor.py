"""The floor: bare `http.client` on threads, with URLs signed and sizes known before the timer."""

import http.client
import mmap
import os
import ssl
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from benchmarks import clients
from benchmarks.venue import Venue

PART_BYTES = 8 * 2**20


def split(size: int, part_bytes: int = PART_BYTES) -> list[tuple[int, int]]:
    """The (offset, length) of each part of an object."""
    return [(offset, min(part_bytes, size - offset)) for offset in range(0, size, part_bytes)]


class Floor:
    def __init__(self, venue: Venue, threads: int, client: Any = None) -> None:
        self.client = client or clients.boto3_client(venue)
        self._venue = venue
        self._address = urlsplit(venue.endpoint)
        is_tls = self._address.scheme == "https"
        self._tls = ssl.create_default_context(cafile=venue.ca_file) if is_tls else None
        self._pool = ThreadPoolExecutor(threads)
        self._per_thread = threading.local()
        if client is None:
            self.receive([(self.sign(clients.WARM_UP), 0, 1)])

    def sign(self, name: str, operation: str = "get_object", **parameters: Any) -> str:
        parameters |= {"Bucket": self._venue.bucket, "Key": self._venue.key(name)}
        url = urlsplit(self.client.generate_presigned_url(operation, parameters))
        return f"{url.path}?{url.query}"

    def receive(
        self, ranges: Sequence[tuple[str, int, int]], into: memoryview | None = None
    ) -> list[memoryview]:
        """Fetches each (signed URL, offset, length) into its own stretch of one buffer."""
        return list(self.stream(ranges, into))

    def stream(
        self, ranges: Sequence[tuple[str, int, int]], into: memoryview | None = None
    ) -> Iterator[memoryview]:
        """Like `receive`, but yields each stretch as soon as it is filled."""
        unused = into or memoryview(_allocate(sum(length for _, _, length in ranges)))
        stretches = []
        for _, _, length in ranges:
            stretches.append(unused[:length])
            unused = unused[length:]
        return self._pool.map(self._receive_one, ranges, stretches)

    def save(self, url: str, ranges: Sequence[tuple[int, int]], descriptor: int) -> None:
        """Writes each (offset, length) to a file, through a small buffer."""

        def save_one(offset: int, length: int) -> None:
            reply = self._get(url, offset, length)
            buffer = memoryview(bytearray(256 << 10))
            while count := reply.readinto(buffer):
                offset += os.pwrite(descriptor, buffer[:count], offset)

        list(self._pool.map(save_one, *zip(*ranges, strict=True)))

    def upload(self, name: str, data: memoryview) -> None:
        """A multipart upload. Its URLs cannot be signed before it has begun."""
        bodies = [data[offset : offset + length] for offset, length in split(len(data))]
        target = {"Bucket": self._venue.bucket, "Key": self._venue.key(name)}
        upload = self.client.create_multipart_upload(**target)["UploadId"]
        numbers = range(1, len(bodies) + 1)
        urls = [self.sign(name, "upload_part", UploadId=upload, PartNumber=n) for n in numbers]
        etags = self.send(urls, bodies)
        parts = [{"PartNumber": n, "ETag": etag} for n, etag in zip(numbers, etags, strict=True)]
        self.client.complete_multipart_upload(
            **target, UploadId=upload, MultipartUpload={"Parts": parts}
        )

    def send(self, urls: Sequence[str], bodies: Sequence[memoryview]) -> list[str]:
        """PUTs each body, and returns the ETags."""
        return list(self._pool.map(self._send_one, urls, bodies))

    def _receive_one(self, wanted: tuple[str, int, int], stretch: memoryview) -> memoryview:
        self._get(*wanted).readinto(stretch)
        return stretch

    def _get(self, url: str, offset: int, length: int) -> http.client.HTTPResponse:
        return self._request("GET", url, None, {"Range": f"bytes={offset}-{offset + length - 1}"})

    def _send_one(self, url: str, body: memoryview) -> str:
        reply = self._request("PUT", url, body, {})
        reply.read()
        return reply.headers["ETag"]

    def _request(
        self, method: str, url: str, body: memoryview | None, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        if not hasattr(self._per_thread, "connection"):
            self._per_thread.connection = self._connect()
        connection: http.client.HTTPConnection = self._per_thread.connection
        connection.request(method, url, body, headers)
        reply = connection.getresponse()
        if reply.status >= 300:
            raise OSError(f"{method} answered {reply.status}: {reply.read()!r}")
        return reply

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self._address.netloc, timeout=60, context=self._tls)
        return http.client.HTTPConnection(self._address.netloc, timeout=60)


def _allocate(size: int) -> mmap.mmap:
    """Unlike a bytearray, this is not zeroed up front on one thread."""
    buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer
