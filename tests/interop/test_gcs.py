"""GCS through gcsfs, against an emulator that has no conditions, pages or cancelled uploads.

A proxy answers for those as Google's documentation says. Nothing here shows that GCS agrees.
"""

import traceback
import uuid
from urllib.parse import parse_qs

import pytest
from gcp_storage_emulator.server import create_server

import tffs
from tests.support import faults
from tests.support.buckets import free_port
from tests.support.filesystems import noise
from tests.support.hostile import HostileProxy
from tests.support.other_clouds import check_checkpoints
from tffs_fsspec.cloud import gcs

CHUNK = 256 << 10
LARGE = noise(2 * CHUNK + 5)


@pytest.fixture(scope="module")
def endpoint():
    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="box")
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def proxy(endpoint):
    with HostileProxy({"endpoint_url": endpoint}) as proxy:
        proxy.script(faults.answer(499), on=cancels, times=None)
        yield proxy


@pytest.fixture
def fs(make_fs, proxy, monkeypatch):
    monkeypatch.setattr(gcs, "_CHUNK_BYTES", CHUNK)
    options = {"gs": {"token": "anon", "project": "fake", "endpoint_url": proxy.endpoint}}
    return make_fs(options=options, memory_cache_size=0, stat_ttl=0)


@pytest.fixture
def url():
    return f"gs://box/{uuid.uuid4().hex}"


def cancels(request):
    return request.method == "DELETE" and "upload_id" in request.target


def publishes(request):
    return not request.headers.get("content-range", "*").endswith("*")


def test_checkpoints_work(fs, url):
    check_checkpoints(fs, url)


@pytest.mark.parametrize("size", [0, 5, CHUNK, 2 * CHUNK, 2 * CHUNK + 5])
def test_only_the_last_request_states_the_size(fs, url, proxy, size):
    with fs.open(url, "wb") as file:
        file.write(LARGE[:size])
    chunks = [request for request in proxy.requests if "content-range" in request.headers]
    assert [len(each.body) for each in chunks[:-1]] == [CHUNK] * (len(chunks) - 1)
    assert list(filter(publishes, chunks)) == chunks[-1:]
    assert fs.read_bytes(url) == LARGE[:size]


def test_the_rest_of_a_chunk_that_was_stored_in_part_is_sent_again(fs, url, proxy):
    def store_a_part(exchange):
        request = exchange.request
        request.body = request.body[:100]
        request.headers |= {"content-range": "bytes 0-99/*", "content-length": "100"}
        faults.none(exchange)

    proxy.script(store_a_part, on=lambda request: "content-range" in request.headers)
    fs.write_bytes(url, LARGE)
    assert fs.read_bytes(url) == LARGE


def test_a_failed_write_is_cancelled(fs, url, proxy, caplog):
    fs.write_bytes(url, b"old")
    with pytest.raises(ZeroDivisionError), fs.open(url, "wb") as file:
        file.write(LARGE)
        raise ZeroDivisionError
    assert sum(map(cancels, proxy.requests)) == 1
    assert (fs.read_bytes(url), caplog.text) == (b"old", "")


def test_conditions_are_sent_as_generations(fs, url, proxy):
    first = fs.write_bytes(url, b"first", overwrite=False)
    proxy.script(faults.answer(412), on=publishes, times=2)
    with pytest.raises(tffs.FileChangedError, match=url):
        fs.write_bytes(url, b"second", if_version=first.version)
    with pytest.raises(FileExistsError, match=url):
        fs.write_bytes(url, LARGE, overwrite=False)
    starts = [each for each in proxy.requests if b'"name"' in each.body[:9]]
    sent = [parse_qs(each.target)["ifGenerationMatch"] for each in starts]
    assert sent == [["0"], [first.version.removeprefix("5:")], ["0"]]


def test_a_change_during_a_read_is_noticed(fs, url, proxy):
    fs.write_bytes(url, b"old")

    def write_first(exchange):
        fs.write_bytes(url, b"new")
        faults.none(exchange)

    proxy.script(write_first, on=lambda request: "alt=media" in request.target)
    assert fs.read_bytes(url) == b"new"
    assert sum("alt=media" in request.target for request in proxy.requests) == 2


def test_directories_and_buckets_are_listed(fs, url):
    fs.makedirs(f"{url}/empty")
    fs.write_bytes(f"{url}/d/a?b", b"")
    assert next(fs.walk(url)) == (url, ["d", "empty"], [])
    assert (fs.listdir(url), fs.listdir(f"{url}/d")) == (["d", "empty"], ["a?b"])
    assert fs.listdir("gs://") == ["box"]
    fs.rmtree(url)
    assert not fs.exists(url)


def test_a_denial_is_a_permission_error(fs, url, proxy):
    proxy.script(faults.answer(403, b'{"error": {"message": "No access"}}'), times=None)
    for call in (fs.exists, fs.listdir, lambda path: fs.write_bytes(path, b"")):
        with pytest.raises(PermissionError, match=f"No access.*{url}"):
            call(url)


def test_a_url_with_three_slashes_is_read(fs, url):
    fs.write_bytes(url, b"data")
    assert fs.read_bytes(url.replace("://", ":///")) == b"data"


@pytest.mark.parametrize("status", [400, 403, 404])
def test_no_error_shows_the_address_of_an_upload(fs, url, proxy, status):
    """Whoever has it can write the file."""
    proxy.script(faults.answer(status, b'{"error": "invalid"}'), on=publishes, times=None)
    with pytest.raises(OSError, match=url) as caught:
        fs.write_bytes(url, b"data")
    assert "upload_id=" not in "".join(traceback.format_exception(caught.value))
