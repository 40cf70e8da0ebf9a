"""Fuzzes the lean transport's parsers: `python -m tests.stress.fuzz.fuzz_s3_replies http`.

Needs atheris. The targets are `http` and `listing`. Further arguments go to libFuzzer, which stops
after a minute unless told otherwise. Only an OSError that names the path may come out.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tffs_s3", "email._parseaddr"]):
    from tffs_s3 import S3Plugin
    from tffs_s3.http import connections
    from tffs_s3.transport import lean

from tffs.plugin import Condition

PATH = "s3://bucket/d"
DATE = b"last-modified: Wed, 21 Oct 2015 07:28:00 GMT\r\n"
CHUNKS = b"transfer-encoding: chunked\r\n\r\n3;x=y\r\nabc\r\n2\r\nde\r\n0\r\na: b\r\n\r\n"
ERROR = (
    b'<?xml version="1.0" encoding="UTF-8"?><Error><Code>SlowDown</Code><Region>a</Region></Error>'
)
LISTING = (
    b'<?xml version="1.0" encoding="UTF-8"?><ListBucketResult xmlns="http://s3">'
    b"<EncodingType>url</EncodingType><IsTruncated>false</IsTruncated>"
    b"<NextContinuationToken>t</NextContinuationToken><Contents><Key>d/a+%C3%A9</Key><Size>3</Size>"
    b"<ETag>&quot;e&quot;</ETag><LastModified>2020-01-02T03:04:05.000Z</LastModified></Contents>"
    b"<CommonPrefixes><Prefix>d/s/</Prefix></CommonPrefixes></ListBucketResult>"
)
SEEDS = {
    "http": [
        b'HTTP/1.1 206 OK\r\netag: "e"\r\ncontent-range: bytes 1-5/9\r\n' + DATE + CHUNKS,
        b'HTTP/1.1 200 OK\r\netag: W/"e"\r\ncontent-length: 9\r\n' + DATE + b"\r\n123456789",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 503 No\r\nconnection: close\r\n\r\n" + ERROR,
        b'HTTP/1.1 200 OK\r\netag: "e"\r\n\r\n <R><Key>d</Key><UploadId>u</UploadId><ETag/></R>',
        b"HTTP/1.1 206 OK\r\netag:e\r\ncontent-range:bytes 0-3/9\r\ncontent-length:4\r\n\r\n1234",
        b"HTTP/1.1 416 No\r\ncontent-length: 0\r\n\r\n",
    ],
    "listing": [LISTING, LISTING.replace(b"false", b"true"), ERROR],
}


class Replay:
    """A socket that answers with `data`, in pieces."""

    def __init__(self, data):
        self._data, self._piece = data, len(data) % 97 + 1

    def recv(self, size):
        size = min(size, self._piece)
        piece, self._data = self._data[:size], self._data[size:]
        return piece

    def recv_into(self, buffer):
        piece = self.recv(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def _ignore(self, *arguments):
        pass

    close = gettimeout = sendall = settimeout = _ignore


def plugin_that_hears(data):
    pool = connections.ConnectionPool("unused", 0, None)
    pool._connect = lambda timeout: Replay(data)
    pool.give_back = lambda connection: None
    route = lean.Route(pool, "unused", "/bucket/", "")
    plugin = S3Plugin("s3", {})
    plugin._client.call = lambda operation, address, **parameters: lean.call(
        route, None, operation, address.url, parameters, 60
    )
    return plugin


def attempt(action):
    try:
        action()
    except OSError as error:
        assert error.filename == PATH


def fuzz_http(data):
    plugin = plugin_that_hears(data)

    def read():
        download, buffer, total = plugin.read(PATH, 2, 4, None), memoryview(bytearray(3)), 0
        while count := download.readinto(buffer):
            total += count
        assert total <= min(4, max(download.stat.size - 2, 0))

    attempt(read)
    attempt(lambda: plugin.stat(PATH))
    attempt(lambda: plugin.write(PATH, Condition(must_be_absent=True), 0).put(memoryview(b"")))
    upload = plugin.write(PATH, Condition(), None)
    attempt(lambda: (upload.write(0, memoryview(b"a")), upload.commit()))


def fuzz_listing(data):
    def list_page():
        for name, stat in plugin.list(PATH, "", None).entries:
            assert isinstance(name, str) and stat.size >= 0

    plugin = plugin_that_hears(b"HTTP/1.1 200 OK\r\n\r\n" + data)
    attempt(list_page)


def main():
    target = sys.argv[1]
    connections.shut_down = lambda connection: None
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS[target]):
            Path(corpus, str(index)).write_bytes(seed)
        arguments = [sys.argv[0], "-max_total_time=60", "-timeout=10", *sys.argv[2:], corpus]
        atheris.Setup(arguments, {"http": fuzz_http, "listing": fuzz_listing}[target])
        atheris.Fuzz()


if __name__ == "__main__":
    main()
