import sys
import threading

import pytest

from tests.support import faults
from tests.support.filesystems import noise, put_files
from tests.support.waiting import Child, until
from tests.support.wire import PATIENT, plain_proxy, proxy, raises_naming
from tffs.core.store import RetryPolicy

__all__ = ["plain_proxy", "proxy"]


@pytest.fixture
def connect(make_fs):
    return lambda proxy, retry=PATIENT, **more: make_fs(
        options=proxy.options(), retry=retry, **more
    )


@pytest.mark.parametrize("settings", [{}, {"memory_cache_size": 0, "stat_ttl": 0}])
def test_small_files_take_one_request_each(connect, proxy, bucket, settings):
    paths, contents = put_files(bucket, 12, size=70_000)
    fs = connect(proxy, block_size=32 << 10, **settings)
    assert list(fs.read_many(paths)) == contents
    assert len(proxy.requests) == 12


def test_the_caches_and_metrics_are_as_after_single_reads(connect, plain_proxy, bucket):
    paths, contents = put_files(bucket, 6)
    one_by_one, together = connect(plain_proxy), connect(plain_proxy)
    assert [one_by_one.read_bytes(path) for path in paths] == list(together.read_many(paths))
    timeless = {"wait_microseconds": 0}
    assert together.metrics() | timeless == one_by_one.metrics() | timeless
    plain_proxy.reset()
    assert list(together.read_many(paths)) == contents
    assert not plain_proxy.requests


@pytest.mark.parametrize("size", [0, 1, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 3 << 20])
def test_a_file_of_any_size_is_whole(connect, proxy, bucket, size):
    path = bucket.put("file", noise(size))
    fs = connect(proxy)
    assert list(fs.read_many([path])) == [noise(size)]
    assert fs.metrics()["bytes_fetched"] == size


def test_a_large_file_replaced_after_its_start_came_is_one_version(connect, plain_proxy, bucket):
    path, new = bucket.put("file", noise(2 << 20)), noise(2 << 20, seed=1)
    fs = connect(plain_proxy)

    def replace_after(exchange):
        response = exchange.forward()
        bucket.put("file", new)
        exchange.send(response)

    plain_proxy.script(replace_after)
    assert list(fs.read_many([path])) == [new]


def test_a_repeated_path_is_fetched_once(connect, plain_proxy, bucket):
    paths, contents = put_files(bucket, 2)
    assert list(connect(plain_proxy).read_many(paths * 5)) == contents * 5
    assert len(plain_proxy.requests) == 2


@pytest.mark.parametrize("fault", [faults.stall, faults.cut(9, hang=True), faults.trickle(1, 0.1)])
def test_a_stall_is_given_up(connect, proxy, bucket, fault):
    paths, contents = put_files(bucket, 1)
    fs = connect(proxy, RetryPolicy(first_timeout=0.3, sleep=lambda seconds: None))
    proxy.script(fault)
    assert list(fs.read_many(paths)) == contents
    assert fs.metrics()["retries"] >= 1


def test_bytes_that_were_handed_out_are_not_kept(make_fs, spy):
    files = make_fs().read_many([spy.put(str(n), bytes(2 << 20)) for n in range(3)])
    first, second = next(files), next(files)
    until(lambda: sys.getrefcount(first) == 2)
    assert first == second == next(files)


def test_connections_closed_while_idle_are_replaced(connect, proxy, bucket):
    paths, contents = put_files(bucket, 7)
    fs = connect(proxy, memory_cache_size=0)
    list(fs.read_many(paths))
    proxy.close_connections()
    assert list(fs.read_many(paths)) == contents


@pytest.mark.parametrize(("name", "kind"), [("gone", FileNotFoundError), ("d", IsADirectoryError)])
def test_an_error_comes_in_its_files_turn(connect, plain_proxy, bucket, name, kind):
    good, bad = bucket.put("d/a", b"a"), f"{bucket.url}/{name}"
    files = connect(plain_proxy).read_many([good, bad, "s3://"])
    assert next(files) == b"a"
    with raises_naming(kind, bad):
        next(files)


@pytest.fixture
def held(connect, plain_proxy, bucket):
    """A `read_many` after its first `next`. The second reply is on its way until `release`."""
    paths, contents = put_files(bucket, 2)
    fs = connect(plain_proxy)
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


@pytest.mark.parametrize("child_reads", [True, False])
def test_a_child_leaves_the_parents_replies_alone(held, child_reads):
    release, fs, files, _, old = held
    assert Child(lambda: list(files) == [old] if child_reads else not files.close()).result()
    release()
    assert (list(files), fs.metrics()["retries"]) == ([old], 0)


def test_one_late_file_does_not_hold_up_those_behind_it(make_fs, spy):
    paths = [spy.put(str(number), b"%d" % number) for number in range(1000)]
    spy.before = lambda _, path: path == paths[1] and until(lambda: len(spy.reads) == 999)
    assert list(make_fs().read_many(paths)) == [b"%d" % number for number in range(1000)]


def test_the_files_ahead_of_the_caller_are_bounded_in_number(make_fs, spy):
    fs, path = make_fs(), spy.put("f", b"x")
    taken = []
    files = fs.read_many(taken.append(number) or path for number in range(100_000))
    next(files)
    files.close()
    assert len(taken) <= 4097
