"""Azure through adlfs, against Azurite."""

import asyncio
import errno
import gc
import gzip
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from adlfs import AzureBlobFileSystem
from azure.core.exceptions import ClientAuthenticationError
from azure.storage.blob import BlobServiceClient, ContentSettings
from fsspec.asyn import get_loop, sync

import tffs
from tests.support import faults
from tests.support.azurite import ACCOUNT, azurite, connection_string
from tests.support.filesystems import noise
from tests.support.hostile import HostileProxy
from tests.support.other_clouds import check_checkpoints, check_network_faults
from tests.support.programs import output_of
from tffs.testing import ConformanceSuite
from tffs_fsspec.cloud import azure, backend

BLOCK = 64 << 10
SMALL, LARGE = b"small", noise(3 * BLOCK + 5)
either_size = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture(scope="module")
def endpoint():
    with azurite() as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def container(endpoint):
    with BlobServiceClient.from_connection_string(connection_string(endpoint)) as service:
        yield service.create_container("box")


@pytest.fixture
def top():
    return uuid.uuid4().hex


@pytest.fixture
def url(container, top):
    return f"az://box/{top}"


@pytest.fixture
def proxy(endpoint):
    with HostileProxy({"endpoint_url": endpoint}) as proxy:
        yield proxy


@pytest.fixture
def fs(make_fs, proxy, monkeypatch):
    monkeypatch.setattr(azure, "_FIRST_BLOCK_BYTES", BLOCK)
    return make_fs(options=options_for(proxy.endpoint), memory_cache_size=0, stat_ttl=0)


def options_for(endpoint, scheme="az", **arguments):
    return {scheme: {"connection_string": connection_string(endpoint, **arguments)}}


def refuse(status, code):
    return faults.refuse(status, code, headers={"x-ms-error-code": code})


def publishes(request):
    return request.method == "PUT" and "blockid=" not in request.target


class TestAzure(ConformanceSuite):
    @pytest.fixture
    def root(self, url):
        return url

    @pytest.fixture
    def options(self, endpoint):
        return options_for(endpoint)


@pytest.mark.parametrize("other", ["abfs://box", "az://box@devstoreaccount1.dfs.core.windows.net"])
def test_sync_finds_nested_paths_under_another_spelling(make_fs, endpoint, url, other):
    fs = make_fs(options=options_for(endpoint) | options_for(endpoint, "abfs"))
    fs.write_bytes(f"{url}/sub/a", b"1")
    alias = url.replace("az://box", other)
    with pytest.raises(OSError, match="holds the source"):
        fs.sync(f"{url}/sub", alias, delete=True)
    with pytest.raises(OSError, match="lies inside it"):
        fs.sync(alias, f"{url}/sub", delete=True)
    fs.sync(f"{url}/sub", f"{alias}/copy/sub")
    assert fs.sync(f"{url}/sub", f"{alias}/copy", delete=True).deleted == [f"{alias}/copy/sub/a"]


def test_checkpoints_work(fs, url):
    check_checkpoints(fs, url)


def test_a_file_that_is_dropped_or_fails_publishes_nothing(fs, url, proxy):
    fs.write_bytes(f"{url}/old", SMALL)
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError), fs.open(f"{url}/{name}", "wb") as file:
            file.write(LARGE)
            raise ZeroDivisionError
        fs.open(f"{url}/{name}", "wb").write(LARGE)
    gc.collect()
    assert fs.listdir(url) == ["old"]
    assert fs.read_bytes(f"{url}/old") == SMALL
    assert sum(map(publishes, proxy.requests)) == 1


def test_two_writers_of_one_name_do_not_mix_their_blocks(fs, url, proxy):
    rival = LARGE[::-1]

    def let_the_rival_finish(exchange):
        fs.write_bytes(url, rival)
        faults.none(exchange)

    proxy.script(let_the_rival_finish, on=publishes)
    with pytest.raises(tffs.FileChangedError, match="again"), fs.open(url, "wb") as file:
        file.write(LARGE)
    assert fs.read_bytes(url) == rival
    proxy.script(let_the_rival_finish, on=publishes)
    fs.write_bytes(url, LARGE)  # It has the bytes, so it starts again.
    assert fs.read_bytes(url) == LARGE


@either_size
def test_a_conditional_write_whose_reply_is_lost_succeeds_once(fs, url, proxy, data):
    proxy.script(faults.lose_reply, on=publishes, times=2)
    first = fs.write_bytes(url, data, overwrite=False)
    proxy.reset()
    proxy.script(faults.lose_reply, on=publishes, times=2)
    second = fs.write_bytes(url, data[::-1], if_version=first.version)
    assert (fs.read_bytes(url), fs.stat(url)) == (data[::-1], second)


@either_size
def test_azure_itself_judges_the_version(fs, url, proxy, container, top, data):
    def write_first(exchange):
        container.upload_blob(top, b"rival", overwrite=True)
        faults.none(exchange)

    version = fs.write_bytes(url, b"first").version
    proxy.script(write_first, on=publishes)
    for required in (version, "", "5:*"):
        with pytest.raises(tffs.FileChangedError, match=url):
            fs.write_bytes(url, data, if_version=required)
    assert fs.read_bytes(url) == b"rival"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(refuse(503, "ServerBusy"), "throttled"), (faults.drop, "connection")],
    ids=["busy", "dropped"],
)
def test_tffs_does_the_retrying(fs, url, proxy, fault, cause):
    for method in ("PUT", "HEAD", "GET", "DELETE"):
        proxy.script(fault, on=lambda request, method=method: request.method == method, times=2)
    fs.write_bytes(url, LARGE)
    assert fs.read_bytes(url) == LARGE
    fs.remove(url)
    assert not fs.exists(url)
    assert proxy.injected == 8
    assert fs.metrics()[f"retries_{cause}"]


def test_refusals_name_the_path_and_the_cause(fs, make_fs, endpoint, url):
    stranger = make_fs(options=options_for(endpoint, key="d3Jvbmc="))
    for call in (stranger.exists, stranger.listdir, lambda path: stranger.write_bytes(path, b"")):
        with pytest.raises(PermissionError, match=f"403.*{url}"):
            call(url)
    with pytest.raises(FileNotFoundError, match=r"ContainerNotFound.*az://absent/f"):
        fs.write_bytes("az://absent/f", b"")
    for name in ("a/../b", "./a", "a\\b"):
        with pytest.raises(OSError, match="for another name") as caught:
            fs.write_bytes(f"{url}/{name}", b"")
        assert caught.value.errno == errno.EINVAL
    with pytest.raises(tffs.UnsupportedError, match="names a version"):
        fs.write_bytes(f"{url}?versionid=1", b"")
    assert not fs.exists(url)


@pytest.mark.parametrize("fault", ["bad reply", "no connection"])
def test_no_error_shows_a_signature(make_fs, proxy, url, fault):
    proxy.script(faults.answer(200, headers={"not a name": ""}), times=None)
    token = "sv=2020-01-01&sig=secret"
    given = {"connection_string": f"BlobEndpoint={proxy.endpoint}/a;SharedAccessSignature={token}"}
    if fault == "no connection":
        given["connection_timeout"] = 1e-9
    fs = make_fs(options={"az": given})
    with pytest.raises(OSError, match=url) as caught:
        fs.stat(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))
    assert fault == "bad reply" or fs.metrics()["retries"]


def test_the_executor_of_fsspecs_loop_stays_the_programs_own(fs, url):
    get_loop().set_default_executor(ThreadPoolExecutor(thread_name_prefix="own"))
    fs.write_bytes(url, SMALL)
    assert sync(get_loop(), asyncio.to_thread, threading.current_thread).name.startswith("own")


def test_a_url_that_lost_its_container_changes_nothing(fs, url, top):
    fs.write_bytes(f"{url}/f", SMALL)
    assert fs.read_bytes(f"az:///box/{top}/f") == SMALL
    with pytest.raises(tffs.UnsupportedError, match="no bucket"):
        fs.rmtree(f"az:///box/{top}")
    assert fs.exists(f"{url}/f")


def test_a_subclass_of_the_backend_is_read_through_its_own_methods(fs, make_fs, endpoint, url, top):
    class Rooted(AzureBlobFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("rooted://", f"box/{top}/"))

    fsspec.register_implementation("rooted", Rooted, clobber=True)
    fs.write_bytes(f"{url}/f", SMALL)
    rooted = make_fs(options=options_for(endpoint, "rooted"))
    assert rooted.read_bytes("rooted://f") == SMALL
    with pytest.raises(tffs.UnsupportedError, match="read-only"):
        rooted.remove("rooted://f")


def test_a_delete_whose_reply_is_lost_succeeds(fs, url, proxy):
    fs.write_bytes(f"{url}/a", SMALL)
    proxy.script(faults.lose_reply, on=lambda request: request.method == "DELETE")
    fs.rename(f"{url}/a", f"{url}/b")
    proxy.script(faults.lose_reply, on=lambda request: request.method == "DELETE")
    fs.remove(f"{url}/b")
    assert proxy.injected == 2 and not fs.exists(url)


def test_a_listing_has_many_pages(fs, url, monkeypatch):
    monkeypatch.setattr(backend, "_PAGE_SIZE", 2)
    names = ["a", "b/c", "b/d", "e", "f"]
    for name in names:
        fs.write_bytes(f"{url}/{name}", b"")
    fs.makedirs(f"{url}/g")
    assert fs.listdir(url) == ["a", "b", "e", "f", "g"]
    assert fs.glob(f"{url}/**/[a-f]") == [f"{url}/{name}" for name in sorted([*names, "b"])]


def test_the_directories_of_other_tools_are_listed_and_removed(fs, url, container, top):
    container.upload_blob(f"{top}/slash/", b"")
    container.upload_blob(f"{top}/adlfs", b"", metadata={"is_directory": "true"})
    container.upload_blob(f"{top}/hadoop", b"", metadata={"Hdi_isfolder": "true"})
    container.upload_blob(f"{top}/hadoop/f", b"")
    assert next(fs.walk(url)) == (url, ["adlfs", "hadoop", "slash"], [])
    assert fs.glob(f"{url}/h*") == [f"{url}/hadoop"]
    fs.rmtree(url)
    assert not list(container.list_blobs(top))


def test_a_tree_of_real_directories_is_removed(fs, url, proxy, container, top):
    """Azurite has no hierarchical namespace, so the proxy refuses as one would."""

    def refuse_unless_empty(exchange):
        key = exchange.request.target.removeprefix(f"/{ACCOUNT}/box/")
        holds_more = list(container.list_blobs(f"{key}/"))
        (refuse(409, "DirectoryIsNotEmpty") if holds_more else faults.none)(exchange)

    for inside in ("", "/a", "/a/b", "/a/b/c"):
        container.upload_blob(top + inside, b"", metadata={"hdi_isfolder": "true"})
    fs.write_bytes(f"{url}/a/b/c/f", b"")
    proxy.script(refuse_unless_empty, on="DeleteObject", times=None)
    fs.rmtree(url)
    assert not list(container.list_blobs(top))


def test_a_content_encoding_is_not_undone(fs, url, container, top):
    stored = gzip.compress(bytes(1000))
    container.upload_blob(top, stored, content_settings=ContentSettings(content_encoding="gzip"))
    assert fs.read_bytes(url) == stored


def test_a_url_may_name_its_account(fs, make_fs, endpoint, url, top):
    other = make_fs(options=options_for(endpoint, "abfss"))  # The connection string wins.
    other.write_bytes(f"abfss://box@{ACCOUNT}.dfs.core.windows.net/{top}/a #1", SMALL)
    assert fs.read_bytes(f"{url}/a #1") == SMALL


def test_containers_are_listed_but_not_emptied_all_at_once(fs, url):
    fs.write_bytes(url, SMALL)
    assert fs.listdir("az://") == ["box"]
    with pytest.raises(OSError, match="names no bucket or container"):
        fs.rmtree("az://")
    assert fs.exists(url)


def test_a_fork_and_a_save_at_exit_work(fs, endpoint, url):
    """A host name takes a lookup, which asyncio refuses to make at exit."""
    source = """
        import atexit, os, warnings
        warnings.filterwarnings("ignore", ".*fork")
        manager = tffs.CheckpointManager(f"{path}/run")

        @atexit.register
        def save():
            if child:
                manager.save(1, {"a": 1})
                with tffs.FileSystem() as fresh:
                    fresh.write_bytes(f"{path}/fresh", b"")

        tffs.write_bytes(f"{path}/first", b"")
        if not (child := os.fork()):
            tffs.write_bytes(f"{path}/child", b"")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        tffs.write_bytes(f"{path}/parent", b"")
        print(tffs.metrics()["retries"])
    """
    named = connection_string(endpoint.replace("127.0.0.1", "localhost"))
    assert output_of(source, url, {"AZURE_STORAGE_CONNECTION_STRING": named}) == "0\n"
    assert fs.listdir(url) == ["child", "first", "fresh", "parent", "run"]
    assert tffs.CheckpointManager(f"{url}/run", fs=fs).restore() == (1, {"a": 1})


def test_faults_of_the_network_are_retried(fs, url, proxy, monkeypatch):
    check_network_faults(fs, url, proxy, monkeypatch)


def test_a_token_that_cannot_be_fetched_is_asked_for_again(fs, url, monkeypatch):
    errors, head = [ClientAuthenticationError("No token")], azure.AzureClient.head

    async def fail_first(client, address):
        if errors:
            raise errors.pop()
        return await head(client, address)

    monkeypatch.setattr(azure.AzureClient, "head", fail_first)
    assert not fs.exists(url) and fs.metrics()["retries"] == 1


@either_size
def test_an_append_and_a_rename_keep_headers_metadata_and_tags(fs, url, container, top, data):
    settings = ContentSettings(content_type="a/b")
    container.upload_blob(
        top, data, content_settings=settings, metadata={"m": "1"}, tags={"t": "2"}
    )
    with fs.open(url, "ab") as file:
        file.write(b"+")
    fs.rename(url, f"{url}2")
    blob = container.get_blob_client(f"{top}2")
    found = blob.get_blob_properties()
    assert (found.content_settings.content_type, found.metadata["m"]) == ("a/b", "1")
    assert (blob.get_blob_tags(), fs.read_bytes(f"{url}2")) == ({"t": "2"}, data + b"+")


@pytest.mark.parametrize("other", ["abfs://box", f"az://box@{ACCOUNT}.dfs.core.windows.net"])
def test_a_write_shows_at_once_under_another_spelling(make_fs, endpoint, url, other):
    fs = make_fs(options=options_for(endpoint) | options_for(endpoint, "abfs"))
    for data in (b"old", b"new"):
        fs.write_bytes(url, data)
        assert fs.read_bytes(url.replace("az://box", other)) == data


def test_a_rename_to_another_spelling_of_itself_changes_nothing(make_fs, endpoint, url):
    fs = make_fs(options=options_for(endpoint) | options_for(endpoint, "abfs"))
    written, alias = fs.write_bytes(f"{url}/f", SMALL), url.replace("az://", "abfs://")
    fs.rename(f"{url}/f", f"{alias}/f", overwrite=True)
    with pytest.raises(OSError, match="into itself"):
        fs.rename(url, f"{alias}/below")
    assert (fs.listdir(url), fs.stat(f"{url}/f")) == (["f"], written)


def test_a_container_can_be_the_store_and_the_shared_cache(make_fs, fs, url, endpoint):
    fs.write_bytes(f"{url}/f", data := noise(600_000))
    for expected in (len(data), 0):
        machine = make_fs(options=options_for(endpoint), shared_cache=f"{url}/cache")
        machine._core.shared.place.wait_seconds = 60
        assert machine.read_bytes(f"{url}/f") == data
        assert machine.metrics()["bytes_fetched"] == expected
