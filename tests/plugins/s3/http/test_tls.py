"""The lean transport's TLS keeps the same promises with `fast_tls` and without."""

import contextlib
import datetime
import gc
import itertools
import json
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.plugins.s3 import test_hostile_network as hostile
from tests.support.filesystems import noise
from tests.support.hostile import HostileProxy
from tests.support.programs import output_of
from tests.support.waiting import Child
from tests.support.wire import PATIENT, raises_naming
from tffs_s3 import S3Plugin
from tffs_s3.http import native

DATA = noise(400_000)
PATH = "s3://bucket/f"
HEAD = b'HTTP/1.1 200 OK\r\netag: "1"\r\ncontent-length: %d\r\n\r\n' % len(DATA)
AUTHORITY = trustme.CA()

needs_shared_openssl = pytest.mark.skipif(
    "_ssl" in sys.builtin_module_names, reason="this Python's OpenSSL may be linked statically"
)


class Store:
    """Answers every request with DATA. `damage` changes a reply's ciphertext, and then closes."""

    def __init__(self, certificate):
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(self.context)
        self.context.sni_callback = lambda _, name, __: self.names.append(name)
        self.names = []  # One for each handshake.
        self.requests = 0
        self.head = HEAD
        self.damage = None
        self.stalls = False  # After damage, keeps the connection open.
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with self.listener, contextlib.suppress(OSError):
            while connection := self.listener.accept()[0]:
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = self.context.wrap_bio(incoming, outgoing, server_side=True)
        with connection, contextlib.suppress(OSError):
            while received := connection.recv(1 << 16):
                incoming.write(received)
                try:
                    request = tls.read(1 << 16)
                except ssl.SSLWantReadError:
                    continue
                finally:
                    connection.sendall(outgoing.read())
                if not request:
                    return
                self.requests += 1
                is_head = request.startswith(b"HEAD")
                damage = None if is_head else self.damage
                tls.write(HEAD if is_head else self.head + DATA)
                connection.sendall((damage or bytes)(outgoing.read()))
                if damage and not self.stalls:
                    return


@pytest.fixture(params=[pytest.param(True, marks=needs_shared_openssl), False], ids=["fast", "ssl"])
def fast_tls(request):
    return request.param


@pytest.fixture
def serve():
    stores = []

    def start(*names, authority=AUTHORITY, **options):
        stores.append(Store(authority.issue_cert(*names or ["127.0.0.1"], **options)))
        return stores[-1]

    yield start
    for store in stores:
        with contextlib.suppress(OSError):
            store.listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def ca_file(tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    return str(tmp_path / "ca.pem")


@pytest.fixture
def options_for(fast_tls, ca_file):
    def options(store, host="127.0.0.1", **more):
        place = {"endpoint_url": f"https://{host}:{store.port}", "addressing_style": "path"}
        return {**place, "verify": ca_file, "fast_tls": fast_tls, **more}

    return options


@pytest.fixture
def plugin_for(options_for):
    """The plugin alone makes one try, so that no retry hides what a connection did."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(
            contextlib.closing(S3Plugin("s3", options_for(*arguments, **more)))
        )


def start_reading(plugin):
    return contextlib.closing(plugin.read(PATH, 0, 2 * len(DATA), None))


def read(plugin, sizes=(1 << 20,), received=None):
    received = bytearray() if received is None else received
    with start_reading(plugin) as download:
        for size in itertools.cycle(sizes):
            buffer = memoryview(bytearray(size))
            if not (count := download.readinto(buffer)):
                return received
            received += buffer[:count]


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or real(*given))
    return calls


def test_the_way_that_is_asked_for_is_used_and_reported(serve, plugin_for, fast_tls, monkeypatch):
    reads_by_ssl = count_calls(monkeypatch, ssl.SSLSocket, "read")
    plugin = plugin_for(serve())
    assert read(plugin) == DATA
    if fast_tls:
        assert reads_by_ssl == []
        assert f"{ssl.OPENSSL_VERSION} directly" in plugin.describe("s3://bucket")["TLS"]
    else:
        assert len(reads_by_ssl) > len(DATA) >> 14
        assert (
            "ssl module, because the S3 option fast_tls is off"
            in plugin.describe("s3://bucket")["TLS"]
        )


@needs_shared_openssl
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (native._ssl, "__file__", "/no/such/library", "does not expose"),
        (native._ssl, "__file__", None, "does not expose"),
        (ssl, "OPENSSL_VERSION", "OpenSSL 0.9", "more than one OpenSSL"),
    ],
)
def test_ssl_serves_where_the_fast_way_cannot(
    serve, ca_file, monkeypatch, request, owner, name, value, reason
):
    store = serve()
    options = {"endpoint_url": f"https://127.0.0.1:{store.port}", "verify": ca_file}
    request.addfinalizer(native._libssl.cache_clear)
    native._libssl.cache_clear()
    with monkeypatch.context() as patch, contextlib.closing(S3Plugin("s3", options)) as plugin:
        patch.setattr(owner, name, value)
        assert read(plugin) == DATA
        assert reason in plugin.describe("s3://bucket")["TLS"]


@needs_shared_openssl
def test_a_pointer_is_not_followed_unless_its_neighbours_are_as_expected():
    context, other = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
    owner = context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="a")._sslobj
    assert native._ssl_pointer(native._libssl().keeping_gil, owner, context)
    for stranger, its_context in ((owner, other), (None, context), (other, context)):
        with pytest.raises(NotImplementedError, match="not laid out"):
            native._ssl_pointer(None, stranger, its_context)


def test_an_untrusted_store_is_refused_before_any_request(serve, plugin_for):
    past = {"not_before": datetime.datetime(2001, 1, 1), "not_after": datetime.datetime(2002, 1, 1)}
    for store, host, cause in (
        (serve(authority=trustme.CA()), "127.0.0.1", "issuer"),
        (serve("127.0.0.2", "localhost"), "127.0.0.1", "IP address mismatch"),
        (serve("127.0.0.1", "other.test"), "localhost", "Hostname mismatch"),
        (serve(**past), "127.0.0.1", "expired"),
    ):
        with raises_naming(ConnectionError, PATH, f"not trusted.*{cause}"):
            read(plugin_for(store, host))
        assert store.requests == 0
        assert read(plugin_for(store, host, verify=False)) == DATA


def test_a_name_is_sent_in_the_handshake_and_an_address_is_not(serve, plugin_for):
    store = serve("localhost", "127.0.0.1")
    assert read(plugin_for(store, "localhost")) == read(plugin_for(store)) == DATA
    assert store.names == ["localhost", None]


def test_the_bundle_comes_from_the_option_or_else_the_environment(
    serve, plugin_for, ca_file, monkeypatch
):
    store = serve()
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    for variable in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
        with raises_naming(ConnectionError, PATH, "not trusted"):
            read(plugin_for(store, verify=None))
        with monkeypatch.context() as patch:
            patch.setenv(variable, ca_file)
            assert read(plugin_for(store, verify=None)) == DATA
            with raises_naming(ConnectionError, PATH, "not trusted"):
                read(plugin_for(store, verify=True))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl names a CA folder's files")
def test_a_folder_of_certificates_is_trusted(serve, plugin_for, tmp_path):
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    assert read(plugin_for(serve(), verify=str(tmp_path))) == DATA


def test_tls_1_2_is_the_oldest_version(serve, plugin_for):
    store = serve()
    store.context.maximum_version = ssl.TLSVersion.TLSv1_2
    assert read(plugin_for(store)) == DATA
    store.context.set_ciphers("ALL:@SECLEVEL=0")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        store.context.minimum_version = store.context.maximum_version = ssl.TLSVersion.TLSv1_1
    with raises_naming(ConnectionError, PATH, "(?i)protocol.version"):
        read(plugin_for(store))


def test_reads_of_any_size_give_the_right_bytes_on_one_connection(serve, plugin_for):
    plugin = plugin_for(store := serve())
    for sizes in ([1, 4096, 70_000, 4097, 16_384], [65_536, 65_537], [3000], [1 << 22]):
        assert read(plugin, sizes) == DATA
    assert len(store.names) == 1


def read_in_pieces(plugin, size, received):
    """Returns the most bytes that one call brought."""
    memory, most = memoryview(bytearray(len(DATA) + 10)), 0
    with start_reading(plugin) as download:
        while True:
            pieces = [memory[at : at + size] for at in range(len(received), len(memory), size)]
            if not (count := download.read_pieces(pieces, 200_001)):
                return most
            received += memory[len(received) : len(received) + count]
            assert not any(memory[len(received) :][:10])
            most = max(most, count)


@pytest.mark.parametrize("size", [3000, 70_000])
def test_one_call_fills_the_pieces_whose_bytes_have_arrived(serve, plugin_for, fast_tls, size):
    plugin, most = plugin_for(store := serve()), 0
    for _ in range(20):
        most = max(most, read_in_pieces(plugin, size, received := bytearray()))
        assert received == DATA
    assert (most > size) == fast_tls and most <= 200_001 and len(store.names) == 1


def flip(at):
    return lambda wire: wire[:at] + bytes([wire[at] ^ 1]) + wire[at:][1:]


@pytest.mark.parametrize("size", [1000, 1 << 20])
@pytest.mark.parametrize("at", [100, 20_000, 300_000, -1])
def test_a_corrupt_record_is_an_error_after_only_right_bytes(serve, plugin_for, at, size):
    store = serve()
    plugin, received = plugin_for(store), bytearray()
    store.damage, store.stalls = flip(at), True
    with raises_naming(ConnectionError, PATH, "bad record mac|record layer failure"):
        read(plugin, [size], received)
    assert DATA.startswith(received)
    assert 0 <= at % len(DATA) - len(received) < 20_000
    store.damage = None
    assert read(plugin) == DATA


@pytest.mark.parametrize("at", [20_000, 100_000, 300_000, -1])
def test_a_corrupt_record_among_pieces_is_an_error_after_only_right_bytes(serve, plugin_for, at):
    store, received = serve(), bytearray()
    store.damage, store.stalls = flip(at), True
    with raises_naming(ConnectionError, PATH, "bad record mac|record layer failure"):
        read_in_pieces(plugin_for(store), 3000, received)
    assert DATA.startswith(received) and len(received) < at % len(DATA)


@pytest.mark.parametrize("at", [3, 20_000, 300_000, -1])
def test_a_cut_record_is_an_error(serve, options_for, make_fs, at):
    store = serve()
    store.damage = lambda wire: wire[:at]
    with pytest.raises(OSError, match=r"closed|ended|short") as caught:
        make_fs(options={"s3": options_for(store)}).read_bytes(PATH)
    assert caught.value.filename == PATH


def test_a_body_may_end_with_the_connection(serve, plugin_for):
    store = serve()
    store.head, store.damage = b'HTTP/1.1 200 OK\r\netag: "1"\r\n\r\n', bytes
    assert read(plugin_for(store)) == DATA


def test_another_thread_ends_a_stalled_read(serve, plugin_for):
    store = serve()
    store.damage, store.stalls = lambda wire: wire[:200_000], True
    buffer = memoryview(bytearray(len(DATA)))
    with start_reading(plugin_for(store)) as download, ThreadPoolExecutor() as pool:

        def read_to_the_end():
            while download.readinto(buffer):
                pass

        reading = pool.submit(read_to_the_end)
        download.interrupt()
        assert not isinstance(reading.exception(), TimeoutError)


def test_a_child_that_frees_its_copy_leaves_the_connection_to_its_parent(serve, options_for):
    store = serve()
    plugins = [S3Plugin("s3", options_for(store))]
    downloads = [plugins[0].read(PATH, 0, 2 * len(DATA), None)]
    assert read(plugins[0]) == DATA  # On a second connection, which is then idle.

    def free_and_read():
        downloads.clear()
        plugins.pop().close()
        gc.collect()
        return read(S3Plugin("s3", options_for(store))) == DATA

    assert Child(free_and_read).result()
    with contextlib.closing(downloads[0]) as download:
        assert read(plugins[0]) == DATA
        while download.readinto(memoryview(bytearray(len(DATA)))):
            pass
    with start_reading(plugins[0]):
        assert read(plugins[0]) == DATA
    assert len(store.names) == 3  # The parent's two connections, and the child's own.
    plugins[0].close()


@pytest.mark.slow
@pytest.mark.parametrize("reuses", [True, False], ids=["pooled", "connecting"])
def test_ctrl_c_at_any_line_leaves_the_next_read_right(serve, plugin_for, reuses):
    plugin = plugin_for(serve())
    assert read(plugin) == DATA
    if not reuses:
        plugin.close()  # From now on, no connection is kept.

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("native.py", "connections.py")):
            return None
        place = (frame.f_code, frame.f_lineno)
        if event == "line" and place not in interrupted:
            interrupted.add(place)
            raise KeyboardInterrupt
        return trace

    interrupted = set()
    while True:
        sys.settrace(trace)
        try:
            received = read(plugin)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert read(plugin) == DATA
    assert received == DATA and len(interrupted) > 50


READER = """
import gc, json, threading
from tffs_s3 import S3Plugin

def read(plugin):
    download, buffer = plugin.read("s3://bucket/f", 0, 1 << 22, None), bytearray(1 << 22)
    while download.readinto(memoryview(buffer)):
        pass
    download.close()

def connect():
    plugin = S3Plugin("s3", json.loads(path))
    read(plugin)
    return plugin
"""

EXIT_WHILE_READING = """
plugin, started = connect(), threading.Semaphore(0)

def keep_reading():
    while True:
        read(plugin)
        started.release()

for _ in range(4):
    threading.Thread(target=keep_reading, daemon=True).start()
for _ in range(8):
    started.acquire()
"""

READ_WHILE_COLLECTED = """
class Cycle:
    def __del__(self):
        try:
            while self.download.readinto(memoryview(bytearray(1 << 20))):
                pass
        except OSError as error:
            print(error)

gc.disable()  # Objects then stay in order of age, so this one is finalized before the socket.
cycle = Cycle()
cycle.me, cycle.download = cycle, connect().read("s3://bucket/f", 0, 1 << 22, None)
del cycle
gc.collect()
"""


def test_the_interpreter_exits_cleanly_while_threads_read(serve, options_for):
    options = json.dumps(options_for(serve()))
    assert output_of(f"{READER}{EXIT_WHILE_READING}print('done')", options) == "done\n"


def test_a_finalizer_cannot_use_a_connection_that_was_collected_with_it(serve, options_for):
    printed = output_of(READER + READ_WHILE_COLLECTED, json.dumps(options_for(serve())))
    assert "connection is closed" in printed or "connection gone" in printed


class TestWithoutFastTLS:
    """The tests of a hostile network, which otherwise run with the default."""

    @pytest.fixture
    def proxy(self, bucket):
        with HostileProxy(bucket.server, tls=True) as made:
            yield made

    @pytest.fixture
    def connect(self, make_fs):
        def make(proxy, retry=PATIENT):
            options = proxy.options(fast_tls=False, part_size=5 << 20)
            return make_fs(options=options, retry=retry, memory_cache_size=0, stat_ttl=0)

        return make

    @pytest.mark.parametrize(
        "test",
        [
            hostile.test_a_connection_closed_while_idle_is_replaced,
            hostile.test_a_cut_body_resumes_at_its_offset_and_version,
            hostile.test_a_cut_head_is_never_taken_for_a_whole_one,
            hostile.test_a_multipart_upload_survives_a_fault_at_each_step,
            hostile.test_a_stall_or_trickle_is_given_up_and_retried,
            hostile.test_an_ignored_range_or_a_chunked_reply_gives_the_right_bytes,
        ],
    )
    def test_faults_are_survived(self, test, bucket, proxy, connect):
        test(bucket, proxy, connect)
