"""When the watchdog repeats a request. Each test moves the clock, and makes it look."""

import pytest

from tffs.core.runtime import Metrics
from tffs.core.store import HedgePolicy, Request
from tffs.core.store.retries import Throttle
from tffs.core.store.stragglers import Watch, Watchdog

MIB = 1 << 20


class Store:
    def __init__(self, clock, usual=0.025):
        self.clock, self.throttle, self.repeats = clock, Throttle(), []
        self.watchdog = Watchdog(HedgePolicy(clock=clock), self.throttle, Metrics())
        self.watchdog._is_running = True  # So that no thread starts.
        if usual:
            self.serve(64, usual)

    def start(self, phase="reply", size=0, path="s3://b/k"):
        watch = Watch(
            self.watchdog, Request("read", path), phase, lambda: self.repeats.append(path)
        )
        watch.start(size)
        return watch

    def wait(self, seconds):
        """Returns how many repeats have begun in all."""
        for _ in range(10):
            self.clock.tick(seconds / 10)
            self.watchdog._look(overslept=0)
        return len(self.repeats)

    def serve(self, count, seconds, phase="reply", size=0, path="s3://b/k"):
        watches = [self.start(phase, size, path) for _ in range(count)]
        self.wait(seconds)
        for watch in watches:
            watch.succeeded(size)
            watch.stop()


@pytest.mark.parametrize("usual", [0.025, 0.08, 0.3])
def test_a_reply_is_late_after_a_few_usual_round_trips_and_again_after_twice_that(clock, usual):
    store = Store(clock, usual)
    store.start()
    assert [store.wait(usual * times) for times in (2, 2, 1, 3)] == [0, 1, 1, 2]


def test_a_first_request_is_given_a_second(clock):
    store = Store(clock, usual=None)
    store.start()
    assert [store.wait(0.9), store.wait(0.2)] == [0, 1]


def test_a_very_near_store_is_not_hedged_for_a_schedulers_delay(clock):
    store = Store(clock, 0.001)
    store.start()
    assert store.wait(0.04) == 0


def test_a_far_bucket_is_not_judged_by_a_near_one(clock):
    store = Store(clock)
    store.serve(1, 0.3, path="s3://far/k")
    store.start(path="s3://far/k")
    assert store.wait(0.5) == 0


def test_nothing_is_repeated_when_the_whole_link_slows_down(clock):
    store = Store(clock)
    for _ in range(5):
        store.serve(32, 0.6)
    assert not store.repeats


def test_a_minority_that_is_late_is_repeated(clock):
    store = Store(clock)
    for _ in range(8):
        store.start()
    store.serve(24, 0.025)
    assert store.wait(0.08) == 8


def test_nothing_is_repeated_while_the_store_throttles(clock):
    store = Store(clock)
    store.throttle.refused("s3://b/k")
    store.start()
    assert store.wait(1) == 0


def test_repeats_stay_within_their_budget(clock):
    store, start = Store(clock), clock()
    for _ in range(10):
        late = [store.start() for _ in range(30)]
        store.serve(70, 0.025)
        store.wait(0.1)
        for watch in late:
            watch.stop()
    assert 16 < len(store.repeats) <= 16 + 0.05 * 700 + 2 * (clock() - start)


def test_a_pause_of_this_process_makes_nothing_late(clock):
    store = Store(clock)
    store.start()
    clock.tick(3)
    store.watchdog._look(overslept=3)
    assert not store.repeats


@pytest.mark.parametrize(("speed", "is_late"), [(50e6, False), (12e6, True)])
def test_a_body_is_late_once_its_small_delays_add_up(clock, speed, is_late):
    store = Store(clock)
    store.serve(64, MIB / 90e6, "body", MIB)
    watch = store.start("body", MIB)
    for _ in range(8):
        store.wait(MIB / speed)
        watch.succeeded(MIB)
        watch.start(MIB)
    assert bool(store.repeats) == is_late


def test_a_part_is_judged_only_once_another_has_ended(clock):
    store = Store(clock)
    store.serve(1, 20, "write", 8 * MIB)
    assert not store.repeats
    store.serve(64, 0.2, "write", 8 * MIB)
    store.start("write", 8 * MIB)
    assert [store.wait(0.3), store.wait(0.2)] == [0, 1]


def test_a_few_crawling_bodies_that_are_left_alone_do_not_become_the_usual(clock):
    store = Store(clock)
    crawling = [store.start("body", MIB) for _ in range(3)]
    store.serve(29, 0.07, "body", MIB)  # They competed for the link, so were slow themselves.
    for _ in range(5):
        store.wait(MIB / 6e6)
        for watch in crawling:
            watch.succeeded(MIB)
            watch.start(MIB)
    assert len(store.repeats) >= 3
