"""A proxy on loopback, in front of moto or MinIO, that misbehaves on request.

    with HostileProxy(bucket.server, tls=True) as proxy:
        proxy.script(faults.refuse(503, "SlowDown"), on="GetObject", times=2)
        fs = make_fs(options=proxy.options())

`proxy.randomize(seed, rate)` injects faults that a client must survive. A test that forks, or
counts its own threads and sockets, takes `random_proxy`, which does so in another process.
"""

import contextlib
import http.client
import json
import math
import random
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import trustme
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support import faults
from tests.support.faults import Response

_HOP_BY_HOP = ("connection", "expect", "keep-alive", "transfer-encoding")


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # With lower-case names.
    body: bytes

    @property
    def operation(self):
        """S3's name for it, such as "GetObject"."""
        query = parse_qs(self.target.partition("?")[2], keep_blank_values=True)
        copies = "x-amz-copy-source" in self.headers
        if "uploadId" in query:
            return {
                "PUT": "UploadPartCopy" if copies else "UploadPart",
                "POST": "CompleteMultipartUpload",
            }.get(self.method, "AbortMultipartUpload")
        if "tagging" in query:
            return "GetObjectTagging"
        if "list-type" in query:
            return "ListObjectsV2"
        if self.method == "POST":
            return "DeleteObjects" if "delete" in query else "CreateMultipartUpload"
        return "CopyObject" if copies else f"{self.method.title()}Object"


class Exchange:
    """One request, and the means to answer it. A fault is a function that takes one of these."""

    def __init__(self, request, connection, upstream, options):
        self.request = request
        self.write = connection.sendall
        self._connection = connection
        self._upstream = upstream
        self._options = options

    def forward(self, *, changing=None):
        """The real server's response. `changing` sets headers, or drops those set to None."""
        request = self.request
        headers = {k: v for k, v in request.headers.items() if k not in _HOP_BY_HOP}
        if changing:
            headers = self._signed({k: v for k, v in (headers | changing).items() if v is not None})
        self._upstream.request(request.method, request.target, request.body or None, headers)
        reply = self._upstream.getresponse()
        headers = {k.lower(): v for k, v in reply.getheaders() if k.lower() not in _HOP_BY_HOP}
        return Response(reply.status, headers, reply.read())

    def head_of(self, response):
        headers = dict(response.headers)
        if self.request.method != "HEAD" and "transfer-encoding" not in headers:
            headers["content-length"] = len(response.body)
        lines = [f"HTTP/1.1 {response.status} S3", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode("latin-1")

    def send(self, response):
        self.write(self.head_of(response) + (response.body * (self.request.method != "HEAD")))

    def hang(self):
        """Say nothing more until the client gives up."""
        while self._connection.recv(1 << 16):
            pass
        self.drop()

    def drop(self):
        raise ConnectionAbortedError

    def _signed(self, headers):
        options = self._options
        url = f"http://{headers['host']}{self.request.target}"
        request = AWSRequest(self.request.method, url, headers, self.request.body)
        keys = Credentials(options["aws_access_key_id"], options["aws_secret_access_key"])
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
        return dict(request.headers)


class HostileProxy:
    """`server` has the `options` that reach the real store. `names` go into the certificate."""

    def __init__(self, server, *, tls=False, names=("127.0.0.1",)):
        self._upstream_options = server if isinstance(server, dict) else server.options
        self._lock = threading.Lock()
        self._open = set()
        self._folder = tempfile.TemporaryDirectory(prefix="tffs-proxy-")
        self._tls = self.ca_file = None
        if tls:
            authority = trustme.CA()
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(*names).configure_cert(self._tls)
            self.ca_file = f"{self._folder.name}/ca.pem"
            authority.cert_pem.write_to_path(self.ca_file)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._closed = False
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._closed = True
        with contextlib.suppress(ConnectionError):  # A client's connection may have woken it.
            socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes `accept`.
        self.close_connections()
        self._folder.cleanup()

    def options(self, **more):
        """The `options` of a FileSystem that goes through this proxy."""
        mine = {"endpoint_url": self.endpoint, "verify": self.ca_file}
        return {"s3": {**self._upstream_options, **mine, **more}}

    def reset(self):
        self.requests = []
        self.connections = 0
        self.injected = 0
        self._rules = []
        self._random = None

    def script(self, fault, *, on=None, times=1):
        """Answer the next `times` requests with `fault`; None is for good.

        `on` narrows it to an operation's name, or by a function of the request.
        """
        matches = on if callable(on) else lambda request: on in (None, request.operation)
        self._rules.append([matches, fault, math.inf if times is None else times])

    def randomize(self, seed, rate, *, stalls=True):
        """Give a share `rate` of requests a fault that a retry cures, and record no requests."""
        self._random = (random.Random(seed), rate, stalls)

    def seen(self, operation):
        return [request for request in self.requests if request.operation == operation]

    def close_connections(self):
        for connection in self._open.copy():
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _fault_for(self, request):
        with self._lock:
            if self._random is None:
                self.requests.append(request)
            for rule in self._rules:
                if rule[2] and rule[0](request):
                    rule[2] -= 1
                    self.injected += 1
                    return rule[1]
            if self._random is not None:
                chance, rate, stalls = self._random
                if chance.random() < rate:
                    self.injected += 1
                    return faults.curable(chance, request, stalls=stalls)
        return faults.none

    def _accept(self):
        with self._listener:
            while not self._closed:
                connection, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        upstream = self._new_upstream()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._open.add(connection)
            with connection.makefile("rb") as reader:
                while request := _read_request(reader, connection):
                    exchange = Exchange(request, connection, upstream, self._upstream_options)
                    self._fault_for(request)(exchange)
        except (OSError, http.client.HTTPException):
            pass  # A fault dropped the connection, or one of the two sides went away.
        finally:
            self._open.discard(connection)
            connection.close()
            upstream.close()

    def _new_upstream(self):
        url = urlsplit(self._upstream_options["endpoint_url"])
        if url.scheme == "http":
            return http.client.HTTPConnection(url.netloc, timeout=60)
        context = ssl.create_default_context(cafile=self._upstream_options["verify"])
        return http.client.HTTPSConnection(url.netloc, timeout=60, context=context)


def _read_request(reader, connection):
    words = reader.readline().decode("latin-1").split()
    if len(words) != 3:
        return None
    headers = {k.lower(): v for k, v in http.client.parse_headers(reader).items()}
    if "expect" in headers:
        connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    length = int(headers.get("content-length", 0))
    body = reader.read(length)
    return Request(words[0], words[1], headers, body) if len(body) == length else None


@contextlib.contextmanager
def random_proxy(server, *, seed, rate, tls=False, stalls=True):
    """Yields the `options` that reach `server` through random faults, from another process.

    Each stall costs the client one timeout, which is 5 s under the default policy.
    """
    command = [sys.executable, "-m", "tests.support.hostile"]
    command.append(json.dumps([server.options, seed, rate, tls, stalls]))
    root = Path(__file__).resolve().parents[2]
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            yield json.loads(child.stdout.readline())
        finally:
            child.stdin.write(b"stop\n")  # Not just EOF: a forked child may hold the pipe open.


def _main():
    options, seed, rate, tls, stalls = json.loads(sys.argv[1])
    with HostileProxy(options, tls=tls) as proxy:
        proxy.randomize(seed, rate, stalls=stalls)
        print(json.dumps(proxy.options()), flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    _main()
