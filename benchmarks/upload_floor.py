"""The floor for a write: threads that each checksum parts and send them on a bare socket.

The upload is begun before the timer. Nothing is retried or watched.
"""

import base64
import re
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from crc32c import crc32c

from benchmarks.floor import Floor, split
from benchmarks.polling_floor import signed_head
from benchmarks.row import Work
from benchmarks.venue import Venue
from tffs_s3.transport.signing import encode_query

_PART = "<Part><PartNumber>{}</PartNumber><ETag>{}</ETag><ChecksumCRC32C>{}</ChecksumCRC32C></Part>"


def prepared_upload(venue: Venue, name: str, data: memoryview, threads: int) -> Work:
    floor, address = Floor(venue, 1), urlsplit(venue.endpoint)
    tls = ssl.create_default_context(cafile=venue.ca_file) if address.scheme == "https" else None
    upload = floor.client.create_multipart_upload(
        Bucket=venue.bucket, Key=venue.key(name), ChecksumAlgorithm="CRC32C"
    )["UploadId"]
    bodies = [data[offset : offset + length] for offset, length in split(len(data))]
    own = threading.local()

    def connect() -> None:
        own.connection = socket.create_connection((address.hostname, address.port or 443))
        own.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            own.connection = tls.wrap_socket(own.connection, server_hostname=address.hostname)

    pool = ThreadPoolExecutor(threads, initializer=connect)

    def ask(method: str, body: bytes | memoryview, headers: dict[str, str], **query: int) -> str:
        connection: socket.socket = own.connection
        headers |= {"host": address.netloc, "content-length": str(len(body))}
        query_text = encode_query({"uploadId": upload, **query})
        connection.sendall(signed_head(venue, method, name, query_text, headers))
        connection.sendall(body)
        reply = connection.recv(1 << 14).decode()
        if not reply.startswith("HTTP/1.1 200"):
            raise OSError(f"The store answered {reply!r}")
        return reply

    def send_part(number: int, body: memoryview) -> str:
        checksum = _checksum(body)
        reply = ask("PUT", body, {"x-amz-checksum-crc32c": checksum}, partNumber=number)
        return _PART.format(number, re.findall(r"(?i)\netag: (\S+)", reply)[0], checksum)

    def work() -> None:
        listed = "".join(pool.map(send_part, range(1, len(bodies) + 1), bodies))
        document = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>"
        pool.submit(ask, "POST", document.encode(), {}).result()

    return work


def _checksum(body: memoryview) -> str:
    return base64.b64encode(crc32c(body).to_bytes(4, "big")).decode()
