import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import until
from tffs.cache.stats import MAX_ENTRIES, StatCache


def never():
    raise AssertionError("computed a value that should have been cached")


class Slow:
    """A computation that the test ends by hand."""

    def __init__(self, result):
        self.started, self.finish, self.result = threading.Event(), threading.Event(), result

    def __call__(self):
        self.started.set()
        assert self.finish.wait(30)
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def begin(threads, cache, key, result):
    slow = Slow(result)
    future = threads.submit(cache.lookup_or_compute, key, slow)
    assert slow.started.wait(30)
    return slow, future


def join(threads, cache, key, compute):
    future = threads.submit(cache.lookup_or_compute, key, compute)
    until(lambda: cache._computations[key].ended is not None)
    return future


def test_a_value_lasts_exactly_its_ttl_and_hits_do_not_extend_it(clock):
    cache = StatCache(1, clock)
    cache.lookup_or_compute("a", lambda: 1)
    clock.tick(1)
    assert cache.lookup_or_compute("a", never) == 1
    clock.tick(0.001)
    assert cache.lookup_or_compute("a", lambda: 2) == 2


def test_a_ttl_of_zero_always_computes(clock):
    cache = StatCache(0, clock)
    cache.store([("a", 9)], cache.ticket())
    assert [cache.lookup_or_compute("a", lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_age_counts_from_the_start_of_the_request(clock):
    cache = StatCache(5, clock)
    cache.lookup_or_compute("a", lambda: clock.tick(4) or 1)
    ticket = cache.ticket()
    clock.tick(2)
    assert cache.lookup_or_compute("a", lambda: 2) == 2
    clock.tick(4)
    cache.store([("b", 1)], ticket)
    assert cache.lookup_or_compute("b", lambda: 2) == 2


def test_the_least_recently_used_entry_makes_room(clock):
    cache = StatCache(1, clock, max_entries=2)
    for key in "abac":
        cache.lookup_or_compute(key, lambda: "old")
    assert [cache.lookup_or_compute(key, lambda: "new") for key in "acb"] == ["old", "old", "new"]


def test_there_is_room_for_a_listing_of_100_000_files(clock):
    assert MAX_ENTRIES >= 100_000
    cache = StatCache(1, clock)
    cache.store(((n, "listed") for n in range(100_000)), cache.ticket())
    assert cache.lookup_or_compute(0, never) == "listed"


def test_failures_and_refused_values_are_not_stored(clock):
    cache = StatCache(1, clock, keep=lambda value: value != "directory")
    with pytest.raises(ZeroDivisionError):
        cache.lookup_or_compute("a", lambda: 1 / 0)
    assert cache.lookup_or_compute("a", lambda: "directory") == "directory"
    assert cache.lookup_or_compute("a", lambda: "file") == "file"


def test_invalidation_forgets_only_the_named_keys(clock):
    cache = StatCache(1, clock)
    cache.store([("a", 1), ("b", 1), ("c", 1)], cache.ticket())
    cache.invalidate("a")
    cache.invalidate_where(lambda key: key == "b")
    assert [cache.lookup_or_compute(key, lambda: 2) for key in "abc"] == [2, 2, 1]


def test_concurrent_misses_share_one_computation_and_block_no_other_key(clock, threads):
    cache = StatCache(1, clock)
    slow, first = begin(threads, cache, "a", 1)
    second = join(threads, cache, "a", never)
    assert cache.lookup_or_compute("b", lambda: 2) == 2
    slow.finish.set()
    assert (first.result(), second.result()) == (1, 1)


@pytest.mark.parametrize("everything", [False, True])
def test_a_result_that_crossed_an_invalidation_is_dropped(clock, threads, everything):
    cache = StatCache(1, clock)
    slow, first = begin(threads, cache, "a", "before")
    cache.invalidate_where(lambda key: True) if everything else cache.invalidate("a")
    slow.finish.set()
    assert first.result() == "before"
    assert cache.lookup_or_compute("a", lambda: "after") == "after"


def test_a_listing_that_crossed_an_invalidation_is_dropped(clock):
    cache = StatCache(1, clock)
    ticket = cache.ticket()
    cache.invalidate("a")
    cache.store([("a", "before")], ticket)
    assert cache.lookup_or_compute("a", lambda: "after") == "after"


def test_a_slow_listing_does_not_replace_a_newer_stat(clock):
    cache = StatCache(5, clock)
    ticket = cache.ticket()
    clock.tick(1)
    cache.lookup_or_compute("a", lambda: "newer")
    cache.store([("a", "older")], ticket)
    assert cache.lookup_or_compute("a", never) == "newer"


def test_nobody_joins_a_computation_that_is_already_too_old(clock, threads):
    cache = StatCache(1, clock)
    slow, first = begin(threads, cache, "a", "old")
    clock.tick(2)
    assert cache.lookup_or_compute("a", lambda: "new") == "new"
    slow.finish.set()
    first.result()
    assert cache.lookup_or_compute("a", never) == "new"


def test_a_waiter_does_not_inherit_missing(clock, threads):
    cache = StatCache(1, clock)
    slow, first = begin(threads, cache, "a", FileNotFoundError())
    second = join(threads, cache, "a", lambda: "made since")
    slow.finish.set()
    assert isinstance(first.exception(), FileNotFoundError)
    assert second.result() == "made since"


def test_it_knows_the_directories_of_its_values_and_computations(clock, threads):
    cache = StatCache(1, clock, max_entries=2)
    cache.store([("/a/b/1", 1), ("/a/c/2", 2), ("/a/c/2", 2), ("/d/3", 3)], cache.ticket())
    slow, future = begin(threads, cache, "/e/4", 4)
    directories = ["/", "/a/", "/a/b/", "/a/c/", "/d/", "/e/"]
    assert list(filter(cache.holds_below, directories)) == ["/", "/a/", "/a/c/", "/d/", "/e/"]
    cache.invalidate_where(lambda key: True)
    slow.finish.set()
    assert future.result() == 4 and not any(map(cache.holds_below, directories))


def test_waiting_for_anothers_computation_is_a_wait_too(clock, threads):
    cache, waits = StatCache(1, clock), []
    slow, _ = begin(threads, cache, "a", 1)

    def wait(call, *arguments):
        waits.append(slow.finish.set())
        return call(*arguments)

    assert [cache.lookup_or_compute("a", never, wait) for _ in range(2)] == [1, 1]
    assert len(waits) == 1
