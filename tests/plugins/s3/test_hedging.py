"""Late requests to S3. Time passes only when a fault says so, and no timeout ever ends one."""

import contextlib
import gc
import itertools
import mmap
import signal
import threading

import pytest

from tests.support import faults
from tests.support.filesystems import EAGER_HEDGING, RestlessController, noise
from tests.support.hostile import HostileProxy, random_proxy
from tests.support.waiting import Child, until
from tests.support.wire import PATIENT, plain_proxy, proxy, transport

__all__ = ["plain_proxy", "proxy", "transport"]

MIB = 1 << 20
DATA = noise(11 * MIB)


@pytest.fixture
def connect(make_fs, transport):
    def make(proxy, **settings):
        options = proxy.options(transport=transport, part_size=5 * MIB)
        retry = PATIENT._replace(first_timeout=100)
        return make_fs(options=options, retry=retry, memory_cache_size=0, **settings)

    return make


@pytest.fixture
def late(clock):
    """Makes a fault that moves the clock on until `fs` has hedged, and then does as `then` does."""

    def make(fs, then=faults.stall, *, first=lambda exchange: None):
        def fault(exchange):
            before = fs.metrics()["hedges"]
            first(exchange)
            until(lambda: fs.metrics()["hedges"] > before or clock.tick(0.001))
            then(exchange)

        return fault

    return make


def some_of_the_body(exchange):
    response = exchange.forward()
    exchange.write(exchange.head_of(response) + response.body[:100_000])


def second_part(request):
    return "partNumber=2" in request.target


@pytest.mark.parametrize("operation", ["GetObject", "HeadObject", "ListObjectsV2"])
def test_a_late_reply_is_overtaken_and_its_connection_closed(
    connect, proxy, bucket, late, operation
):
    fs, path, closed = connect(proxy, stat_ttl=0), bucket.put("d/f", b"data"), threading.Event()
    call = {
        "GetObject": lambda: fs.read_bytes(path),
        "HeadObject": lambda: fs.stat(path),
        "ListObjectsV2": lambda: fs.listdir(f"{bucket.url}/d"),
    }[operation]

    def stall(exchange):
        try:
            exchange.hang()
        finally:
            closed.set()

    expected = call()
    proxy.script(late(fs, stall), on=operation)
    assert call() == expected
    assert closed.wait(30) and fs.metrics()["retries"] == 0


def test_the_first_request_still_wins_if_its_repeat_fails(connect, plain_proxy, bucket, late):
    fs, path, refused = connect(plain_proxy), bucket.put("f", b"data"), threading.Event()
    fs.stat(path)
    plain_proxy.script(late(fs, lambda exchange: refused.wait(30) and faults.none(exchange)))
    plain_proxy.script(lambda exchange: (faults.refuse(403, "No")(exchange), refused.set()))
    assert fs.read_bytes(path) == b"data"


def test_a_stalled_body_goes_on_from_its_offset(connect, proxy, bucket, late):
    fs, path = connect(proxy), bucket.put("f", DATA[:MIB])
    fs.stat(path)

    def send_some(exchange):
        some_of_the_body(exchange)
        until(lambda: any(w._phase == "body" for w in list(watches)))

    watches = fs._core.locate(path).store.requests._watchdog.watches
    proxy.script(late(fs, first=send_some))
    assert fs.read_bytes(path) == DATA[:MIB]
    assert proxy.requests[-1].headers["range"] == f"bytes=100000-{MIB - 1}"
    assert (fs.metrics()["retries"], fs.metrics()["bytes_fetched"]) == (0, MIB)


def test_a_repeat_that_meets_a_new_version_gives_no_mix(connect, plain_proxy, bucket, late):
    fs, path, new = connect(plain_proxy), bucket.put("f", DATA[:MIB]), DATA[-MIB:]
    fs.stat(path)
    plain_proxy.script(late(fs, first=lambda each: (some_of_the_body(each), bucket.put("f", new))))
    assert fs.read_bytes(path) == new


def test_a_large_read_with_every_fourth_body_stalled_needs_no_timeout(
    connect, plain_proxy, bucket, clock
):
    fs, path, turns = connect(plain_proxy), bucket.put("f", DATA), itertools.count(1)
    fs.stat(path)
    plain_proxy.script(
        faults.cut(100_000, hang=True), on=lambda _: next(turns) % 4 == 0, times=None
    )
    buffer = bytearray(len(DATA))
    reader = threading.Thread(target=fs.read_into, args=(path, buffer))
    reader.start()
    until(lambda: not reader.is_alive() or clock.tick(0.001), seconds=60)
    assert buffer == DATA and fs.metrics()["retries"] == 0


def test_a_late_part_is_sent_again(connect, proxy, bucket, late):
    fs = connect(proxy)
    fs.write_bytes(f"{bucket.url}/first", DATA)
    proxy.script(late(fs), on=second_part)
    fs.write_bytes(f"{bucket.url}/f", DATA)
    assert bucket.get("f") == DATA
    assert (fs.metrics()["retries"], fs.metrics()["bytes_written"]) == (0, 2 * len(DATA))


def slow(fs, clock):
    """An hour passes, and the watchdog gets a look before the request is answered."""

    def fault(exchange):
        clock.tick(3600)
        if watchdog := fs._core.locate("s3://b").store.requests._watchdog:
            watchdog._look(overslept=0)
        faults.none(exchange)

    return fault


@pytest.mark.parametrize(
    "operation", ["PutObject", "CompleteMultipartUpload", "CopyObject", "DeleteObject"]
)
def test_a_request_that_publishes_is_never_repeated(connect, plain_proxy, bucket, clock, operation):
    fs = connect(plain_proxy)
    fs.write_bytes(f"{bucket.url}/large", DATA)
    plain_proxy.reset()
    plain_proxy.script(slow(fs, clock), on=operation)
    fs.write_bytes(f"{bucket.url}/large", DATA)
    fs.write_bytes(f"{bucket.url}/small", b"x")
    fs.rename(f"{bucket.url}/small", f"{bucket.url}/moved")
    assert (len(plain_proxy.seen(operation)), fs.metrics()["hedges"]) == (1, 0)


def test_parts_whose_etags_could_differ_are_not_repeated(connect, plain_proxy, bucket, clock):
    fs = connect(plain_proxy)
    encrypted = faults.alter(headers={"x-amz-server-side-encryption": "aws:kms"})
    plain_proxy.script(encrypted, on="CreateMultipartUpload", times=None)
    fs.write_bytes(f"{bucket.url}/first", DATA)
    plain_proxy.script(slow(fs, clock), on=second_part)
    fs.write_bytes(f"{bucket.url}/f", DATA)
    assert (len(plain_proxy.seen("UploadPart")), fs.metrics()["hedges"]) == (6, 0)


@pytest.mark.parametrize(("hedge", "hedges"), [(True, 1), (False, 0)])
def test_hedging_can_be_turned_off(connect, plain_proxy, bucket, clock, hedge, hedges):
    fs, path = connect(plain_proxy, hedge=hedge), bucket.put("f", b"data")
    plain_proxy.script(slow(fs, clock))
    assert fs.read_bytes(path) == b"data"
    assert min(fs.metrics()["hedges"], 1) == hedges


def test_a_plugin_that_has_not_opted_in_is_not_hedged(make_fs, spy, clock):
    fs, path = make_fs(), spy.put("f", b"data")
    watchdog = fs._core.locate(path).store.requests._watchdog
    spy.before = lambda operation, path: (clock.tick(3600), watchdog._look(overslept=0))
    assert (fs.read_bytes(path), fs.metrics()["hedges"]) == (b"data", 0)


def test_a_part_that_landed_twice_is_completed_with_its_stored_etag(connect, plain_proxy, bucket):
    plain_proxy.script(faults.lose_reply, on=second_part, times=2)
    plain_proxy.script(faults.alter(headers={"etag": f'"{"0" * 32}"'}), on=second_part)
    connect(plain_proxy).write_bytes(f"{bucket.url}/f", DATA)
    assert bucket.get("f") == DATA
    assert len(plain_proxy.seen("CompleteMultipartUpload")) == 2


def test_an_interrupted_tls_body_gives_no_ciphertext(connect, bucket):
    path = bucket.put("f", DATA[:MIB])
    with HostileProxy(bucket.server, tls=True) as secure:
        download = connect(secure)._core.locate(path).store.plugin.read(path, 0, MIB, None)
        buffer, received = memoryview(bytearray(MIB)), 0
        with contextlib.closing(download), contextlib.suppress(OSError):
            while count := download.readinto(buffer[received:][:100_000]):
                received += count
                download.interrupt()
    assert received and buffer[:received] == DATA[:received]


@pytest.mark.parametrize("transport", ["auto"])  # botocore's own errors are cycles.
def test_a_repeat_that_loses_does_not_keep_the_callers_memory(connect, plain_proxy, bucket, late):
    fs, repeated = connect(plain_proxy), threading.Event()
    fs.write_bytes(f"{bucket.url}/first", DATA)
    plain_proxy.script(
        late(fs, lambda each: repeated.wait(30) and faults.none(each)), on=second_part
    )
    plain_proxy.script(lambda each: (repeated.set(), each.hang()), on=second_part)
    memory = mmap.mmap(-1, len(DATA))
    gc.disable()
    try:
        fs.write_bytes(f"{bucket.url}/f", memory)
        until(lambda: closes(memory), seconds=5)
    finally:
        gc.enable()


def closes(memory):
    with contextlib.suppress(BufferError):
        memory.close()
    return memory.closed


def test_a_program_that_dies_of_sigpipe_is_not_hedged(
    connect, plain_proxy, bucket, clock, monkeypatch
):
    monkeypatch.setattr(signal, "getsignal", lambda number: signal.SIG_DFL)
    fs, path = connect(plain_proxy), bucket.put("f", b"data")
    plain_proxy.script(slow(fs, clock))
    assert (fs.read_bytes(path), fs.metrics()["hedges"]) == (b"data", 0)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_faults_and_forks_give_no_wrong_byte_while_hedges_fire_and_the_limit_moves(
    make_fs, bucket, transport, tls
):
    contents = [noise(int(2.1**number), number) for number in range(20)]
    paths = [bucket.put(str(number), data) for number, data in enumerate(contents)]
    with random_proxy(bucket.server, seed=1, rate=0.05, tls=tls, stalls=False) as options:
        options["s3"] |= {"transport": transport, "part_size": 5 * MIB}
        fs = make_fs(
            options=options,
            retry=PATIENT,
            hedging=EAGER_HEDGING,
            controller=RestlessController,
            memory_cache_size=0,
        )
        files = fs.read_many(paths)
        first = next(files)
        assert Child(lambda: [first, *files] == contents).result()
        assert [first, *files] == contents
        fs.write_bytes(f"{bucket.url}/large", DATA)
        assert fs.read_bytes(f"{bucket.url}/large") == DATA
    assert fs.metrics()["hedges"]
