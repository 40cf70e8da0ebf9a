"""Ctrl-C, signal handlers and finalizers, at every line of the caches that a read passes."""

import contextlib
import itertools
import sys
import threading
import types

import pytest

from tests.support.filesystems import noise
from tests.support.invariants import check_memory_tier
from tests.support.waiting import until
from tffs.cache import guarded, pending
from tffs.cache.stats import StatCache

DATA = noise(100)


@contextlib.contextmanager
def striking_at(call_number, action):
    """Runs `action` as a signal would: where this thread's nth call inside a cache returns."""
    calls, struck = itertools.count(), []

    def profile(frame, event, argument):
        in_a_cache = frame.f_code.co_filename.endswith(("blocks.py", "pending.py", "stats.py"))
        if in_a_cache and event in ("call", "c_return") and next(calls) == call_number:
            struck.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield struck
    finally:
        sys.setprofile(None)


@pytest.fixture
def crowded(make_fs, spy, monkeypatch):
    """A full cache, and reads that hit, promote, miss and evict in it."""
    monkeypatch.setattr(pending, "_ORPHAN_SECONDS", 0)
    fs, path = make_fs(block_size=4, memory_cache_size=40), spy.put("f", DATA)

    def read():
        fs.invalidate(f"{spy.url}/other")
        for offset in (0, 0, 20, 40, 60):
            assert fs.read_bytes(path, offset, 10) == DATA[offset : offset + 10]

    return fs, read


def test_an_interrupt_anywhere_leaves_the_right_bytes_and_the_books_balanced(crowded):
    fs, read = crowded

    def interrupt():
        raise KeyboardInterrupt

    for call_number in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), striking_at(call_number, interrupt) as struck:
            read()
        read()
        check_memory_tier(fs._core.blocks)
        if not struck:
            break
    assert call_number > 200


def test_a_handler_may_write_and_read_wherever_it_lands(crowded, spy):
    fs, read = crowded
    saved = f"{spy.url}/saved"

    def handler():
        fs.write_bytes(saved, b"%08d" % call_number)
        assert fs.read_ranges(saved, [(0, 2), (6, 2)]) == [b"00", b"%02d" % (call_number % 100)]
        assert fs.read_bytes(f"{spy.url}/f", 20, 10) == DATA[20:30]

    for call_number in itertools.count():
        with striking_at(call_number, handler) as struck:
            read()
        if not struck:
            break
        assert int(fs.read_bytes(saved)) == call_number
    pool = fs._core.tasks.pool
    until(lambda: pool._spare == pool._threads)
    check_memory_tier(fs._core.blocks)
    assert call_number > 200


def test_a_file_may_be_closed_by_a_finalizer_inside_a_change(make_fs, spy):
    fs = make_fs(block_size=4)
    fs._core.tasks.pool.max_threads = 0  # Its read-ahead stays queued.
    file = fs.open(spy.put("f", DATA), "rb")
    file.read(8)
    fs._core.blocks._change(file.close)
    assert fs.read_bytes(f"{spy.url}/f") == DATA


def test_a_thread_does_not_queue_for_a_lock_that_is_soon_free(monkeypatch):
    cache = StatCache(1.0, lambda: 0.0)
    entered, may_leave, pauses = threading.Event(), threading.Event(), []
    holder = threading.Thread(
        target=cache._change, args=[lambda: (entered.set(), may_leave.wait(2))]
    )

    def pause(seconds):
        pauses.append(seconds)
        may_leave.set()
        holder.join()

    monkeypatch.setattr(guarded, "time", types.SimpleNamespace(sleep=pause))
    holder.start()
    entered.wait()
    assert cache.lookup_or_compute("key", lambda: 1) == 1
    assert len(pauses) == 1


def test_an_invalidation_holds_though_its_wait_is_interrupted(monkeypatch):
    cache = StatCache(1.0, lambda: 0.0)
    cache.lookup_or_compute("key", lambda: "old")

    def interrupt(seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(guarded, "time", types.SimpleNamespace(sleep=interrupt))
        patch.setattr(cache, "_entrants", 1)
        cache.invalidate("key")
    assert cache.lookup_or_compute("key", lambda: "new") == "new"


@pytest.mark.parametrize("knows_stat", [False, True])
def test_a_handler_may_wait_for_threads_that_read_what_it_interrupted(
    make_fs, spy, monkeypatch, knows_stat
):
    monkeypatch.setattr(guarded, "MAIN_THREAD_SECONDS", 0)
    fs, path, results = make_fs(), spy.put("f", b"data"), []
    if knows_stat:
        fs.stat(path)

    def handler(operation, _):
        spy.before = lambda *request: None
        other = threading.Thread(target=lambda: results.append(fs.read_bytes(path)), daemon=True)
        other.start()
        other.join(20)
        results.append("handled")

    spy.before = handler
    assert fs.read_bytes(path) == b"data" and results == [b"data", "handled"]
