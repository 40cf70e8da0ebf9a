import contextlib
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.waiting import Child, until
from tffs._interpreter import forks

DATA = noise(3 << 20)


def test_a_child_forked_mid_transfer_reads_the_very_blocks_in_flight(make_fs, spy):
    fs, path = make_fs(), spy.put("f", DATA)
    file = fs.open(path, "rb")
    assert file.read(10) == DATA[:10]
    may_go_on = threading.Event()
    spy.before = lambda operation, path: may_go_on.wait(30)

    def in_the_child():
        spy.before = lambda operation, path: None
        return file.read() == DATA[10:] and fs.read_bytes(path) == DATA

    with ThreadPoolExecutor(1) as threads:
        stalled = threads.submit(file.read)  # It holds the file's lock, and claims on its blocks.
        until(lambda: len(spy.requests) >= 4)
        try:
            assert Child(in_the_child, seconds=10).result()
        finally:
            may_go_on.set()
        assert stalled.result() == DATA[10:]


def test_a_child_is_not_blocked_by_locks_that_were_taken_at_the_fork(make_fs, spy):
    fs, path = make_fs(), spy.put("f", DATA)
    fs.read_bytes(path)
    core = fs._core
    with core.blocks._lock, core.stats._lock:
        assert Child(lambda: fs.read_bytes(path) == DATA, seconds=10).result()


def test_a_child_inherits_the_warm_cache_and_counts_for_itself(make_fs, spy):
    fs, path = make_fs(), spy.put("f", DATA)
    fs.read_bytes(path)
    assert Child(lambda: (fs.read_bytes(path) == DATA, fs.metrics()["requests"])).result() == (1, 0)


def test_an_inherited_local_reader_has_a_position_of_its_own(make_fs, tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    with make_fs().open(tmp_path / "f", "rb") as file:
        file.read(100_000)
        assert Child(file.read).result() == file.read() == DATA[100_000:]


def test_an_inherited_read_many_goes_on_in_both_processes(make_fs, spy):
    files = make_fs().read_many([spy.put(str(n), b"%d" % n) for n in range(200)])
    next(files)
    assert Child(lambda: list(files)).result() == list(files) == [b"%d" % n for n in range(1, 200)]


def test_a_fork_waits_for_work_that_holds_it():
    inside, finished = threading.Event(), []

    def hold():
        with forks.hold_forks():
            inside.set()
            until(lambda: forks._forkers)
            finished.append(True)

    threading.Thread(target=hold).start()
    assert inside.wait(30)
    assert Child(lambda: finished).result() == [True]


@pytest.mark.parametrize("step", range(6))
def test_ctrl_c_on_the_way_into_a_hold_leaves_none(step):
    steps = iter(range(99))

    def interrupt(frame, event, argument):
        if event == "c_return" and frame.f_code.co_name == "hold_forks" and next(steps) == step:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        with forks.hold_forks():
            pass
    sys.setprofile(None)
    assert threading.get_ident() not in forks._holders.values()


def test_a_fork_whose_end_was_interrupted_does_not_stop_other_threads(monkeypatch):
    monkeypatch.setattr(forks, "_forkers", {})
    monkeypatch.setattr(forks, "_LONGEST_HOLD_SECONDS", -1)
    forks._before_fork()
    thread = threading.Thread(target=forks.hold_forks()(int), daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("transport", ["auto", "boto3"])
def test_children_forked_under_load_read_from_s3(make_fs, bucket, transport):
    fs = make_fs(options=bucket.options(transport=transport), memory_cache_size="1MiB")
    path, stop = bucket.put("f", DATA), threading.Event()

    def keep_reading():
        while not stop.is_set():
            assert fs.read_bytes(path) == DATA

    with ThreadPoolExecutor(2) as threads:
        load = [threads.submit(keep_reading) for _ in range(2)]
        try:
            assert all(Child(lambda: fs.read_bytes(path) == DATA).result() for _ in range(3))
        finally:
            stop.set()
        assert [reader.result() for reader in load] == [None, None]


def test_tasks_on_a_spawned_worker_share_one_cache(bucket):
    fs, path = tffs.FileSystem(options=bucket.options(), stat_ttl=600), bucket.put("f", b"x")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert list(worker.map(fs.read_bytes, [path] * 3)) == [b"x"] * 3
        metrics = worker.submit(fs.metrics).result()
    assert metrics["requests"] - metrics["hedges"] == 1
