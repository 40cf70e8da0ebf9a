"""`read_many` on connections that are open already."""

import itertools
import logging
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support import faults
from tests.support.filesystems import EAGER_HEDGING, noise, put_files
from tests.support.hostile import HostileProxy
from tests.support.waiting import Child, until
from tests.support.wire import PATIENT, plain_proxy, proxy, raises_naming
from tffs.core import components_of
from tffs.core.read import pipeline
from tffs.core.read.pipeline import Pipeline
from tffs.core.store import RetryPolicy, polling
from tffs_s3.http import connections, contention
from tffs_s3.operations.downloads import SentGet

__all__ = ["plain_proxy", "proxy"]

CONNECTIONS = 4


@pytest.fixture
def piped(monkeypatch):
    """The path of each read that is polled for. The caller lets the first ones be sent."""
    paths, init, submit = [], SentGet.__init__, Pipeline.submit

    def note(self, response, url, length):
        paths.append(url)
        init(self, response, url, length)

    def submit_and_wait(self, path):
        is_next = len(self._repeats) < self._pool.max_threads and path not in self._repeats
        task = submit(self, path)
        if is_next:
            until(lambda: task._owner or not self._is_on)
        return task

    monkeypatch.setattr(SentGet, "__init__", note)
    monkeypatch.setattr(Pipeline, "submit", submit_and_wait)
    return paths


@pytest.fixture
def warm(make_fs, bucket, monkeypatch):
    """Makes a FileSystem that has as many idle connections as it may use at once."""
    monkeypatch.setattr(connections, "_LONGEST_IDLE_SECONDS", 3600)

    def make(proxy, retry=PATIENT, count=CONNECTIONS, fast_tls=True, most=None, **settings):
        options = proxy.options(fast_tls=fast_tls)
        fs = make_fs(options=options, retry=retry, max_connections=most or count, **settings)
        store, path = components_of(fs).locate(bucket.put("warm", b"w"))
        for download in [store.plugin.read(path, 0, 1, None) for _ in range(count)]:
            download.readinto(memoryview(bytearray(1)))
            download.close()
        proxy.reset()
        return fs

    return make


def first_file(request):
    return request.target.endswith("file-0")


@pytest.mark.parametrize("settings", [{}, {"memory_cache_size": 0, "stat_ttl": 0}])
def test_small_files_take_one_request_each_on_the_open_connections(
    warm, proxy, bucket, piped, settings
):
    paths, contents = put_files(bucket, 12, size=70_000)
    fs = warm(proxy, block_size=32 << 10, **settings)
    assert list(fs.read_many(paths)) == contents
    assert piped[:CONNECTIONS] == paths[:CONNECTIONS]
    assert (len(proxy.requests), proxy.connections) == (12, 0)


def test_a_store_that_answers_at_once_gets_few_new_connections(
    warm, plain_proxy, bucket, monkeypatch
):
    paths, contents = put_files(bucket, 12)
    fs = warm(plain_proxy, count=2, most=12)
    monkeypatch.setattr(pipeline, "time", SimpleNamespace(monotonic=lambda: 1.0))
    assert list(fs.read_many(paths)) == contents
    assert plain_proxy.connections <= 3


def test_a_store_that_is_slow_to_answer_gets_every_connection(warm, plain_proxy, bucket):
    paths, contents = put_files(bucket, 8)
    fs, together = warm(plain_proxy, count=2, most=8), threading.Barrier(8, timeout=30)

    def wait_for_all(exchange):
        together.wait()
        faults.none(exchange)

    plain_proxy.script(wait_for_all, times=8)
    assert list(fs.read_many(paths)) == contents and not together.broken


def test_the_caches_and_metrics_are_as_after_single_reads(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, CONNECTIONS)
    one_by_one, together = warm(plain_proxy), warm(plain_proxy)
    assert [one_by_one.read_bytes(path) for path in paths] == list(together.read_many(paths))
    timeless = {"wait_microseconds": 0}
    assert together.metrics() | timeless == one_by_one.metrics() | timeless
    plain_proxy.reset()
    assert list(together.read_many(paths)) == contents
    assert (piped, plain_proxy.requests) == (paths, [])


def test_each_request_is_logged(warm, plain_proxy, bucket, piped, caplog):
    paths, _ = put_files(bucket, 1)
    fs = warm(plain_proxy)
    with caplog.at_level(logging.DEBUG, "tffs"):
        list(fs.read_many(paths))
    assert piped == paths and f"{paths[0]}: GetObject 206" in caplog.text


@pytest.mark.parametrize("size", [0, 1, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 3 << 20])
def test_a_file_of_any_size_is_whole(warm, proxy, bucket, piped, size):
    path = bucket.put("file", noise(size))
    fs = warm(proxy)
    assert list(fs.read_many([path])) == [noise(size)]
    assert (piped, fs.metrics()["bytes_fetched"]) == ([path], size)


def test_a_large_file_replaced_after_its_start_came_is_one_version(
    warm, plain_proxy, bucket, piped
):
    path, new = bucket.put("file", noise(2 << 20)), noise(2 << 20, seed=1)
    fs = warm(plain_proxy)

    def replace_after(exchange):
        response = exchange.forward()
        bucket.put("file", new)
        exchange.send(response)

    plain_proxy.script(replace_after)
    assert (list(fs.read_many([path])), piped) == ([new], [path])


def test_the_polling_thread_asks_for_no_stat_that_it_has(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 2, size=1_100_000)
    assert list(warm(plain_proxy, stat_ttl=0).read_many(paths)) == contents
    heads = [request for request in plain_proxy.requests if request.method == "HEAD"]
    assert (piped, len(heads)) == (paths, 2)  # One for the rest of each file.


def test_a_failure_to_close_strands_no_read(warm, plain_proxy, bucket, piped, monkeypatch):
    paths, contents = put_files(bucket, 12)
    fs = warm(plain_proxy)
    monkeypatch.setattr(SentGet, "close", lambda self: 1 / 0)
    assert list(fs.read_many(paths)) == contents and piped


def test_a_repeated_path_is_fetched_once(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 2)
    assert list(warm(plain_proxy).read_many(paths * 5)) == contents * 5
    assert (piped, len(plain_proxy.requests)) == (paths, 2)


def test_a_file_known_to_be_large_or_empty_is_left_to_the_pool(warm, plain_proxy, bucket, piped):
    bucket.put("d/empty"), bucket.put("d/large", bytes(2 << 20))
    small = bucket.put("d/small", b"s")
    fs = warm(plain_proxy, count=16)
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
    paths, contents = put_files(bucket, 5)
    fs = warm(proxy)
    proxy.script(fault, on=first_file)
    assert list(fs.read_many(paths)) == contents
    assert (piped.count(paths[0]), len(proxy.requests), fs.metrics()["retries"]) == (1, 6, 1)


@pytest.mark.parametrize("fault", [faults.stall, faults.cut(9, hang=True), faults.trickle(1, 0.1)])
def test_a_stall_is_given_up(warm, proxy, bucket, piped, fault):
    paths, contents = put_files(bucket, 1)
    fs = warm(proxy, RetryPolicy(first_timeout=0.3, sleep=lambda seconds: None))
    proxy.script(fault)
    assert list(fs.read_many(paths)) == contents
    assert piped == paths and fs.metrics()["retries_timeout"] >= 1


def test_a_late_reply_is_hedged_long_before_it_times_out(warm, proxy, bucket, piped):
    paths, contents = put_files(bucket, 1)
    fs = warm(proxy, RetryPolicy(first_timeout=1000), hedging=EAGER_HEDGING)
    proxy.script(faults.stall)
    assert list(fs.read_many(paths)) == contents
    assert (piped, fs.metrics()["retries"]) == (paths, 0) and fs.metrics()["hedges"]


def test_a_slow_reply_that_keeps_coming_is_waited_for(
    warm, plain_proxy, bucket, piped, monkeypatch
):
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

    for module in (polling, pipeline):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(SentGet, "receive", receive_later)
    plain_proxy.script(in_steps)
    assert list(fs.read_many(paths)) == contents
    assert now[0] > 2 * PATIENT.first_timeout and len(plain_proxy.requests) == 1


def test_a_head_that_comes_in_pieces_is_put_together(warm, proxy, bucket, piped):
    def split_in_the_blank_line(exchange):
        response = exchange.forward()
        head = exchange.head_of(response)
        for piece in head[:9], head[9:-2], head[-2:] + response.body[:1], response.body[1:]:
            seen = len(polls)
            exchange.write(piece)
            until(lambda seen=seen: len(polls) > seen)

    paths, contents = put_files(bucket, 1)
    fs, polls, poll = warm(proxy), [], connections.Response.poll
    proxy.script(split_in_the_blank_line)
    with mock.patch.object(
        connections.Response, "poll", lambda *given: (poll(*given), polls.append(1))[0]
    ):
        assert list(fs.read_many(paths)) == contents
    assert (piped, len(proxy.requests)) == (paths, 1)


def test_connections_closed_while_idle_are_replaced(warm, proxy, bucket, piped):
    paths, contents = put_files(bucket, 7)
    fs = warm(proxy)
    proxy.close_connections()
    assert list(fs.read_many(paths)) == contents


@pytest.mark.parametrize(("name", "kind"), [("gone", FileNotFoundError), ("d", IsADirectoryError)])
def test_an_error_comes_in_its_files_turn(warm, plain_proxy, bucket, piped, name, kind):
    good, bad = bucket.put("d/a", b"a"), f"{bucket.url}/{name}"
    files = warm(plain_proxy).read_many([good, bad, "s3://"])
    assert next(files) == b"a"
    with raises_naming(kind, bad):
        next(files)
    assert piped == [good, bad]


@pytest.fixture
def held(warm, plain_proxy, bucket, piped):
    """A `read_many` after its first `next`. The second reply is on its way until `release`."""
    paths, contents = put_files(bucket, 2)
    fs = warm(plain_proxy, hedge=False)  # A test may move the clock while the reply is held.
    fetched, release = threading.Event(), threading.Event()

    def hold(exchange):
        response = exchange.forward()
        fetched.set()
        release.wait(60)
        exchange.send(response)

    plain_proxy.script(hold, on=lambda request: request.target.endswith("file-1"))
    files = fs.read_many(paths)
    assert next(files) == contents[0] and fetched.wait(60)
    until(lambda: piped == paths)
    return release.set, fs, files, paths[1], contents[1]


def test_a_reply_that_crossed_a_write_does_not_hide_it(held):
    release, fs, files, path, old = held
    fs.write_bytes(path, b"new")
    release()
    assert list(files) == [old]
    assert fs.read_bytes(path) == b"new"


def test_a_stat_ages_from_when_its_request_was_sent(held, bucket, clock):
    release, fs, files, path, old = held
    bucket.put("file-1", b"new")
    clock.tick(6)
    release()
    assert list(files) == [old]
    assert fs.read_bytes(path) == b"new"


@pytest.mark.parametrize("child_reads", [True, False])
def test_a_child_leaves_the_parents_replies_alone(held, child_reads):
    release, fs, files, _, old = held
    assert Child(lambda: list(files) == [old] if child_reads else not files.close()).result()
    release()
    assert (list(files), fs.metrics()["retries"]) == ([old], 0)


def test_leaving_early_frees_the_connections(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 2)
    fs = warm(plain_proxy, count=1)
    stalling, stalled_ended = threading.Event(), threading.Event()

    def stall(exchange):
        stalling.set()
        try:
            exchange.hang()
        finally:
            stalled_ended.set()

    plain_proxy.script(stall, on=lambda request: request.target.endswith("file-1"))
    files = fs.read_many(paths)
    assert next(files) == contents[0] and stalling.wait(30)
    files.close()
    assert stalled_ended.wait(30) and piped == paths
    assert (fs.read_bytes(paths[1]), len(plain_proxy.requests)) == (contents[1], 3)


def test_failing_reads_are_left_to_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 30)
    fs = warm(plain_proxy)
    plain_proxy.script(faults.chunked(30), times=None)
    assert list(fs.read_many(paths)) == contents
    assert 0 < len(piped) <= 8 + CONNECTIONS


def test_large_files_are_left_to_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 12, size=1_000_000)
    assert list(warm(plain_proxy).read_many(paths)) == contents
    assert 0 < len(piped) <= 5 + CONNECTIONS


def test_a_throttling_store_is_left_to_the_pool(warm, plain_proxy, bucket, piped):
    paths, contents = put_files(bucket, 4)
    fs = warm(plain_proxy, retry=PATIENT._replace(throttled_tries=2))
    plain_proxy.script(faults.refuse(503, "SlowDown"), times=6)
    for path in paths[:3]:  # One key that is refused would slow only itself.
        with pytest.raises(OSError, match="SlowDown"):
            fs.read_bytes(path)
    assert (list(fs.read_many(paths[3:])), piped) == (contents[3:], [])
    assert fs.metrics()["retries_throttled"] == 3


@pytest.fixture
def without_fast_tls(warm, bucket, monkeypatch):
    """Makes a FileSystem that reads through `ssl`, each of whose calls seems to take `seconds`."""

    def make(seconds):
        ticks = itertools.count(0, seconds)
        monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=ticks.__next__))
        return warm(tls_proxy, fast_tls=False), tls_proxy

    with HostileProxy(bucket.server, tls=True) as tls_proxy:
        yield make


def test_replies_are_polled_for_without_fast_tls(without_fast_tls, bucket, piped):
    paths, contents = put_files(bucket, CONNECTIONS, size=70_000)
    fs, proxy = without_fast_tls(seconds=0)
    proxy.script(faults.cut(40_000), on=first_file)
    assert list(fs.read_many(paths)) == contents
    assert (piped, len(proxy.requests), fs.metrics()["retries"]) == (paths, CONNECTIONS + 1, 1)
    assert fs.read_bytes(bucket.put("waited-for", noise(300_000))) == noise(300_000)


def test_polling_through_ssl_stops_while_each_call_waits_for_the_gil(
    without_fast_tls, bucket, piped
):
    paths, contents = put_files(bucket, 12)
    fs, proxy = without_fast_tls(seconds=0.006)
    assert [data for path in paths for data in fs.read_many([path])] == contents
    assert 0 < len(piped) <= 5 and len(proxy.requests) == 12
