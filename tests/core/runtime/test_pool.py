import threading
import weakref

import pytest

from tffs.core.runtime import Metrics, Pool, Task, TaskGroup


def group_of(threads):
    return TaskGroup(Pool(threads), Metrics())


def test_nested_work_cannot_deadlock_a_full_pool():
    tasks = group_of(2)
    rows = tasks.map(lambda n: sum(tasks.map(lambda m: n * m, range(10))), range(20), ahead=20)
    assert list(rows) == [45 * n for n in range(20)]


def test_work_finishes_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert list(group_of(64).map(str, range(3))) == ["0", "1", "2"]


def test_an_error_keeps_later_work_from_starting():
    started = []
    with pytest.raises(ZeroDivisionError):
        group_of(0).run_all(lambda _, n: started.append(n) or 1 / (n - 2), range(10))
    assert started == [0, 1, 2]


def test_the_queue_does_not_keep_a_result_that_its_owner_has_taken():
    pool = Pool(max_threads=0)
    result = weakref.ref(pool.submit(threading.Event).result())
    assert result() is None


def test_a_closed_pool_leaves_queued_work_to_its_owner():
    pool, may_end = Pool(max_threads=1), threading.Event()
    pool.submit(lambda: may_end.wait(30))
    queued = pool.submit(threading.get_ident)
    pool.close()
    may_end.set()
    pool.close(wait=30)
    assert queued.result() == threading.get_ident()


def test_closing_ends_the_threads():
    pool = Pool(64)
    together = threading.Barrier(5, timeout=30)
    tasks = [pool.submit(lambda: (together.wait(), threading.current_thread())) for _ in range(4)]
    together.wait()
    threads = [task.result()[1] for task in tasks]
    pool.close()
    for thread in threads:
        thread.join(5)
    assert not any(thread.is_alive() for thread in threads)


def test_a_caller_need_not_wait_for_a_thread_to_begin(monkeypatch):
    may_begin, start = threading.Event(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda new: may_begin.wait(10) and start(new))
    pool, task = Pool(1), Task(threading.get_ident)
    pool.start(task, wait=False)
    may_begin.set()
    assert task.wait(10) and task.result() != threading.get_ident()
    pool.close()


def test_queued_tasks_start_when_the_pool_grows():
    pool, together = Pool(1), threading.Barrier(4, timeout=30)
    for _ in range(3):
        pool.submit(together.wait)
    pool.resize(3)
    together.wait()
    pool.close()
