"""How bytes become parts, how much memory that takes, and what a failure leaves."""

import contextlib
import gc
import io
import mmap
import random
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.object_store import _ObjectUpload
from tffs.core.write import parts
from tffs.plugin import path_error, transient

MIB = 1 << 20
PATIENCE = 30


@pytest.fixture
def fs(make_fs, monkeypatch):
    """With room for four parts in flight."""
    monkeypatch.setattr(parts, "in_flight", parts.InFlight())
    made = make_fs()
    made._core.budget.parts_in_flight = 4 * MIB
    return made


def on(wanted, action):
    return lambda operation, path: operation == wanted and action()


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize(
    ("size", "requests"),
    [
        (0, {"put": 1}),
        (MIB, {"put": 1}),
        (MIB + 1, {"part": 2, "commit": 1}),
        (3 * MIB, {"part": 3, "commit": 1}),
    ],
)
def test_a_file_takes_the_fewest_requests(fs, objects, size, requests):
    data = noise(size)
    fs.write_bytes(f"{objects.url}/whole", data)
    assert objects.counts() == requests
    objects.log.clear()
    with fs.open(f"{objects.url}/pieces", "wb") as file:
        for start in range(0, size, 300_001):
            file.write(data[start : start + 300_001])
    assert objects.counts() == requests
    assert objects.get("whole") == objects.get("pieces") == data


def test_the_callers_buffer_may_be_reused_after_write(fs, objects):
    gate = threading.Event()
    objects.before = on("part", lambda: gate.wait(PATIENCE))
    buffer = bytearray(b"a" * 3 * MIB)
    with fs.open(f"{objects.url}/f", "wb") as file:
        file.write(buffer)
        buffer[:] = b"b"
        gate.set()
    assert objects.get("f") == b"a" * 3 * MIB


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_kept_and_copied_writes_stays_in_order(fs, objects, seed):
    chance, data = random.Random(seed), noise(MIB * (1 + seed % 4 * 2), seed)
    source = io.BytesIO(data)
    with fs.open(f"{objects.url}/f", "wb") as file:
        while piece := source.read(chance.choice([9, 70_000, 300_000, MIB // 2, MIB + 1])):
            reused = bytearray(piece)
            file.write(chance.choice([piece, piece, reused, memoryview(reused).toreadonly()]))
            reused[:] = bytes(len(reused))
    assert objects.get("f") == data


def test_bytes_are_written_with_no_copy(fs, objects):
    piece = bytes(MIB // 4)
    with fs.open(f"{objects.url}/f", "wb") as file:
        tracemalloc.start()
        try:
            for _ in range(3):
                file.write(piece)
            assert tracemalloc.get_traced_memory()[1] < len(piece)
        finally:
            tracemalloc.stop()


def test_threads_that_share_a_writer_never_split_a_write(fs, objects):
    objects.part_size = 1000
    records = [bytes([n]) * 333 for n in range(200)]
    with fs.open(f"{objects.url}/f", "wb") as file, ThreadPoolExecutor(8) as pool:
        list(pool.map(file.write, records))
    data = objects.get("f")
    assert sorted(data[at : at + 333] for at in range(0, len(data), 333)) == records


def test_an_open_writer_holds_about_what_it_was_given(fs, objects):
    tracemalloc.start()
    try:
        files = [fs.open(f"{objects.url}/{n}", "wb") for n in range(40)]
        for file in files:
            file.write(bytes(10_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    for file in files:
        file.discard()
    assert peak < MIB


def test_writers_in_many_threads_keep_their_own_bytes(fs, objects):
    objects.part_size = 200_000

    def write(seed):
        chance, data = random.Random(seed), io.BytesIO(noise(700_000, seed))
        with fs.open(f"{objects.url}/{seed}", "wb") as file:
            while piece := data.read(chance.randrange(1, 40_000)):
                file.write(piece)
                time.sleep(0)  # Lets the others in.
            if seed % 4 == 0:
                file.discard()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(write, range(24)))
    kept = {str(seed): noise(700_000, seed) for seed in range(24) if seed % 4}
    assert {name: objects.get(name) for name in objects.names()} == kept


def test_an_idle_writer_leaves_all_the_room_in_flight_to_others(fs, objects):
    with fs.open(f"{objects.url}/idle", "wb") as idle:
        idle.write(bytes(4 * MIB + 1))
        assert all(task.wait(PATIENCE) for task in idle._session._sending.values())
        objects.before = on("part", threading.Barrier(4, timeout=PATIENCE).wait)
        with fs.open(f"{objects.url}/busy", "wb") as busy:
            busy.write(bytes(4 * MIB))
        objects.before = lambda operation, path: None
    assert objects.names() == ["busy", "idle"]


def test_a_stalled_writer_holds_only_the_bound_and_others_still_finish(fs, objects):
    gate, senders = threading.Event(), set()

    def stall_or_note(operation, path):
        if path.endswith("stalled"):
            gate.wait(PATIENCE)
        else:
            senders.add(threading.get_ident())

    objects.before = stall_or_note
    with fs.open(f"{objects.url}/stalled", "wb") as stalled:
        stalled.write(bytes(4 * MIB + 1))
        with fs.open(f"{objects.url}/other", "wb") as other:
            other.write(noise(3 * MIB))
        assert objects.names() == ["other"]
        gate.set()
    assert senders == {threading.get_ident()}
    assert objects.get("other") == noise(3 * MIB)


def test_large_parts_go_in_parallel_from_the_callers_own_memory(fs, objects):
    objects.part_size, data = 3 * MIB, noise(12 * MIB)
    objects.before = on("part", threading.Barrier(4, timeout=PATIENCE).wait)
    fs.write_bytes(f"{objects.url}/whole", data)
    tffs.save_tensors(f"{objects.url}/model", {"w": numpy.ones(11 * MIB, "u1")}, fs=fs)
    with fs.open(f"{objects.url}/streamed", "wb") as file:
        file.write(reused := bytearray(data + b"+"))
        reused[:] = bytes(len(reused))
        objects.before = lambda operation, path: None
    assert (objects.get("whole"), objects.get("streamed")) == (data, data + b"+")


@pytest.mark.parametrize("step", [300_000, 600_000, MIB, 3 * MIB + 1])
def test_an_upload_that_is_in_order_gets_parts_of_its_size(fs, objects, monkeypatch, step):
    sizes, write = [], _ObjectUpload.write
    monkeypatch.setattr(_ObjectUpload, "parallel", False)
    monkeypatch.setattr(
        _ObjectUpload, "write", lambda *call: sizes.append(len(call[2])) or write(*call)
    )
    data = noise(4 * MIB + 5)
    with fs.open(f"{objects.url}/f", "wb") as file:
        for start in range(0, len(data), step):
            file.write(reused := bytearray(data[start : start + step]))
            reused[:] = bytes(len(reused))
    fs.write_bytes(f"{objects.url}/g", data)
    assert sizes == [MIB, MIB, MIB, MIB, 5] * 2
    assert objects.get("f") == objects.get("g") == data


def test_a_transient_failure_of_a_part_is_retried(fs, objects):
    failures = [transient(path_error(ConnectionError, "f")) for _ in range(3)]
    objects.before = on("part", lambda: failures and raising(failures.pop())())
    fs.write_bytes(f"{objects.url}/f", noise(MIB + 1))
    assert objects.get("f") == noise(MIB + 1)
    assert objects.counts() == {"part": 5, "commit": 1}


def test_after_a_failed_write_close_raises_and_publishes_nothing(fs, objects):
    objects.before = on("part", raising(path_error(PermissionError, "f")))
    file = fs.open(f"{objects.url}/f", "wb")
    with pytest.raises(PermissionError):
        file.write(bytes(8 * MIB))
    objects.before = lambda operation, path: None
    for use in (lambda: file.write(b"more"), file.close):
        with pytest.raises(OSError, match="given up earlier"):
            use()
    assert (objects.names(), objects.counts()["abort"]) == ([], 1)


def test_a_failed_clean_up_does_not_hide_the_real_error(fs, objects, caplog):
    objects.before = on("abort", raising(path_error(PermissionError, "f")))
    with pytest.raises(ZeroDivisionError), fs.open(f"{objects.url}/f", "wb"):
        raise ZeroDivisionError
    assert "Could not clean up" in caplog.text


@pytest.mark.parametrize("ending", ["ctrl-c", "collected"])
def test_a_hurried_end_returns_at_once_and_aborts_after_the_running_parts(fs, objects, ending):
    started, gate, aborted = threading.Event(), threading.Event(), threading.Event()

    def step_in(operation, path):
        if operation == "part":
            started.set()
            gate.wait(PATIENCE)
        elif operation == "abort":
            aborted.set()

    objects.before = step_in
    file = fs.open(f"{objects.url}/f", "wb")
    file.write(bytes(MIB + MIB // 2))
    assert started.wait(PATIENCE)
    if ending == "ctrl-c":
        with pytest.raises(KeyboardInterrupt), file:
            raise KeyboardInterrupt
    del file
    assert not aborted.is_set()
    gate.set()
    assert aborted.wait(PATIENCE)
    assert objects.names() == []


def test_a_failed_write_lets_go_of_the_callers_memory(fs, objects):
    objects.before = on("part", lambda: raising(path_error(PermissionError, "f"))())
    memory = mmap.mmap(-1, 2 * MIB)
    with contextlib.suppress(PermissionError):
        fs.write_bytes(f"{objects.url}/f", memory)
    gc.collect()
    memory.close()  # BufferError while any view of it is left.
    assert objects.names() == []
