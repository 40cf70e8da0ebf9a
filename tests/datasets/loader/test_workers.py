"""A Loader's worker processes: their lives, their errors, and the arguments that torch has too."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from functools import partial
from itertools import islice

import psutil
import pytest

import tffs
from tests.support.programs import output_of, program
from tests.support.waiting import until
from tffs.datasets import IndexedDataset, Loader
from tffs.datasets.loader import pool

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "fork")


@pytest.fixture
def numbers(spy):
    return IndexedDataset(spy.put("numbers", b"".join(b"%d\n" % n for n in range(30))))


def with_process(samples):
    return os.getpid(), samples


def test_persistent_workers_serve_every_pass_and_end_with_their_loader(numbers):
    options = {"batch_size": 3, "shuffle": True, "collate_fn": with_process}
    loader = Loader(numbers, num_workers=2, persistent_workers=True, **options)
    plain = Loader(numbers, **options)
    processes = set()
    for stop in (1, 3, None, None):  # A look, a pass that is left, its rest, and a whole one.
        own, batches = zip(*islice(loader, stop), strict=True)
        assert list(batches) == [samples for _, samples in islice(plain, stop)]
        processes.update(own)
    assert processes == {child.pid for child in multiprocessing.active_children()}
    assert len(processes) == 2

    assert not processes & {process for process, _ in pickle.loads(pickle.dumps(loader))}
    outer = iter(loader)
    first = list(islice(outer, 2))
    assert len(list(loader)) == 10
    assert sorted(n for _, samples in (*first, *outer) for n in samples) == sorted(numbers)
    del loader, outer
    gc.collect()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("factor", "submitted"), [(1, 3), (None, 5), (4, 9)])
def test_each_worker_has_prefetch_factor_batches_in_hand(numbers, monkeypatch, factor, submitted):
    calls, submit = [], pool.WorkerPool.submit
    monkeypatch.setattr(pool.WorkerPool, "submit", lambda *given: calls.append(submit(*given)))
    next(iter(Loader(numbers, batch_size=1, num_workers=2, transform=int, prefetch_factor=factor)))
    assert len(calls) == submitted


def test_worker_init_fn_runs_once_in_each_worker_and_its_error_is_raised(numbers):
    seen = []
    options = {"batch_size": 5, "num_workers": 2, "collate_fn": lambda _: seen}
    assert list(Loader(numbers, worker_init_fn=seen.append, **options)) == [[0], [1]] * 3
    with pytest.raises(ZeroDivisionError):
        list(Loader(numbers, worker_init_fn=lambda worker: 1 / worker, **options))


def test_a_repeated_sample_that_fills_a_batch_is_made_in_a_worker_too():
    opened = []
    options = {"batch_size": 1, "num_workers": 2, "rank": 1, "world_size": 2}
    loader = Loader(range(3), worker_init_fn=opened.append, transform=lambda _: opened, **options)
    assert list(loader) == [[[0]], [[0]]]


class OddError(Exception):
    def __init__(self, one, other):
        super().__init__(one + other)


def fail_in_worker(how, line):
    if line == "6" and how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if line == "6" and how == "does not pickle":
        return (each for each in line)
    if line == "6" and how == "raises oddly":
        raise OddError("a", "b")
    return 1 // (int(line) - 6)


@pytest.mark.parametrize(
    ("how", "error", "words"),
    [
        ("raises", ZeroDivisionError, "in fail_in_worker"),
        ("raises oddly", RuntimeError, "OddError: ab"),
        ("does not pickle", TypeError, "generator"),
        ("dies", RuntimeError, "the code -9"),
    ],
)
def test_a_worker_that_fails_ends_the_pass_and_leaves_nothing_behind(numbers, how, error, words):
    transform = partial(fail_in_worker, how)
    loader = Loader(
        numbers, batch_size=2, num_workers=2, transform=transform, persistent_workers=True
    )
    received = []
    with pytest.raises(error, match=words) as raised:
        received.extend(sample for batch in loader for sample in batch)
    assert not multiprocessing.active_children(), raised
    assert loader.stats()["samples"] == len(received) == 6


def test_a_failed_request_is_raised_at_its_own_batch(spy):
    dataset = IndexedDataset([spy.put(name, b"1\n2\n") for name in "abc"])
    spy.delete("c")
    batches = iter(Loader(dataset, batch_size=2, num_workers=2, transform=int))
    assert list(islice(batches, 2)) == [[1, 2]] * 2
    with pytest.raises(tffs.FileChangedError):
        next(batches)
    assert not multiprocessing.active_children()


def test_batches_may_outgrow_their_samples_and_passes_leak_nothing(spy):
    sizes = [1, 3_000_000, 10, 50_000, 9_000_000, 1, 1, 200_000]
    dataset = IndexedDataset(spy.put("a", b"".join(b"%d\n" % size for size in sizes)))
    loader = Loader(dataset, batch_size=1, num_workers=1, transform=lambda n: b"x" * int(n))
    assert list(loader) == [[b"x" * size] for size in sizes]
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(3):
        next(iter(loader))
    assert len(os.listdir("/dev/fd")) <= before
    assert "tffs-loader" not in [thread.name for thread in threading.enumerate()]


JOB = """
import multiprocessing, os
from tffs.datasets import IndexedDataset, Loader, loader

os.setsid()  # The signals go to this program's own group.
tffs.write_bytes(path, b"0\\n" * 12 + b"1000\\n" * 4)
options = {"batch_size": 1, "num_workers": 2, "persistent_workers": True}
"""

IS_SIGNALLED = """
class Transform:
    __call__ = int

    def __reduce__(self):  # A spawned worker is signalled as it starts.
        return eval, ("__import__('signal').raise_signal(15) or int",)

os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGTERM))
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
    signal.signal(number, lambda number, frame: print(number))
for method, number in ("fork", signal.SIGUSR1), ("fork", signal.SIGINT), ("forkserver", 15):
    multiprocessing.set_start_method(method, force=True)
    batches = iter(Loader(IndexedDataset(path), transform=Transform(), **options))
    next(batches)
    os.killpg(0, number)
    assert len(list(batches)) == 15
"""


def test_workers_outlive_signals_to_the_group_and_run_no_handler(tmp_path):
    heard = output_of(JOB + IS_SIGNALLED, tmp_path / "a.txt").split()
    assert list(map(int, heard)) == [signal.SIGUSR1, signal.SIGINT, signal.SIGTERM]


HAS_STUCK_WORKERS = """
multiprocessing.set_start_method("fork")
loader.pool._GRACE_SECONDS = 0.01
batches = iter(Loader(IndexedDataset(path), transform=lambda n: time.sleep(int(n)), **options))
for _ in range(12):
    next(batches)
print(*(child.pid for child in multiprocessing.active_children()))
input()
"""


@pytest.mark.parametrize("ending", [None, signal.SIGKILL])
def test_busy_workers_neither_hold_up_their_parent_nor_outlive_it(tmp_path, ending):
    def has_ended(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with program(JOB + HAS_STUCK_WORKERS, tmp_path / "a.txt") as job:
        workers = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        if ending:
            job.send_signal(ending)
        assert job.communicate(None if ending else "\n", timeout=60) == ("", "")
    assert job.returncode == -(ending or 0) and len(workers) == 2
    until(lambda: all(map(has_ended, workers)))
