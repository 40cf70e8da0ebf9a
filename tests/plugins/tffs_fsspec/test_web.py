import errno
import gzip
import io
import pickle
import socket
import ssl
import subprocess
import sys
import threading

import aiohttp
import numpy as np
import pytest
import safetensors.numpy
import trustme

import tffs
from tests.support.filesystems import noise
from tests.support.web import WebServer
from tffs.core.store import RetryPolicy
from tffs_fsspec import FsspecPlugin

DATA = noise(300_000)

HABITS = {
    "ranges": {},
    "no ranges": {"ranges": False},
    "no etags": {"etags": False},
    "chunked ranges": {"sizes": False},
    "no ranges or sizes": {"ranges": False, "sizes": False},
    "bare": {"ranges": False, "sizes": False, "etags": False},
}


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


@pytest.fixture(params=HABITS)
def any_web(request, web):
    vars(web).update(HABITS[request.param])
    return web


@pytest.fixture
def fs(make_fs):
    return make_fs(block_size=4096)


@pytest.mark.parametrize("cache", [0, "8MiB"])
def test_every_read_gives_the_right_bytes(any_web, make_fs, cache):
    fs, url = make_fs(block_size=4096, memory_cache_size=cache), any_web.put("f", DATA)
    assert fs.read_bytes(url, 200_000, 10) == DATA[200_000:200_010]
    assert fs.read_ranges(url, [(299_990, 99), (5, 9000)]) == [DATA[299_990:], DATA[5:9005]]
    with fs.open(url, "rb") as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == DATA
    assert fs.stat(url).size == len(DATA)
    fs.invalidate()
    assert fs.read_bytes(url, 400_000, 5) == b""
    assert fs.read_bytes(any_web.put("empty", b"")) == b""
    assert not fs.exists(f"{any_web.url}/absent")


def test_a_small_file_costs_one_request_cold_and_none_warm(any_web, fs):
    url = any_web.put("f", b"small")
    assert fs.read_bytes(url) == fs.read_bytes(url) == b"small"
    assert len(any_web.requests) == fs.metrics()["requests"] == 1


def test_a_server_without_ranges_sends_a_file_once(web, make_fs):
    web.ranges = False
    fs, url = make_fs(block_size=4096, memory_cache_size=0), web.put("f", DATA)
    with fs.open(url, "rb") as file:
        for offset in (250_000, 10, 299_000, 100_000):
            file.seek(offset)
            assert file.read(100) == DATA[offset : offset + 100]
    assert len(web.requests) == 1


def test_a_change_of_the_same_size_shows_within_the_ttl(any_web, fs, clock):
    url = any_web.put("f", b"old")
    assert fs.read_bytes(url) == b"old"
    any_web.put("f", b"new")
    clock.tick(6)
    assert fs.read_bytes(url) == b"new"


@pytest.mark.parametrize("year", ["99999", "9" * 30, "soon"])
def test_a_date_that_makes_no_sense_is_ignored(web, fs, year):
    web.extra_headers["Last-Modified"] = f"Mon, 01 Jan {year} 00:00:00 GMT"
    url = web.put("f", b"abc")
    assert (fs.read_bytes(url), fs.stat(url).mtime_ns) == (b"abc", 0)


@pytest.mark.parametrize("mark", ["etag", "date", "size"])
def test_a_change_under_a_reader_is_an_error(web, fs, mark):
    web.etags = mark == "etag"
    if mark == "date":
        web.extra_headers["Last-Modified"] = "Mon, 01 Jan 2024 00:00:00 GMT"
    with fs.open(web.put("f", DATA), "rb") as file:
        assert file.read(1) == DATA[:1]
        web.put("f", noise(len(DATA) + (mark == "size"), seed=1))
        if mark == "date":
            assert fs.stat(file.name).mtime_ns == 1704067200 * 10**9
            web.extra_headers["Last-Modified"] = "Tue, 02 Jan 2024 00:00:00 GMT"
        file.seek(200_000)
        with pytest.raises(tffs.FileChangedError):
            file.read(1)


def test_a_signed_url_is_sent_as_it_is_and_through_redirects(web, fs):
    signed = web.put("f?Credential=a%2Fb%3Ac&Signature=x~%2B%3D", b"signed")
    assert fs.read_bytes(signed) == b"signed"
    assert fs.glob(signed) == [signed]
    web.before = lambda request: (
        request.path == "/moved" and request.answer(302, headers={"Location": signed})
    )
    assert fs.read_bytes(f"{web.url}/moved") == b"signed"
    web.put("a%20%C3%A9", b"quoted")
    assert fs.read_bytes(f"{web.url}/a \u00e9") == b"quoted"


def test_a_compressed_file_comes_as_it_is_stored(web, fs):
    web.extra_headers["Content-Encoding"] = "gzip"
    packed = gzip.compress(DATA)
    assert fs.read_bytes(web.put("f.gz", packed), 5000) == packed[5000:]


@pytest.mark.parametrize("states_size", [True, False])
def test_a_file_that_the_server_decompresses_comes_whole(web, fs, tmp_path, states_size):
    web.ranges, web.sizes = False, states_size
    web.extra_headers["x-goog-stored-content-length"] = "100"
    url = web.put("f", DATA)
    fs.copy(url, tmp_path / "f")
    assert fs.read_bytes(url) == fs.open(url, "rb").read() == (tmp_path / "f").read_bytes() == DATA


def test_a_reply_for_another_range_is_not_believed(web, fs):
    wrong = {"Content-Range": f"bytes 0-4095/{len(DATA)}"}
    web.before = lambda request: (
        "Range" in request.headers and request.answer(206, DATA[:4096], wrong)
    )
    assert fs.read_bytes(web.put("f", DATA), 8192, 10) == DATA[8192:8202]


def test_options_are_fsspec_storage_options(web, make_fs):
    options = {"headers": {"X-One": "1"}, "client_kwargs": {"headers": {"X-Two": "2"}}}
    fs = pickle.loads(pickle.dumps(make_fs(options={"http": options})))
    assert fs.read_bytes(web.put("f", b"x")) == b"x"
    [(_, headers)] = web.requests
    assert (headers["X-One"], headers["X-Two"]) == ("1", "2")
    with pytest.raises(ValueError, match="nonsense"):
        make_fs(options={"http": {"client_kwargs": {"nonsense": 1}}})


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": "Bearer hush"}},
        {"headers": {"X-Api-Key": "hush"}},
        {"client_kwargs": {"headers": {"PRIVATE-TOKEN": "hush"}}},
    ],
)
def test_credentials_reach_one_host_only(web, make_fs, options):
    fs = make_fs(options={"http": options})
    with WebServer() as other:
        url = other.put("f", b"public")
        web.before = lambda request: request.answer(302, headers={"Location": url})
        assert fs.read_bytes(f"{web.url}/moved") == b"public"
        with pytest.raises(PermissionError, match="name each host"):
            fs.read_bytes(url)
    assert ["hush" in str(headers) for _, headers in web.requests + other.requests] == [True, False]


def test_headers_can_be_given_for_each_host(web, make_fs):
    with WebServer() as other:
        headers = {web.url: {"X-Api-Key": "hush"}, "User-Agent": "mine"}
        fs = make_fs(options={"http": {"headers": headers}})
        assert fs.read_bytes(other.put("f", b"a")) + fs.read_bytes(web.put("f", b"b")) == b"ab"
    sent = [(each["X-Api-Key"], each["User-Agent"]) for _, each in web.requests + other.requests]
    assert sent == [("hush", "mine"), (None, "mine")]


@pytest.mark.parametrize(
    "error", [socket.gaierror(socket.EAI_NONAME, "No name"), OSError(errno.ENETUNREACH, "No route")]
)
def test_a_failed_lookup_or_route_is_retried(web, fs, monkeypatch, error):
    errors, real = [error], socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if errors:
            raise errors.pop()
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert fs.read_bytes(web.put("f", b"x").replace("127.0.0.1", "localhost")) == b"x"
    assert fs.metrics()["retries_connection"] == 1


def test_other_options_mean_another_store_and_show_no_secret():
    ids = [FsspecPlugin("ftp", {"password": word}).store_id() for word in ("hunter2", "other")]
    assert ids[0] != ids[1]
    assert "hunter2" not in ids[0]


@pytest.mark.parametrize("scheme", ["https", "ftp"])
def test_equal_objects_in_the_options_mean_the_same_store(scheme):
    options = [{"nested": dict(items)} for items in ([("a", 1), ("b", 2)], [("b", 2), ("a", 1)])]
    plugins = [FsspecPlugin(scheme, {**each, "key": object()}) for each in options]
    assert plugins[0].store_id() == plugins[1].store_id()


def test_an_object_that_may_be_the_store_is_known_by_what_it_holds():
    archives = [io.BytesIO(b"a"), io.BytesIO(b"a"), io.BytesIO(b"b"), threading.Lock()]
    ids = [FsspecPlugin("zip", {"fo": each}).store_id() for each in [*archives, threading.Lock()]]
    assert ids[0] == ids[1] and len(set(ids)) == 4
    archives[0].read()  # A forked child makes a new plugin, perhaps after such a change.
    assert [FsspecPlugin("zip", {"fo": each}).store_id() for each in archives] == ids[:4]


def test_urls_that_differ_only_in_their_query_are_different_files(web, fs):
    assert [fs.read_bytes(web.put(f"get?id={n}", n.encode())) for n in "12"] == [b"1", b"2"]


def test_https_checks_the_certificate(make_fs):
    authority, served, trusting = (
        trustme.CA(),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(served)
    authority.configure_trust(trusting)
    with WebServer(tls=served) as web:
        url = web.put("f", DATA)
        assert make_fs(options={"https": {"ssl": trusting}}).read_bytes(url) == DATA
        doubting = make_fs()
        with pytest.raises(ConnectionError, match="certificate"):
            doubting.exists(url)
        assert doubting.metrics()["retries"] == 0


@pytest.mark.parametrize(
    ("status", "kind"), [(401, PermissionError), (403, PermissionError), (400, OSError)]
)
def test_a_refusal_is_never_taken_for_a_missing_file(web, fs, status, kind):
    web.before = lambda request: request.answer(status)
    with pytest.raises(kind, match=f"HTTP {status}") as caught:
        fs.exists(f"{web.url}/f")
    assert (type(caught.value), caught.value.filename) == (kind, f"{web.url}/f")
    assert len(web.requests) == 1


def test_a_refused_connection_and_a_bad_url_name_the_path(fs):
    url = "http://127.0.0.1:1/f"
    with pytest.raises(ConnectionRefusedError, match=url):
        fs.exists(url)
    with pytest.raises(OSError, match="http:///f"):
        fs.exists("http:///f")


def test_busy_replies_and_broken_bodies_are_retried(any_web, fs):
    statuses = [503, 429]
    any_web.before = lambda request: statuses and request.answer(statuses.pop())
    assert fs.read_bytes(any_web.put("small", b"x")) == b"x"
    any_web.cut_after = [1000, 100_000]
    assert fs.read_bytes(any_web.put("f", DATA), 5000) == DATA[5000:]
    assert fs.metrics()["retries"] >= 3


@pytest.mark.parametrize("stall", ["headers", "body"])
def test_a_silent_server_is_given_up(web, make_fs, stall):
    def go_silent(request):
        if stall == "body":
            request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        return web.ended.wait()

    web.before = go_silent
    fs = make_fs(retry=RetryPolicy(tries=1, first_timeout=0.1))
    with pytest.raises(TimeoutError, match="/f"):
        fs.read_bytes(f"{web.url}/f")


def test_a_timeout_in_the_options_is_retried_and_names_the_path(web, make_fs):
    web.before = lambda request: web.ended.wait()
    fs = make_fs(options={"http": {"timeout": aiohttp.ClientTimeout(total=0.01)}})
    with pytest.raises(TimeoutError, match="/f"):
        fs.read_bytes(f"{web.url}/f")
    assert fs.metrics()["retries"]


def test_a_blocked_download_can_be_interrupted(web):
    def go_silent(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        return web.ended.wait()

    web.before = go_silent
    plugin = FsspecPlugin("http", {})
    download = plugin.read(f"{web.url}/f", 0, 9, None)
    threading.Timer(0.01, download.interrupt).start()
    with pytest.raises(InterruptedError):
        download.readinto(memoryview(bytearray(9)))
    plugin.close()


def test_nothing_can_be_changed_or_listed(web, fs, tmp_path):
    url = web.put("f", DATA)
    for change in (
        lambda: fs.open(url, "w"),
        lambda: fs.open(url, "a"),
        lambda: fs.remove(url),
        lambda: fs.makedirs(f"{web.url}/d"),
        lambda: fs.rename(url, tmp_path / "f"),
    ):
        with pytest.raises(tffs.UnsupportedError, match="read-only"):
            change()
    with pytest.raises(tffs.UnsupportedError, match="no listings"):
        fs.listdir(web.url)
    fs.copy(url, tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == DATA


FORKING = """
import os, sys, tffs
fs = tffs.FileSystem(block_size=4096)
file = fs.open(sys.argv[1], "rb")
def read(offset):
    file.seek(offset)
    print(file.read(4).hex(), flush=True)
read(0)
if os.fork() == 0:
    read(100_000)
    sys.exit()  # With every exit handler, unlike a child of multiprocessing.
assert os.wait()[1] == 0
read(200_000)
assert fs.metrics()["retries"] == 0
"""


@pytest.mark.parametrize("ranges", [True, False])
def test_a_forked_child_reads_on_and_leaves_its_parent_unharmed(web, ranges):
    web.ranges = ranges
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    result = subprocess.run([*command, web.put("f", DATA)], capture_output=True, text=True)
    assert result.stderr == ""
    assert result.stdout.split() == [DATA[at : at + 4].hex() for at in (0, 100_000, 200_000)]


def test_loaders_take_urls_with_queries(any_web, make_fs, tmp_path):
    fs = make_fs(block_size=4096, disk_cache_dir=tmp_path / "cache")
    weights = np.arange(50_000, dtype=np.float32)
    url = any_web.put("model.safetensors?download=true", safetensors.numpy.save({"w": weights}))
    np.testing.assert_array_equal(tffs.load_tensors(url, fs=fs)["w"], weights)
    url = any_web.put("lines.txt.gz?signature=1", gzip.compress(b"one\ntwo\n"))
    assert list(tffs.datasets.LineDataset(url, fs=fs)) == ["one", "two"]


def test_more_requests_may_be_open_than_aiohttp_allows_by_default(web, make_fs):
    together = threading.Barrier(110, timeout=15)
    web.before = lambda handler: together.wait() is None
    urls = [web.put(str(number), b"x") for number in range(110)]
    assert list(make_fs(max_connections=110).read_many(urls)) == [b"x"] * 110
