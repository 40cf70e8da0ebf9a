import itertools
import subprocess
import sys
import threading

import pytest

from tests.support.waiting import Child, until
from tffs.core.runtime import Cancelled, LookAhead, Metrics, Pool, TaskGroup
from tffs.plugin import DIRECTORY, Download


@pytest.fixture
def tasks():
    pool = Pool(4)
    yield TaskGroup(pool, Metrics())
    pool.close()


@pytest.mark.parametrize("depth", [0, 2])
def test_cancel_returns_only_once_no_transfer_can_write(tasks, depth):
    entered, interrupted, buffer = threading.Event(), threading.Event(), bytearray(1)

    class Blocked(Download):
        def readinto(self, view):
            entered.set()
            assert interrupted.wait(10)
            view[0] += 1
            return 1

        def interrupt(self):
            interrupted.set()

    top = group = tasks.child()
    for _ in range(depth):
        group = group.child()
    download = Blocked(DIRECTORY, None)
    arguments = (download.interrupt, download.readinto, memoryview(buffer))
    threading.Thread(target=group.guard, args=arguments).start()
    assert entered.wait(10)
    top.cancel()
    assert buffer == b"\1"
    with pytest.raises(Cancelled):
        group.guard(*arguments)
    assert buffer == b"\1"


def test_cancelling_a_group_leaves_its_parent_and_siblings_alone(tasks):
    parent = tasks.child()
    child, sibling = parent.child(), parent.child()
    child.cancel()
    assert [group.cancelled for group in (child, sibling, parent)] == [True, False, False]


def test_a_failure_cancels_the_other_work_and_is_raised_after_it(tasks):
    started, ended = threading.Event(), []

    def work(group, item):
        if item == "fails":
            assert started.wait(30)
            raise KeyError(item)
        started.set()
        until(lambda: group.cancelled)
        ended.append(item)
        group.check()

    with pytest.raises(KeyError):
        tasks.run_all(work, ["runs", "fails"])
    assert ended == ["runs"]


def test_work_that_was_cancelled_from_above_does_not_pass_for_done(tasks):
    group = tasks.child()
    with pytest.raises(Cancelled):
        group.run_all(lambda _, item: group.cancel(), range(10), at_once=2)


def submit_str(tasks):
    return lambda item: tasks.pool.submit(lambda: str(item))


def test_a_look_ahead_keeps_the_order_and_its_bound(tasks):
    taken = []
    items = (taken.append(number) or number for number in itertools.count())
    with LookAhead(tasks, submit_str(tasks), items, 10, cost=lambda number: 3) as results:
        for number in range(20):
            assert next(results) == str(number)
            assert len(taken) == number + 4  # Three that fit, and one that does not.


def test_an_item_that_costs_more_than_the_limit_runs_alone(tasks):
    results = LookAhead(tasks, submit_str(tasks), [50, 1, 50], 10, cost=int)
    assert list(results) == ["50", "1", "50"]


def test_an_error_that_the_cancelling_causes_does_not_hide_the_first(tasks):
    started = threading.Event()

    def work(group, item):
        if item == "fails":
            assert started.wait(30)
            raise KeyError(item)
        started.set()
        until(lambda: group.cancelled)
        raise OSError("given up")

    with pytest.raises(KeyError):
        tasks.run_all(work, ["runs", "fails"])


def test_a_forked_child_leaves_its_parents_transfers_alone(tasks):
    group, entered, may_end, interrupts = tasks.child(), threading.Event(), threading.Event(), []
    transfer = (lambda: interrupts.append(1), lambda: (entered.set(), may_end.wait(30)))
    threading.Thread(target=group.guard, args=transfer).start()
    assert entered.wait(30)
    try:
        assert Child(lambda: group.cancel() or not interrupts, seconds=10).result()
    finally:
        may_end.set()


LEFT_OPEN = """
import functools, os, threading
from tffs.core.runtime import Metrics, Pool, TaskGroup

def batches():
    with TaskGroup(Pool(1), Metrics()).child() as group:
        # Nothing that the thread holds may lead back here, or the generator is never closed.
        barrier, interrupt = threading.Barrier(2), functools.partial(os._exit, 3)
        transfer = map(threading.Barrier.wait, [barrier, barrier])
        group.pool.submit(functools.partial(group.guard, interrupt, list, transfer))
        barrier.wait()
        yield

next(iterator := batches())
"""


def test_a_generator_that_is_open_at_exit_does_not_wait_for_threads_that_no_longer_run():
    subprocess.run([sys.executable, "-c", LEFT_OPEN], check=True, timeout=100)


def test_run_all_follows_a_limit_that_moves(tasks):
    limit, threads = [2], []
    two, four = threading.Barrier(2, timeout=30), threading.Barrier(4, timeout=30)

    def work(group, item):
        if item < 6:
            (two if item < 2 else four).wait()
            limit[0] = 4 if item < 2 else 1
        else:
            threads.append(threading.get_ident())

    tasks.run_all(work, range(30), at_once=lambda: limit[0])
    assert len(threads) == 24 and len(set(threads)) == 1
