"""`read_many` on open connections. Where each read goes is decided by a clock that tests set."""

import errno
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.waiting import Child, until
from tests.support.wire import PATIENT, plain_proxy, proxy, raises_naming
from tffs.core import pipeline
from tffs.core.pipeline import Allowance
from tffs.core.retries import RetryPolicy
from tffs_s3 import connections
from tffs_s3.connections import Parsed
from tffs_s3.sent_reads import SentGet

__all__ = ["plain_proxy", "proxy"]

CONNECTIONS = 4


@pytest.fixture
def piped(monkeypatch):
    """The path of each read that is sent without a thread."""
    paths, send = [], SentGet.send
    monkeypatch.setattr(
        SentGet, "send", lambda self, head: (paths.append(self._url), send(self, head))
    )
    return paths


@pytest.fixture
def warm(make_fs, bucket, monkeypatch):
    """Makes a FileSystem that has as many idle connections as it may use at once."""
    monkeypatch.setattr(pipeline, "MAX_THREADS", CONNECTIONS)
    monkeypatch.setattr(connections, "_LONGEST_IDLE_SECONDS", 3600)

    def make(proxy, retry=PATIENT, **settings):
        fs = make_fs(options=proxy.options(), retry=retry, **settings)
        store, path = fs._engine.locate(bucket.put("warm", b"w"))
        for download in [store.plugin.read(path, 0, 1, None) for _ in range(CONNECTIONS)]:
            download.readinto(memoryview(bytearray(1)))
            download.close()
        proxy.reset()
        return fs

    return make


def put_files(bucket, count, size=100):
    contents = [noise(size + number, number) for number in range(count)]
    return [bucket.put(f"file-{n}", data) for n, data in enumerate(contents)], contents


@pytest.mark.parametrize("settings", [{}, {"memory_cache_size": 0, "stat_ttl": 0}])
def test_small_files_take_one_request_each_and_no_thread(warm, proxy, bucket, piped, settings):
    paths, contents = put_files(bucket, 12, size=70_000)
    fs = warm(proxy, block_size=32 << 10, **settings)
    assert list(fs.read_many(paths)) == contents
    assert piped == paths
    assert (len(proxy.requests), proxy.connections, fs._engine.pool._threads) == (12, 0, 0)


def test_the_caches_and_metrics_are_as_after_reads_in_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 6)
    one_by_one, together = warm(plain_proxy), warm(plain_proxy)
    assert [one_by_one.read_bytes(path) for path in paths] == list(together.read_many(paths))
    assert (piped, together.metrics()) == (paths, one_by_one.metrics())
    plain_proxy.reset()
    assert list(together.read_many(paths)) == contents
    assert not plain_proxy.requests


@pytest.mark.parametrize("size", [0, 1, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 3 << 20])
def test_a_file_of_any_size_is_whole(warm, proxy, bucket, piped, size):
    path = bucket.put("file", noise(size))
    fs = warm(proxy)
    assert list(fs.read_many([path])) == [noise(size)]
    assert (piped, fs.metrics()["bytes_fetched"]) == ([path], size)


def test_a_large_file_replaced_after_its_start_came_is_one_version(warm, plain_proxy, bucket):
    path, new = bucket.put("file", noise(2 << 20)), noise(2 << 20, seed=1)
    fs = warm(plain_proxy)

    def replace_after(exchange):
        response = exchange.forward()
        bucket.put("file", new)
        exchange.send(response)

    plain_proxy.script(replace_after)
    assert list(fs.read_many([path])) == [new]


def test_a_repeated_path_is_fetched_once(warm, plain_proxy, bucket):
    paths, contents = put_files(bucket, 2)
    assert list(warm(plain_proxy).read_many(paths * 5)) == contents * 5
    assert len(plain_proxy.requests) == 2


def test_a_file_known_to_be_large_or_empty_is_not_probed(warm, plain_proxy, bucket, piped):
    bucket.put("d/empty"), bucket.put("d/large", bytes(2 << 20))
    small = bucket.put("d/small", b"s")
    fs = warm(plain_proxy)
    assert [len(data) for data in fs.read_many(fs.glob(f"{bucket.url}/d/*"))] == [0, 2 << 20, 1]
    assert piped == [small]


def sent_twice(exchange):
    response = exchange.forward()
    exchange.write((exchange.head_of(response) + response.body) * 2)


def with_interim_reply(exchange):
    exchange.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    faults.none(exchange)


UNUSUAL = {
    "500": faults.refuse(500, "InternalError"),
    "503": faults.refuse(503, "SlowDown"),
    "redirect": faults.answer(307, headers={"location": "http://127.0.0.1:1/"}),
    "dropped": faults.drop,
    "cut-head": faults.cut(20, in_head=True),
    "cut-body": faults.cut(50),
    "not-http": lambda exchange: exchange.write(b"hello\r\n\r\n"),
    "chunked": faults.chunked(30),
    "range-ignored": faults.alter(asking={"range": None}),
    "late-start": faults.alter(asking={"range": "bytes=1-"}),
    "early-end": faults.alter(asking={"range": "bytes=0-9"}),
    "shifted": faults.alter(headers={"content-range": "bytes 1-100/100"}),
    "short-body": faults.alter(body=lambda body: body[:-1]),
    "endless": faults.alter(body=lambda body: bytes(2 << 20)),
    "no-size": faults.alter(headers={"content-range": "bytes 0-99/*"}),
    "no-etag": faults.alter(headers={"etag": None}),
    "interim": with_interim_reply,
    "twice": sent_twice,
}


@pytest.mark.parametrize("fault", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_reply_is_asked_for_again(warm, proxy, bucket, piped, fault):
    paths, contents = put_files(bucket, 7)
    fs = warm(proxy)
    proxy.script(fault, on=lambda request: request.target.endswith("file-0"))
    assert list(fs.read_many(paths)) == contents
    assert (piped.count(paths[0]), len(proxy.requests), fs.metrics()["retries"]) == (1, 8, 1)


@pytest.mark.parametrize("fault", [faults.stall, faults.cut(9, hang=True), faults.trickle(1, 0.1)])
def test_a_stall_is_given_up(warm, proxy, bucket, piped, fault):
    paths, contents = put_files(bucket, 1)
    fs = warm(proxy, RetryPolicy(first_timeout=0.3, sleep=lambda seconds: None))
    proxy.script(fault)
    assert list(fs.read_many(paths)) == contents
    assert piped == paths and fs.metrics()["retries"] >= 1


def test_a_slow_reply_that_keeps_coming_is_waited_for(warm, plain_proxy, bucket, monkeypatch):
    paths, contents = put_files(bucket, 1, size=400_000)
    fs, receive, now = warm(plain_proxy), SentGet.receive, [0]
    taken = threading.Semaphore(0)

    def in_steps(exchange):
        response = exchange.forward()
        exchange.write(exchange.head_of(response))
        for start in range(0, 400_000, 40_000):
            taken.acquire(timeout=60)
            exchange.write(response.body[start : start + 40_000])

    def receive_later(self):
        now[0] += PATIENT.first_timeout / 2
        reply = receive(self)
        taken.release()
        return reply

    monkeypatch.setattr(pipeline, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(SentGet, "receive", receive_later)
    plain_proxy.script(in_steps)
    assert list(fs.read_many(paths)) == contents
    assert now[0] > 2 * PATIENT.first_timeout and len(plain_proxy.requests) == 1


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, TimeoutError, RuntimeError])
@pytest.mark.parametrize("step", ["send", "parse"])
def test_what_a_signal_handler_raises_gets_out(warm, plain_proxy, bucket, monkeypatch, step, kind):
    def strike(*_):
        raise kind("from a handler")

    fs = warm(plain_proxy)
    monkeypatch.setattr(*((SentGet, "send") if step == "send" else (Parsed, "on_body")), strike)
    with pytest.raises(kind, match="from a handler"):
        list(fs.read_many(put_files(bucket, 1)[0]))


def test_bytes_that_were_handed_out_are_not_kept(make_fs, spy):
    files = make_fs().read_many([spy.put(str(n), bytes(2 << 20)) for n in range(3)])
    first, second = next(files), next(files)
    until(lambda: sys.getrefcount(first) == 2)
    assert first == second == next(files)


def test_setting_up_the_store_does_not_count_as_slow(warm, plain_proxy, bucket, piped, clock):
    paths, contents = put_files(bucket, 3)
    fs = warm(plain_proxy)

    def late():
        clock.tick(2)
        yield from paths

    assert (list(fs.read_many(late())), piped) == (contents, paths)


def test_a_read_of_another_store_leaves_the_turn_free(warm, plain_proxy, bucket, piped, spy):
    paths, contents = put_files(bucket, 1)
    fs = warm(plain_proxy)
    others = fs.read_many([spy.put("a", b"a")] * 2)
    assert next(others) == b"a"
    assert (list(fs.read_many(paths)), piped) == (contents, paths)


def test_connections_closed_while_idle_are_replaced(warm, proxy, bucket):
    paths, contents = put_files(bucket, 7)
    fs = warm(proxy)
    proxy.close_connections()
    assert list(fs.read_many(paths)) == contents


@pytest.mark.parametrize(("name", "kind"), [("gone", FileNotFoundError), ("d", IsADirectoryError)])
def test_an_error_comes_in_its_files_turn(warm, plain_proxy, bucket, name, kind):
    good, bad = bucket.put("d/a", b"a"), f"{bucket.url}/{name}"
    files = warm(plain_proxy).read_many([good, bad, "s3://"])
    assert next(files) == b"a"
    with raises_naming(kind, bad):
        next(files)


@pytest.fixture
def held(warm, plain_proxy, bucket):
    """A `read_many` after its first `next`. The second reply is on its way until `release`."""
    paths, contents = put_files(bucket, 2)
    fs = warm(plain_proxy)
    fetched, release = threading.Event(), threading.Event()

    def hold(exchange):
        response = exchange.forward()
        fetched.set()
        release.wait(60)
        exchange.send(response)

    plain_proxy.script(hold, on=lambda request: request.target.endswith("file-1"))
    files = fs.read_many(paths)
    assert next(files) == contents[0] and fetched.wait(60)
    return release.set, fs, files, paths[1], contents[1]


@pytest.fixture
def paused(held):
    release, *rest = held
    release()
    return rest


def test_a_reply_that_crossed_a_write_does_not_hide_it(paused):
    fs, files, path, old = paused
    fs.write_bytes(path, b"new")
    fs.invalidate(path)
    assert list(files) == [old]
    assert fs.read_bytes(path) == b"new"


def test_a_stat_ages_from_when_its_request_was_sent(paused, bucket, clock):
    fs, files, path, old = paused
    bucket.put("file-1", b"new")
    clock.tick(6)
    assert list(files) == [old]
    assert fs.read_bytes(path) == b"new"


def test_a_paused_caller_holds_up_no_other(paused, piped):
    fs, files, path, old = paused
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: list(fs.read_many([path]))).result(20) == [old]
    assert (list(files), piped) == ([old], [])


@pytest.mark.parametrize("child_reads", [True, False])
def test_a_child_leaves_the_parents_replies_alone(held, child_reads):
    release, fs, files, _, old = held
    assert Child(lambda: list(files) == [old] if child_reads else not files.close()).result()
    release()
    assert (list(files), fs.metrics()["retries"]) == ([old], 0)


def test_leaving_early_frees_the_connections_and_the_turn(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 3)
    fs = warm(plain_proxy)
    stalling, stalled_ended = threading.Event(), threading.Event()

    def stall(exchange):
        stalling.set()
        try:
            exchange.hang()
        finally:
            stalled_ended.set()

    plain_proxy.script(stall, on=lambda request: request.target.endswith("file-1"))
    files = fs.read_many(paths[:2])
    assert next(files) == contents[0] and stalling.wait(30)
    files.close()
    assert stalled_ended.wait(30)
    assert (list(fs.read_many(paths[2:])), piped) == (contents[2:], paths)


def test_a_slow_caller_is_served_by_the_pool(warm, plain_proxy, bucket, piped, clock):
    paths, contents = put_files(bucket, 30)
    fs = warm(plain_proxy)

    def slowly():
        for path in paths:
            yield path
            clock.tick(0.1)

    assert list(fs.read_many(slowly())) == contents
    assert piped == paths[:3]


def test_failing_reads_are_left_to_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 30)
    fs = warm(plain_proxy)
    plain_proxy.script(faults.chunked(30), times=None)
    assert list(fs.read_many(paths)) == contents
    assert 0 < len(piped) <= 7 + CONNECTIONS


def test_a_throttling_store_is_left_to_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 2)
    fs = warm(plain_proxy)
    plain_proxy.script(faults.refuse(503, "SlowDown"), times=10)
    fs.read_bytes(paths[0])
    assert (list(fs.read_many(paths[1:])), piped) == (contents[1:], [])


def test_no_connection_is_tied_up_once_descriptors_ran_out(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(connections, "connect", refuse)
    pool = connections.ConnectionPool("127.0.0.1", 1, None)
    with pytest.raises(OSError, match="Too many"):
        pool.exchange(b"", (), 1, expects_body=True)
    pool.give_back(socket.socket())
    assert pool.take_spare() is None


@pytest.mark.parametrize(("size", "is_spent"), [(110_000, False), (1 << 20, True)])
def test_only_small_files_earn_their_time(size, is_spent):
    allowance = Allowance()
    for _ in range(1000):
        allowance.spend(0.0005)
        allowance.succeeded(size)
    assert allowance.is_spent == is_spent


def test_a_spent_allowance_returns_after_many_files():
    allowance, rested = Allowance(), 0
    allowance.spend(1)
    while allowance.is_spent:
        allowance.rest()
        rested += 1
    assert rested == 16_384
