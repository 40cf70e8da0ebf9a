import contextlib
import gc
import itertools
import os
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.waiting import until
from tffs.core.runtime import Task
from tffs.plugin import Download, path_error, transient

MIB = 1 << 20
DATA = noise(10_000)


@pytest.fixture(params=["local", "cached local", "remote", "uncached remote"])
def place(request, make_fs, spy, tmp_path):
    fs = make_fs(
        block_size=1000,
        memory_cache_size=0 if request.param == "uncached remote" else 12_000,
        options={"file": {"cache": request.param == "cached local"}},
    )
    path = f"{tmp_path if 'local' in request.param else spy.url}/f"
    fs.write_bytes(path, DATA)
    return fs, path


RANGES = list(itertools.product([0, 999, 1000, 9999, 10_000, 1 << 62], [0, 1, 1001, 5000, 1 << 62]))


def test_a_range_is_cut_at_the_end_of_the_file(place):
    fs, path = place
    expected = [DATA[offset : offset + length] for offset, length in RANGES]
    assert [fs.read_bytes(path, *span) for span in RANGES] == expected
    assert fs.read_ranges(path, RANGES) == expected
    assert fs.read_ranges(path, [(5, 9), (0, 7), (5, 9)]) == [DATA[5:14], DATA[:7], DATA[5:14]]
    assert fs.read_ranges(path, []) == []


def test_read_into_fills_any_array_and_leaves_what_is_past_the_end(place):
    fs, path = place
    array = np.full((50, 50), 7, np.float32)
    assert fs.read_into(path, array, offset=4000) == 6000
    assert array.tobytes()[:6000] == DATA[4000:] and (array.flat[1500:] == 7).all()


def test_bad_arguments_are_refused(place):
    fs, path = place
    for call in (lambda: fs.read_bytes(path, -1), lambda: fs.read_ranges(path, [(0, -1)])):
        with pytest.raises(ValueError, match=f"negative.*{path}"):
            call()
    for buffer in (b"frozen", np.zeros((4, 4))[:, 0]):
        with pytest.raises(TypeError, match="writable and C-contiguous"):
            fs.read_into(path, buffer)
    with pytest.raises(TypeError, match="list of paths"):
        fs.read_many(path)


def test_a_missing_file_and_a_directory_are_named(place):
    fs, path = place
    for wrong, kind in ((path + "x", FileNotFoundError), (path[:-2], IsADirectoryError)):
        with pytest.raises(kind, match=wrong):
            fs.read_bytes(wrong)


def test_a_filesystem_sees_its_own_writes_at_once(place):
    fs, path = place
    fs.read_bytes(path)
    fs.write_bytes(path, b"new")
    assert (fs.read_bytes(path), fs.stat(path).size) == (b"new", 3)


def test_another_writers_change_shows_within_the_ttl_or_on_invalidate(make_fs, spy, clock):
    fs, path = make_fs(stat_ttl=5), spy.put("d/f", b"1")
    seen = [fs.read_bytes(path)]
    spy.put("d/f", b"2")
    for seconds in (5, 0.01):
        clock.tick(seconds)
        seen.append(fs.read_bytes(path))
    for content, forgotten in ((b"3", path), (b"4", f"{spy.url}/d"), (b"5", None)):
        spy.put("d/f", content)
        fs.invalidate(forgotten)
        seen.append(fs.read_bytes(path))
    assert b"".join(seen) == b"112345"


def test_missing_is_never_cached(make_fs, spy):
    fs = make_fs()
    assert not fs.exists(f"{spy.url}/f")
    assert fs.exists(spy.put("f", b""))


@pytest.mark.parametrize("budget", [0, "64MiB"])
def test_a_change_in_the_middle_of_a_call_starts_it_again_unseen(make_fs, spy, budget):
    path, new = spy.put("f", noise(4 * MIB, 1)), noise(4 * MIB, 2)
    turns = itertools.count(1)
    spy.before = lambda operation, _: next(turns) == 2 and spy.put("f", new)
    assert make_fs(memory_cache_size=budget).read_bytes(path) == new


def test_a_file_that_never_holds_still_is_reported(make_fs, spy):
    spy.before = lambda operation, _: spy.put("f", bytes(2 * MIB))
    with pytest.raises(tffs.FileChangedError):
        make_fs().read_bytes(spy.put("f", b""))


def test_a_local_file_rewritten_in_place_is_not_read_as_a_mix(make_fs, tmp_path):
    path = tmp_path / "f"
    path.write_bytes(b"aaaa")
    core = make_fs()._core
    with core.snapshots.pin(core.locate(path)) as snapshot:
        assert snapshot.read(0, 2) == b"aa"
        path.write_bytes(b"bbbb")
        os.utime(path, ns=(1, 1))
        with pytest.raises(tffs.FileChangedError):
            snapshot.read(2, 2)


def test_a_broken_body_resumes_at_its_offset(make_fs, spy):
    class Broken:
        def __init__(self, download):
            self.download, self.left, self.close = download, 3000, download.close

        def readinto(self, buffer):
            if not self.left:
                raise transient(path_error(ConnectionError, "f"))
            count = self.download.readinto(buffer[: self.left])
            self.left -= count
            return count

    spy.wrap_download = lambda download: Download(download.stat, Broken(download))
    fs = make_fs()
    assert fs.read_bytes(spy.put("f", DATA)) == DATA
    assert [offset for _, offset, _ in spy.reads] == [0, 3000, 6000, 9000]
    assert (fs.metrics()["retries"], fs.metrics()["bytes_fetched"]) == (3, len(DATA))


def test_neighbouring_ranges_share_a_request_and_distant_ones_go_in_parallel(make_fs, spy):
    fs, path = make_fs(block_size=1000), spy.put("f", noise(MIB))
    fs.stat(path)
    together = threading.Barrier(3, timeout=30)
    spy.before = lambda operation, path: together.wait()
    fs.read_ranges(path, [(900_000, 5), (1500, 10), (2500, 10), (500_000, 5)])
    assert sorted(read[1:] for read in spy.reads) == [
        (1000, 2000),
        (500_000, 1000),
        (900_000, 1000),
    ]


def test_a_bulk_read_uses_the_memory_tier_but_adds_nothing(make_fs, spy):
    data = noise(8 * MIB)
    fs, path = make_fs(memory_cache_size="16MiB"), spy.put("f", data)
    fs.read_bytes(path, 3 * MIB, MIB)
    assert fs.read_bytes(path) == data
    assert (fs.metrics()["bytes_fetched"], fs.metrics()["bytes_cached"]) == (8 * MIB, MIB)


def test_nothing_is_written_to_a_buffer_after_its_call_has_failed(make_fs, spy, monkeypatch):
    fs, path = make_fs(memory_cache_size=0), spy.put("f", b"\1" * 4 * MIB)
    fs.stat(path)
    may_go_on = threading.Event()

    def before(operation, path):
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        may_go_on.wait(30)

    def interrupted(task, timeout=None):
        raise KeyboardInterrupt

    monkeypatch.setattr(Task, "wait", interrupted)
    spy.before = before
    buffer = bytearray(4 * MIB)
    with pytest.raises(KeyboardInterrupt):
        fs.read_into(path, buffer)
    may_go_on.set()
    pool = fs._core.tasks.pool
    until(lambda: pool._spare == pool._threads)
    assert not any(buffer)


def test_read_many_keeps_the_order_at_one_request_a_small_file(make_fs, spy):
    contents = [noise(n * 7, n) for n in range(300)]
    paths = [spy.put(str(n), content) for n, content in enumerate(contents)]
    assert list(make_fs().read_many(iter(paths))) == contents
    assert len(spy.requests) == 300


def test_read_many_of_large_files_stays_within_its_bound(make_fs, spy):
    data = bytes(48 * MIB)
    fs = make_fs(memory_cache_size=0)
    files = fs.read_many([spy.put(str(n), data) for n in range(12)])
    assert next(files) == data
    pool = fs._core.tasks.pool
    until(lambda: pool._spare == pool._threads)
    assert fs.metrics()["bytes_fetched"] <= (2 * 48 + 12) * MIB
    assert next(files) == data


def test_read_many_raises_in_the_failed_files_turn(make_fs, spy):
    files = make_fs().read_many([spy.put("a", b"a"), f"{spy.url}/gone", spy.put("c", b"c")])
    assert next(files) == b"a"
    with pytest.raises(FileNotFoundError, match="gone"):
        next(files)


def test_read_many_does_not_take_none_for_the_end(make_fs, spy):
    with pytest.raises(TypeError):
        list(make_fs().read_many([None, spy.put("a", b"a")]))


def test_a_failed_bulk_read_does_not_keep_its_destination_alive(make_fs, spy):
    fs, path = make_fs(memory_cache_size=0), spy.put("f", bytes(4 * MIB))
    fs.stat(path)
    spy.before = lambda operation, path: 1 / 0
    array = np.zeros(4 * MIB, np.uint8)
    alive = weakref.ref(array)
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            fs.read_into(path, array)
        del array
        until(lambda: alive() is None, seconds=5)
    finally:
        gc.enable()


def test_an_open_file_fetches_nothing_from_a_store_that_has_become_another(make_fs, spy):
    fs, path = make_fs(block_size=100), spy.put("f", DATA)
    file = fs.open(path, "rb")
    file.read(1)
    fs._core.locate(path).store.plugin.store_id = lambda: "the real one, after a mock"
    with pytest.raises(tffs.FileChangedError, match="store"):
        file.read()
    assert len(spy.requests) == 1


def test_prefetch_falls_back_to_memory_if_the_disk_tier_is_unusable(make_fs, spy):
    fs, path = make_fs(disk_cache_dir=os.devnull), spy.put("f", DATA)
    fs.prefetch(path)
    assert (fs.read_bytes(path), fs.metrics()["bytes_fetched"]) == (DATA, len(DATA))


def test_prefetch_with_no_disk_tier_fills_memory(make_fs, spy):
    fs = make_fs(memory_cache_size="16MiB")
    paths = [spy.put("large", noise(7 * MIB)), spy.put("small", b"x"), spy.put("empty", b"")]
    fs.prefetch(paths)
    spy.requests.clear()
    assert [len(data) for data in fs.read_many(paths)] == [7 * MIB, 1, 0]
    assert not spy.requests


@pytest.mark.parametrize("files", [1, 3, 64])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_prefetch_fetches_only_what_fits_and_says_so(make_fs, spy, tmp_path, caplog, tier, files):
    directory = tmp_path if tier == "disk" else None
    fs = make_fs(disk_cache_dir=directory, block_size="64KiB", **{f"{tier}_cache_size": 4 * MIB})
    data = bytes(16 * MIB // files)
    paths = [spy.put(str(number), data) for number in range(files)]
    fs.prefetch(paths)
    fetched = fs.metrics()["bytes_fetched"]
    assert 3.5 * MIB < fetched <= 4 * MIB
    [message] = caplog.messages
    assert f"{tier}_cache_size" in message and paths[fetched // len(data)] in message
    for index, path in enumerate(paths[: -(-fetched // len(data))]):
        fs.read_bytes(path, 0, fetched - index * len(data))
    assert fs.metrics()["bytes_fetched"] == fetched


def test_prefetch_makes_one_request_for_a_small_file_and_follows_a_change(make_fs, spy, caplog):
    fs, paths = make_fs(), [spy.put(str(number), b"old") for number in range(5)]
    fs.prefetch(paths[1:])
    assert len(spy.requests) == 4
    fs.stat(paths[0])
    spy.put("0", DATA)
    fs.prefetch(paths)
    spy.requests.clear()
    assert (fs.read_bytes(paths[0]), spy.requests, caplog.messages) == (DATA, [], [])


def test_small_files_keep_to_the_budget_with_their_bookkeeping(make_fs, spy):
    fs = make_fs(memory_cache_size=4 * MIB)
    paths = [spy.put(f"{number:05}.jpg", noise(1024)) for number in range(1700)]
    fs.read_bytes(paths.pop())
    tracemalloc.start()
    try:
        for path in paths:
            fs.read_bytes(path)
        spy.requests.clear()
        spy.reads.clear()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.5 < taken / fs.metrics()["bytes_cached"] <= 1


def test_a_small_budget_keeps_fewer_stats(make_fs, objects):
    for number in range(12_000):
        objects.put(f"{number:05}")
    for budget, requests in (("16MiB", 1), ("64MiB", 0)):
        fs = make_fs(memory_cache_size=budget)
        fs.stat(f"{objects.url}/{fs.listdir(objects.url)[0]}")
        assert fs.metrics()["requests_stat"] == requests


def test_invalidating_a_file_goes_through_no_other_entries(make_fs, spy, monkeypatch):
    fs, paths = make_fs(), [spy.put(name, b"old") for name in ("d/f", "d/f2", "e", "e/x/y")]
    assert list(fs.read_many(paths)) == [b"old"] * 4
    for path in paths:
        spy.put(path.removeprefix(spy.url + "/"), b"new")
    fs.invalidate(paths[2])  # A file that is also a prefix.
    monkeypatch.setattr(fs._core.stats, "invalidate_where", None)
    monkeypatch.setattr(fs._core.blocks, "drop_where", None)
    fs.invalidate(paths[0])
    fs.invalidate(paths[2])  # Nothing below it is cached now.
    assert list(fs.read_many(paths)) == [b"new", b"old", b"new", b"new"]


def test_old_blocks_leave_memory_with_no_read(make_fs, spy, clock):
    fs = make_fs(max_block_age=10)
    fs.read_bytes(spy.put("f", DATA))
    assert fs.metrics()["bytes_cached"] == len(DATA)
    clock.tick(11)
    until(lambda: not fs.metrics()["bytes_cached"])


def test_cold_ranges_are_all_asked_for_in_the_first_round_trip(make_fs, spy):
    data, together = noise(MIB), threading.Barrier(5, timeout=30)
    spy.before = lambda operation, path: together.wait()
    ranges = [(offset, 10) for offset in range(0, MIB, 250_000)]
    found = make_fs(block_size=1000).read_ranges(spy.put("f", data), ranges)
    assert (found, len(spy.requests)) == ([data[at : at + 10] for at, _ in ranges], 5)


@pytest.mark.parametrize("old_range", [0, 1])
def test_cold_ranges_that_meet_two_versions_give_one(make_fs, spy, old_range):
    old, new, replaced = noise(9000, 1), noise(9000, 2), threading.Event()
    fs, path = make_fs(block_size=1000), spy.put("f", old)
    plugin = fs._core.locate(path).store.plugin
    read = plugin.read

    def read_old_first(path, offset, *rest):
        if offset != old_range * 5000:
            assert replaced.wait(30)
        download = read(path, offset, *rest)
        if not replaced.is_set():
            spy.put("f", new)
            replaced.set()
        return download

    plugin.read = read_old_first
    assert fs.read_ranges(path, [(0, 9), (5000, 9)]) == [new[:9], new[5000:5009]]
