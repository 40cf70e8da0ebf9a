"""The controller on simulated links, and then in a FileSystem whose store moves the clock."""

import resource
import threading

import pytest

from tests.support.filesystems import noise
from tests.support.simulated_link import SimulatedLink
from tests.support.waiting import Child
from tffs.core import components_of
from tffs.core.runtime import Budget, budget
from tffs.core.store import Controller, Request
from tffs.plugin import transient

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("latency", "each", "total", "size", "seconds"),
    [
        pytest.param(0.025, 90e6, 12.5e9, 16 * MIB, 3, id="100 Gb/s"),
        pytest.param(0.25, 9e6, 1e9, 16 * MIB, 10, id="wide"),
        pytest.param(0.25, 9e6, 2000 * 32 * KIB, 32 * KIB, 4, id="wide, small files"),
        pytest.param(0.08, 25e6, 5e9, 8 * MIB, 4, id="remote"),
        pytest.param(0.002, 20e6, 4e9, 8 * MIB, 4, id="near, with slow connections"),
        pytest.param(0.3, 0.5e6, 40e6, 4 * MIB, 200, id="lossy"),
    ],
)
def test_the_limit_grows_until_the_link_is_full_despite_stragglers(
    latency, each, total, size, seconds
):
    link = SimulatedLink(latency, each, total, jitter=0.3, late_share=0.01)
    client = link.join(size)
    link.run(seconds)
    assert link.run(seconds)[0] > 0.85 * total
    needed = total * (latency + size / each) / size
    assert client.in_flight < 2 * needed


def test_one_wave_of_long_requests_is_enough_to_learn_a_wide_link():
    link = SimulatedLink(0.25, 9e6, 1e9)
    client = link.join(16 * MIB)
    link.run(2.2)
    assert client.controller.for_one_transfer >= 256


@pytest.mark.parametrize(("size", "seconds"), [(MIB, 30), (8 * MIB, 300), (32 * KIB, 150)])
def test_a_thin_link_is_kept_full_with_few_connections(size, seconds):
    link = SimulatedLink(0.025, 90e6, 2e6)
    client = link.join(size)
    link.run(seconds)
    assert link.run(seconds)[0] > 0.9 * 2e6
    assert client.in_flight <= (16 if size >= MIB else 40)
    assert link.longest_request < 2.5 + 32 * size / 2e6  # No worse than its first wave.


@pytest.mark.parametrize(("size", "total"), [(32 * KIB, 1000 * 32 * KIB), (16 * MIB, 1e9)])
def test_a_client_that_has_no_cpu_to_spare_stays_near_the_usual_limit(size, total):
    link = SimulatedLink(0.001, 1e9, total)
    client = link.join(size)
    link.run(12)
    assert all(64 <= limit <= 100 for limit in client.limits[2:]) and client.limits[4:]


@pytest.mark.parametrize("threads", [1, 20])
def test_a_caller_that_does_not_use_the_limit_hardly_moves_it(threads):
    link = SimulatedLink(0.025, 90e6, 12.5e9, jitter=0.3)
    client = link.join(16 * MIB, threads)
    link.run(60)
    assert min(client.limits) >= 64 and max(client.limits) <= 80


def test_stragglers_do_not_cut_the_limit():
    link = SimulatedLink(0.025, 90e6, 12.5e9)
    client = link.join(16 * MIB)
    link.run(4)
    before, link.late_share = client.controller.limit, 0.1
    link.run(4)
    assert client.controller.limit >= before > 256


def test_one_slow_round_does_not_cut_the_limit():
    link = SimulatedLink(0.25, 9e6, 1e9)
    client = link.join(32 * KIB)
    link.run(1.5)
    link.latency = 0.6
    link.run(0.7)
    link.latency = 0.25
    link.run(2)
    assert client.limits == sorted(client.limits) and len(set(client.limits)) < len(client.limits)


@pytest.mark.parametrize("tolerated", [20, 200])
def test_the_limit_stays_near_what_a_throttling_store_tolerates(tolerated):
    link = SimulatedLink(0.25, 90e6, 12.5e9, tolerated=tolerated)
    client = link.join(32 * KIB)
    link.run(20)
    limits = sorted(client.limits[3:])
    assert tolerated / 2 < limits[len(limits) // 2] < tolerated * 2


def test_a_link_whose_connections_turn_slower_is_filled_again():
    link = SimulatedLink(0.05, 90e6, 6e9)
    link.join(32 * MIB)
    link.run(5)
    link.each = 30e6
    link.run(70)
    assert link.run(5)[0] > 0.9 * link.total


@pytest.mark.parametrize("apart", [0.01, 2])
def test_eight_ranks_share_a_link_fairly_even_if_they_start_apart(monkeypatch, apart):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    link = SimulatedLink(0.025, 90e6, 12.5e9, jitter=0.3)
    for _ in range(8):
        link.join(32 * MIB, most=Budget(0, MIB, None).most_connections)
        link.run(apart)
    for seconds, spread in [(30, 2), (30, 1.25)]:
        speeds = link.run(seconds)
        assert sum(speeds) > 0.95 * link.total and max(speeds) < spread * min(speeds)


@pytest.mark.parametrize("apart", [2, 3.3])
def test_ranks_whose_requests_take_seconds_still_reach_equal_shares(apart):
    link = SimulatedLink(0.025, 90e6, 3e9, jitter=0.3)
    for _ in range(8):
        link.join(32 * MIB, most=128)
        link.run(apart)
    link.run(90)
    speeds = link.run(60)
    assert sum(speeds) > 0.95 * link.total and max(speeds) < 1.25 * min(speeds)


@pytest.mark.parametrize("apart", [0.7, 2, 11])
@pytest.mark.parametrize(("total", "size"), [(3e9, 32 * MIB), (1.25e9, 8 * MIB)])
def test_machines_that_come_to_a_full_link_do_not_starve_those_that_were_there(total, size, apart):
    link = SimulatedLink(0.025, 90e6, total, jitter=0.3)
    for _ in range(8):
        link.join(size)
        link.run(apart)
    for _ in range(4):
        assert min(link.run(60)) > total / 8 / 7


@pytest.mark.parametrize(("far", "size"), [("s3://far/k", 100), ("s3://near/k", 512 * KIB)])
def test_another_bucket_or_size_is_not_taken_for_a_slowdown(clock, far, size):
    controller = Controller(64, 64, clock)
    for path, length, seconds in [("s3://near/k", 100, 0.02), (far, size, 0.9)]:
        for _ in range(30):
            request = Request("read", path, sent_at=clock())
            clock.tick(seconds)
            for _ in range(64):
                controller.record(request, length, 64)
            assert controller.limit == 64


def test_the_limit_leaves_most_descriptors_to_the_program_unless_the_user_sets_it():
    def limits():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        default, given = Budget(0, MIB, None), Budget(0, MIB, 100)
        return (default.usual_connections, default.most_connections, given.most_connections)

    assert Child(lambda: limits() == (50, 50, 100)).result()


@pytest.mark.parametrize(("memory", "widest"), [(GIB, 128), (8 * GIB, 512), (999 * GIB, 1024)])
def test_buffers_grow_with_the_connections_only_as_far_as_memory_allows(
    monkeypatch, memory, widest
):
    monkeypatch.setattr(budget, "memory_per_rank", lambda: memory)
    assert Budget(0, MIB, None).widened(128 * MIB) == 128 * MIB
    assert Budget(0, MIB, 1024).widened(128 * MIB) == widest * MIB


def in_waves(spy, clock, width, seconds):
    """Has the store answer `width` requests together, which all take `seconds`."""
    wave = threading.Barrier(width, lambda: clock.tick(seconds), timeout=30)
    spy.before = lambda operation, path: wave.wait()


@pytest.mark.parametrize(("most", "at_once"), [(None, 48), (64, 32)])
def test_a_read_is_cut_for_the_link_that_earlier_reads_found(make_fs, spy, clock, most, at_once):
    fs, data = make_fs(memory_cache_size=0, stat_ttl=600, max_connections=most), noise(48 * MIB)
    fs.stat(path := spy.put("f", data))
    in_waves(spy, clock, 32, 0.5)
    fs.read_bytes(path)
    in_waves(spy, clock, at_once, 0)
    spy.reads.clear()
    assert fs.read_bytes(path) == data and len(spy.reads) == at_once
    assert components_of(fs).tasks.pool.max_threads == (most or 192)
    assert Child(lambda: components_of(fs).budget.connections == 64).result()


def test_a_store_that_throttles_gets_fewer_requests_at_once(make_fs, spy, clock):
    def refuse_once(operation, path):
        clock.tick(0.5)
        if spy.requests.count((operation, path)) == 1:
            raise transient(OSError("Slow down"), throttled=True)

    fs, spy.before = make_fs(), refuse_once
    for number in range(16):
        fs.stat(spy.put(str(number), b""))
    assert components_of(fs).locate(spy.url).store.requests_at_once() == 4
