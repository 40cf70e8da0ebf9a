"""GCS through gcsfs, against an emulator that has no conditions, pages or cancelled uploads.

A proxy answers for those as Google's documentation says. Nothing here shows that GCS agrees.
"""

import gzip
import json
import traceback
import uuid
from urllib.parse import parse_qs

import fsspec
import pytest
from gcp_storage_emulator.server import create_server
from gcsfs.credentials import GoogleCredentials
from gcsfs.retry import HttpError
from google.auth.exceptions import RefreshError, TransportError

import tffs
from tests.support import faults
from tests.support.buckets import free_port
from tests.support.filesystems import noise
from tests.support.hostile import HostileProxy
from tests.support.other_clouds import check_checkpoints, check_network_faults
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


def test_faults_of_the_network_are_retried(fs, url, proxy, monkeypatch):
    check_network_faults(fs, url, proxy, monkeypatch)


@pytest.mark.parametrize("error", [RefreshError("down"), TransportError("down")])
def test_a_failed_refresh_of_the_credentials_is_retried(fs, url, monkeypatch, error):
    errors = [error]

    def refresh(credentials, *arguments):
        if errors:
            raise HttpError({"code": 401, "message": "Invalid Credentials"}) from errors.pop()

    fs.write_bytes(url, b"old")
    monkeypatch.setattr(GoogleCredentials, "maybe_refresh", refresh)
    fs.write_bytes(url, b"new")
    assert (fs.read_bytes(url), fs.metrics()["retries"]) == (b"new", 1)


def test_a_read_is_one_conditional_request_for_the_stored_bytes(fs, url, proxy, monkeypatch):
    stored = gzip.compress(bytes(1000))
    generation = fs.write_bytes(url, stored).version.partition(":")[2]
    monkeypatch.setattr(fsspec.get_filesystem_class("gs"), "_cat_file", None)
    as_gcs = faults.alter(headers={"content-encoding": "gzip", "x-goog-generation": generation})
    proxy.script(as_gcs, on=lambda request: "alt=media" in request.target)
    assert fs.read_bytes(url) == stored
    assert f"ifGenerationMatch={generation}" in proxy.requests[-1].target


def test_an_append_and_a_copy_keep_the_metadata_and_the_key(fs, url, proxy):
    def describe(exchange):
        reply = exchange.forward()
        reply.body = json.dumps(json.loads(reply.body) | described).encode()
        exchange.send(reply)

    described = {
        "contentType": "a/b",
        "metadata": {"m": "1"},
        "kmsKeyName": "k/cryptoKeyVersions/1",
    }
    fs.write_bytes(url, b"old")
    proxy.script(describe, on=lambda it: it.target.endswith(url.rpartition("/")[2]), times=None)
    fs.open(url, "ab").close()
    fs.copy(url, f"{url}2")
    for start in [each for each in proxy.requests if b'"name"' in each.body[:9]][1:]:
        sent = json.loads(start.body)
        assert (sent["contentType"], sent["metadata"]["m"]) == ("a/b", "1")
        assert parse_qs(start.target)["kmsKeyName"] == ["k"]


def test_what_is_under_a_kms_key_stays_out_of_a_shared_cache(make_fs, fs, url, proxy, tmp_path):
    def add_key(exchange):
        reply = exchange.forward()
        reply.body = json.dumps(json.loads(reply.body) | {"kmsKeyName": "k"}).encode()
        exchange.send(reply)

    sharing = make_fs(options=fs._core.settings.options, shared_cache=tmp_path)
    fs.write_bytes(f"{url}/a-secret", b"abc")
    proxy.script(add_key, on=lambda it: it.target.endswith("secret"), times=None)
    fs.write_bytes(f"{url}/plain", b"abc")
    assert list(sharing.read_many([f"{url}/plain", f"{url}/a-secret"])) == [b"abc"] * 2
    assert len(list(tmp_path.rglob("*.piece"))) == 1
