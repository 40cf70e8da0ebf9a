"""An HTTP server on loopback, with the habits of real ones to switch on."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WebServer(ThreadingHTTPServer):
    """Serves `files` by path and query. It has no HEAD.

    `before(handler)` may answer a request itself, and then returns true.
    """

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []  # (target, headers)
        self.ranges = self.sizes = self.etags = True
        self.extra_headers = {}
        self.cut_after = []  # For the next replies: how much of the body to send.
        self.before = lambda handler: False
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def put(self, name, data):
        self.files[f"/{name}"] = data
        return f"{self.url}/{name}"

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):  # A client may hang up.
            super().handle_error(request, address)

    def __exit__(self, *exception):
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        if server.before(self):
            return
        data = server.files.get(self.path)
        if data is None:
            self.answer(404)
            return
        headers = dict(server.extra_headers)
        if server.etags:
            headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if not (server.ranges and "Range" in self.headers):
            self.answer(200, data, headers)
            return
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1]
        if body:
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
            self.answer(206, body, headers)
        else:
            self.answer(416, b"", {"Content-Range": f"bytes */{len(data)}"})

    def answer(self, status, body=b"", headers=()):
        server = self.server
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if server.sizes:
            self.send_header("Content-Length", str(len(body)))
        else:
            self.send_header("Transfer-Encoding", "chunked")
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.end_headers()
        if server.cut_after:
            body, self.close_connection = body[: server.cut_after.pop(0)], True
        self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass
