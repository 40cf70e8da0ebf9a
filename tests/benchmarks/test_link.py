"""The proxy carries HTTP unchanged, counts it exactly, and draws delays as its shape says."""

import http.client
import random
import socket
import threading
from contextlib import closing
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.link import SHAPES, Shape, Traffic, proxy_link
from benchmarks.proxy import draw

LARGE = random.Random(0).randbytes(3_000_001)


class Handler(BaseHTTPRequestHandler):
    """GET serves LARGE, and PUT echoes its body."""

    protocol_version = "HTTP/1.1"

    def do_HEAD(self):
        self.send_head(200, "Content-Length", len(LARGE))

    def do_GET(self):
        if self.path == "/unchanged":
            self.send_head(304, "Content-Length", len(LARGE))
        elif self.path == "/chunked":
            self.send_head(200, "Transfer-Encoding", "chunked")
            for chunk in (LARGE[:5], LARGE[5:]):
                self.wfile.write(b"%x;note=1\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\nchecksum: none\r\n\r\n")
        elif self.path == "/until-close":
            self.send_head(200, "Connection", "close")
            self.wfile.write(LARGE)
        else:
            self.do_HEAD()
            self.wfile.write(LARGE)

    def do_PUT(self):
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        self.send_head(200, "Content-Length", len(body))
        self.wfile.write(body)

    def send_head(self, status, header, value):
        self.send_response_only(status)
        self.send_header(header, str(value))
        self.end_headers()


@pytest.fixture(scope="module", params=[True, False], ids=["splice", "copy"])
def link(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with proxy_link(server.server_port, Shape(((0, 0), (1, 0))), splice=request.param) as link:
            yield link
        server.shutdown()


@pytest.fixture
def fetch(link):
    """Makes requests on one connection, and returns each one's body and traffic."""
    with closing(http.client.HTTPConnection("127.0.0.1", link.port, timeout=10)) as connection:

        def fetch(method, path="/", body=None):
            before = link.traffic()
            connection.request(method, path, body)
            return connection.getresponse().read(), link.traffic() - before

        yield fetch


@pytest.mark.parametrize("path", ["/", "/chunked", "/until-close"])
def test_a_download_counts_its_body_however_it_is_framed(fetch, path):
    for _ in range(2):
        assert fetch("GET", path) == (LARGE, Traffic(1, len(LARGE), 0))


@pytest.mark.parametrize("body", [LARGE, [LARGE[:5], LARGE[5:]]], ids=["sized", "chunked"])
def test_an_upload_counts_its_body_however_it_is_framed(fetch, body):
    for _ in range(2):
        assert fetch("PUT", body=body) == (LARGE, Traffic(1, len(LARGE), len(LARGE)))


@pytest.mark.parametrize(("method", "path"), [("HEAD", "/"), ("GET", "/unchanged")])
def test_a_length_without_a_body_does_not_swallow_the_next_reply(fetch, method, path):
    assert fetch(method, path) == (b"", Traffic(1, 0, 0))
    assert fetch("GET") == (LARGE, Traffic(1, len(LARGE), 0))


def test_expect_continue_is_answered_before_the_body_and_counts_once(link):
    before = link.traffic()
    with socket.create_connection(("127.0.0.1", link.port), timeout=10) as client:
        client.sendall(b"PUT / HTTP/1.1\r\nContent-Length: 5\r\nExpect: 100-continue\r\n\r\n")
        assert client.recv(1024) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"hello")
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert reply.read() == b"hello"
    assert link.traffic() - before == Traffic(1, 5, 5)


def draws(name):
    chance, shape = random.Random(0), asdict(SHAPES[name])
    return [draw(shape, chance) for _ in range(20_000)]


def test_the_distant_link_treats_all_requests_alike():
    assert set(draws("distant")) == {(0.025, 90e6)}


def test_the_tail_link_has_the_measured_percentiles():
    delays = sorted(delay for delay, _ in draws("tail"))
    percentiles = [delays[len(delays) * share // 100] for share in (50, 90, 99)]
    assert percentiles == pytest.approx([0.026, 0.040, 0.100], rel=0.06)


def test_the_rough_link_has_its_shares_of_late_and_slow_requests():
    drawn = draws("rough")
    assert sum(delay > 1 for delay, _ in drawn) / len(drawn) == pytest.approx(0.02, rel=0.15)
    assert sum(rate == 6e6 for _, rate in drawn) / len(drawn) == pytest.approx(0.03, rel=0.15)
