import pytest

from tests.support.invariants import check_memory_tier
from tffs.cache.blocks import BlockCache
from tffs.cache.names import FileKey
from tffs.cache.pending import PendingBlock
from tffs.cache.served import Served

SIZE = 16


def key(path="a", version="1", size=1000 * SIZE):
    return FileKey(("store", path), version, size)


@pytest.fixture
def make_cache(clock):
    made = []

    def make(blocks, max_age=None):
        made.append(BlockCache(blocks * SIZE, SIZE, max_age=max_age, clock=clock))
        return made[-1]

    yield make
    for cache in made:
        check_memory_tier(cache)


def fetches(cache, file, index, start=0, end=SIZE):
    """Read part of a block, and say whether it had to be fetched."""
    _, claimed = cache.claim(file, index * SIZE + start, index * SIZE + end, Served())
    for pending in claimed:
        cache.fill(pending, bytes(SIZE), "store")
    return bool(claimed)


def test_blocks_that_fit_are_fetched_once(make_cache):
    cache = make_cache(256)
    assert [sum(fetches(cache, key(), n) for n in range(256)) for _ in range(3)] == [256, 0, 0]
    assert (cache.hits, cache.misses, cache.evictions) == (512, 256, 0)


def test_the_least_recently_used_block_makes_room(make_cache):
    cache = make_cache(100)
    cache.claim(key(), 0, 100 * SIZE, None, insist=True)
    fetches(cache, key(), 0)
    cache.claim(key("new"), 0, 2 * SIZE, None, insist=True)
    assert [index for index in range(100) if not cache.has(key(), index)] == [1, 2]


def test_a_loan_shrinks_the_cache_while_it_lasts(make_cache):
    cache = make_cache(100)
    cache.claim(key(), 0, 100 * SIZE, None)
    with cache.lending(20 * SIZE), cache.lending(30 * SIZE):
        assert cache.used == cache.capacity == 50 * SIZE
        with cache.lending(100 * SIZE):
            assert cache.used == 35 * SIZE  # Read-ahead still has its room.
    assert cache.capacity == 100 * SIZE


@pytest.mark.parametrize("step", [SIZE, 4])
def test_a_scan_leaves_the_hot_set_however_small_its_reads(make_cache, step):
    cache = make_cache(10)
    for index in [*range(5), *range(5)]:
        fetches(cache, key("hot"), index)
    for index in range(200):
        for start in range(0, SIZE, step):
            fetches(cache, key("scanned"), index, start, start + step)
    assert not any(fetches(cache, key("hot"), index) for index in range(5))


def test_another_version_shares_no_block(make_cache):
    cache = make_cache(4)
    assert [fetches(cache, key(version=version), 0) for version in "1212"] == [1, 1, 0, 0]


@pytest.mark.parametrize("capacity", [0, SIZE - 1])
def test_a_block_that_cannot_fit_still_reaches_its_reader(clock, capacity):
    cache = BlockCache(capacity, SIZE, max_age=None, clock=clock)
    [slot], [pending] = cache.claim(key(), 0, SIZE, Served())
    cache.fill(pending, b"x" * SIZE, "store")
    assert (slot.data, cache.used, cache.read(key(), 0, 0, 1, Served())) == (b"x" * SIZE, 0, None)


def test_a_second_miss_waits_for_the_first_fetch(make_cache):
    cache = make_cache(4)
    _, [pending] = cache.claim(key(), 0, 8, Served())
    assert cache.claim(key(), 8, SIZE, Served()) == ([pending], [])


def test_blocks_in_flight_count_and_can_be_evicted_without_losing_their_waiters(make_cache):
    cache = make_cache(2)
    _, claimed = cache.claim(key(), 0, 3 * SIZE, None)
    assert cache.used == 2 * SIZE
    for pending in claimed:
        cache.fill(pending, bytes([pending.index]) * SIZE, "store")
    assert [pending.data[0] for pending in claimed] == [0, 1, 2]
    assert list(cache.peek(key(), range(3))) == [0, 2]


def test_a_failed_fetch_gives_its_room_back_and_can_be_tried_again(make_cache):
    cache = make_cache(2)
    _, [pending] = cache.claim(key(), 0, 1, Served())
    cache.fail(pending, OSError())
    assert cache.used == 0
    assert fetches(cache, key(), 0)


def test_a_fetch_that_outlives_a_drop_does_not_disturb_its_successor(make_cache):
    cache = make_cache(2)
    _, [first] = cache.claim(key(), 0, 1, Served())
    cache.drop_where(lambda name: True)
    _, [second] = cache.claim(key(), 0, 1, Served())
    cache.fail(first, OSError())
    cache.fill(second, b"y" * SIZE, "store")
    assert cache.read(key(), 0, 2, 5, Served()) == b"yyy"


def test_a_waiter_is_not_left_waiting_for_a_claim_that_nobody_fetches(make_cache):
    [slot], _ = make_cache(2).claim(key(), 0, 1, Served())
    assert isinstance(slot, PendingBlock)
    slot.wait()
    assert slot.data is None


def test_dropping_one_file_leaves_the_others(make_cache):
    cache = make_cache(4)
    reads = [(key(name), index) for name in "ab" for index in (0, 1)]
    for read in reads:
        fetches(cache, *read)
    cache.drop(key("a").name)
    assert [fetches(cache, *read) for read in reads] == [True, True, False, False]


def test_age_counts_from_the_fetch_and_not_from_the_last_hit(make_cache, clock):
    cache = make_cache(2, max_age=2)
    fetched = []
    for _ in range(7):
        fetched.append(fetches(cache, key(), 0))
        clock.tick(1)
    assert fetched == [1, 0, 0, 1, 0, 0, 1]


def test_with_no_age_limit_a_block_is_good_a_year_later(make_cache, clock):
    cache = make_cache(2)
    fetches(cache, key(), 0)
    clock.tick(365 * 86400)
    assert not fetches(cache, key(), 0)


def test_pruning_drops_whole_files_least_recently_added_first(make_cache, clock):
    cache = make_cache(4, max_age=1)
    fetches(cache, key("a"), 0)
    clock.tick(1)
    fetches(cache, key("b"), 0)
    fetches(cache, key("a"), 1)
    left = []
    for _ in range(3):
        cache.prune()
        left.append(cache.used // SIZE)
        clock.tick(1)
    assert left == [3, 1, 0]


def test_tiny_files_are_charged_for_their_bookkeeping(clock):
    cache = BlockCache(1 << 20, 1 << 18, max_age=None, clock=clock)
    for name in range(5000):
        cache.put(key(str(name), size=1), 0, b"x")
    assert 500 < len(cache._files) < 800
    check_memory_tier(cache)


def test_memory_set_aside_for_a_block_goes_when_its_claim_is_evicted(make_cache):
    cache = make_cache(1)
    _, [evicted] = cache.claim(key(), 0, SIZE, None)
    evicted.keep_buffer("room")
    _, [held] = cache.claim(key(), SIZE, 2 * SIZE, None)
    assert evicted.take_buffer() is None
    for pending in (evicted, held):
        pending.keep_buffer("room")
    assert [evicted.take_buffer(), held.take_buffer(), held.take_buffer()] == [None, "room", None]
