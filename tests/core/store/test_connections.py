import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.filesystems import noise
from tests.support.waiting import Child, until
from tffs.cache import guarded
from tffs.core.store.connections import ConnectionLimit
from tffs.plugin import Download

MIB = 1 << 20


@pytest.mark.parametrize("limit", [1, 3])
def test_many_threads_never_have_more_downloads_open_than_max_connections(make_fs, spy, limit):
    data, open_now, peaks = noise(6 * MIB), [], []

    class Counted(Download):
        def close(self):
            open_now.pop()

    def count(download):
        open_now.append(None)
        peaks.append(len(open_now))
        until(lambda: max(peaks) >= limit)
        return Counted(download.stat, download)

    spy.wrap_download = count
    fs = make_fs(max_connections=limit, memory_cache_size=0)
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda n: fs.read_bytes(spy.put(str(n), data)) == data, range(16)))
    assert max(peaks) == limit


def test_one_connection_is_enough_for_everything(make_fs, objects):
    fs, data = make_fs(max_connections=1), noise(5 * MIB)
    fs.write_bytes(f"{objects.url}/d/a", data)
    fs.copy(f"{objects.url}/d", f"{objects.url}/e")
    assert list(fs.read_many(fs.glob(f"{objects.url}/*/a"))) == [data, data]


@pytest.mark.parametrize(("limit", "at_once"), [(None, 32), (128, 64)])
def test_a_cache_of_0_leaves_a_large_read_as_parallel_as_the_limit_allows(
    make_fs, spy, limit, at_once
):
    fs, path = make_fs(max_connections=limit, memory_cache_size=0), spy.put("f", bytes(64 * MIB))
    fs.stat(path)
    together = threading.Barrier(at_once, timeout=30)
    spy.before = lambda operation, path: together.wait()
    assert (len(fs.read_bytes(path)), len(spy.reads)) == (64 * MIB, at_once)


def test_threads_are_served_in_the_order_in_which_they_asked():
    limit, served, threads = ConnectionLimit(1), [], []

    def take_turn(number):
        limit.acquire()
        served.append(number)
        limit.release()

    limit.acquire()
    for number in range(5):
        threads.append(threading.Thread(target=take_turn, args=(number,)))
        threads[-1].start()
        until(lambda: len(limit._waiting) == len(threads))
    limit.release()
    take_turn(5)
    assert served == list(range(6))


def test_a_higher_limit_admits_those_who_wait_and_a_lower_one_admits_nobody():
    limit = ConnectionLimit(1)
    assert limit.try_acquire(1)
    with ThreadPoolExecutor(1) as other:
        waiter = other.submit(limit.acquire)
        until(lambda: limit._waiting)
        limit.resize(2)
        assert not limit._waiting and waiter.result(30) is None
    limit.resize(1)
    limit.release(1)
    assert not limit.try_acquire(2)


def test_a_main_thread_that_never_leaves_holds_up_nobody_for_good(monkeypatch):
    monkeypatch.setattr(guarded, "MAIN_THREAD_SECONDS", 0.01)
    limit = ConnectionLimit(1)
    limit._queue[threading.main_thread().ident] = None
    with ThreadPoolExecutor(1) as other:
        assert other.submit(limit.acquire).result(30) is None


def test_a_forked_child_does_not_wait_for_its_parents_requests():
    limit = ConnectionLimit(1)
    with ThreadPoolExecutor(1) as other:
        other.submit(limit.acquire).result()
        assert Child(lambda: limit.acquire() or True, seconds=10).result()
