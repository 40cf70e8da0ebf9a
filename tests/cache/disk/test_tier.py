"""The disk tier, as a FileSystem uses it. A new FileSystem stands for a new process."""

import itertools
import os
import random
import resource
import shutil
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.invariants import bytes_on_disk, entry_files
from tests.support.waiting import Child, until
from tffs.cache.disk import Entries, heartbeats, tier
from tffs.cache.names import FileKey
from tffs.core.read import disk_tier

BLOCK = 3900  # With its header, a block takes one page.
PAGE = 4096
DATA = noise(10 * BLOCK + 7)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def process(make_fs, directory):
    ticks = itertools.count(1_700_000_000 * 10**9, 1000)

    def start(pages=1000, **settings):
        settings = {"memory_cache_size": 0, "block_size": BLOCK, **settings}
        fs = make_fs(disk_cache_dir=directory, disk_cache_size=pages * PAGE, **settings)
        fs._core.disk.clock = ticks.__next__
        return fs

    return start


def fetched_by(fs, *paths, expected=None):
    before = fs.metrics()["bytes_fetched"]
    for path in paths:
        data = fs.read_bytes(path)
        assert expected is None or data == expected
    return fs.metrics()["bytes_fetched"] - before


@pytest.mark.parametrize("first", [0, "1MiB"])
@pytest.mark.parametrize("second", [0, "1MiB"])
def test_a_later_process_fetches_nothing(process, spy, first, second):
    path = spy.put("f", DATA)
    assert fetched_by(process(memory_cache_size=first), path, expected=DATA) == len(DATA)
    later = process(memory_cache_size=second)
    assert fetched_by(later, path, expected=DATA) == 0
    assert later.read_ranges(path, [(5, BLOCK), (9, 3)]) == [DATA[5 : 5 + BLOCK], DATA[9:12]]


def test_only_the_missing_blocks_are_fetched(process, spy):
    path = spy.put("f", DATA)
    process().read_bytes(path, 3 * BLOCK + 1, BLOCK)
    assert fetched_by(process(), path, expected=DATA) == len(DATA) - 2 * BLOCK


def test_a_new_version_never_gets_the_old_blocks(process, spy):
    path = spy.put("f", DATA)
    process().read_bytes(path)
    spy.put("f", DATA[::-1])
    assert process().read_bytes(path) == DATA[::-1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: data[:-100] + bytes(100),
        lambda data, other: data[: len(data) // 2],
        lambda data, other: b"",
        lambda data, other: data[:7] + b"\x03" + data[8:],
        lambda data, other: other,
    ],
    ids=["flipped bit", "zeroed tail", "torn", "empty", "newer format", "another block"],
)
def test_a_bad_block_is_a_miss_and_is_mended(process, spy, directory, damage):
    path = spy.put("f", DATA)
    process().read_bytes(path)
    entry = max(entry_files(directory), key=os.path.getsize)
    others, last = entry.read_bytes()[: 7 * PAGE], entry.read_bytes()[7 * PAGE :]
    entry.write_bytes(others + damage(last, others[:PAGE]))
    assert [fetched_by(process(), path, expected=DATA) for _ in range(2)] == [BLOCK, 0]


def test_an_entry_with_holes_is_charged_for_what_it_holds(process, spy, directory):
    fs, path = process(), spy.put("f", DATA)
    assert fs.read_bytes(path, 6 * BLOCK, 1) + fs.read_bytes(path, 3 * BLOCK, 1)
    assert fs._core.disk.usage().size == bytes_on_disk(directory) == 3 * PAGE
    next(directory.rglob("index.sqlite")).unlink()
    assert fs._core.disk.usage().size == 3 * PAGE
    assert fetched_by(fs, path, expected=DATA) == len(DATA) - 2 * BLOCK
    assert fs._core.disk.usage().size == bytes_on_disk(directory) == 11 * PAGE


@pytest.mark.parametrize("step", [7, 1000, BLOCK + 1])
def test_blocks_on_disk_fill_pieces_of_any_size(process, spy, step):
    fs, path = process(), spy.put("f", DATA)
    fs.prefetch(path)
    for length in (step - 1, step, step + 1):  # With gaps, edge to edge, and overlapping.
        offsets = range(0, len(DATA), step)[::-1]
        pieces = fs.read_ranges(path, [(offset, length) for offset in offsets])
        assert pieces == [DATA[offset : offset + length] for offset in offsets]
    assert fs.metrics()["bytes_fetched"] == len(DATA)


def test_an_entry_of_format_2_still_reads(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "disk-tier-v2", tmp_path / "root")
    entries = Entries(str(tmp_path / "root"), FileKey(("store", "s3://b/é"), "etag", 12), 8)
    data = memoryview(bytearray(12))
    assert entries.read_into(0, [[data[:8]], [data[8:]]], now=1) == 2
    assert data == b"0123456789ab"


def test_a_damaged_or_deleted_index_is_rebuilt_from_the_files(process, spy, directory):
    path = spy.put("f", DATA)
    process().read_bytes(path)
    [index] = directory.rglob("index.sqlite")
    index.write_bytes(noise(9000))
    assert process()._core.disk.usage()[:2] == (2, 11 * PAGE)
    index.unlink()
    assert process()._core.disk.usage()[:2] == (2, 11 * PAGE)


def test_a_flipped_bit_anywhere_in_the_index_fails_nothing(process, spy, directory, caplog):
    old, new, copied = (spy.put(name, DATA) for name in "abc")

    def fill(fs):
        assert fs.read_bytes(old) == DATA
        fs.release_path(fs.cached_path(copied))

    fill(fs := process(pages=30))
    disk, rng = fs._core.disk, random.Random(0)
    index = Path(disk.root, "index.sqlite")
    for _ in range(30):
        disk.close()
        data = bytearray(index.read_bytes())
        pages = [range(start, start + PAGE) for start in range(0, len(data), PAGE)]
        data[rng.choice([at for at in rng.choice(pages) if data[at]])] ^= 1 << rng.randrange(8)
        index.write_bytes(data)
        if rng.random() < 0.5:
            assert fs.read_bytes(new) == DATA
            fs.release_path(fs.cached_path(new))
        disk.clear()
        assert disk.usage().size == bytes_on_disk(directory) == 0
        assert not os.listdir(f"{disk.root}/files")
        fill(fs)
    assert not caplog.records


def test_the_directory_may_be_deleted_while_in_use(process, spy, directory, caplog):
    path, fs = spy.put("f", DATA), process()
    fs.read_bytes(path)
    shutil.rmtree(directory)
    assert [fetched_by(fs, path, expected=DATA) for _ in range(2)] == [len(DATA), 0]
    assert not caplog.records


def test_it_is_private_and_deletes_only_its_own_files(process, spy, directory):
    fs = process(pages=12)
    fs.read_bytes(spy.put("f", DATA))
    [root] = directory.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in [root, *entry_files(directory)])
    folder = entry_files(directory)[0].parent
    foreign = [directory / "notes", root / "notes", folder / f"{folder.name:0>16}.block"]
    for path in foreign:
        path.write_text("mine")
    (root / "index.sqlite").unlink()
    fs.read_bytes(spy.put("g", DATA))
    fs._core.disk.clear()
    assert [path.read_text() for path in foreign] == ["mine"] * 3
    assert entry_files(directory) == foreign[2:]
    assert fs._core.disk.usage()[:2] == (0, 0)


def test_a_planted_link_in_place_of_its_folder_is_not_used(process, spy, directory, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    directory.mkdir()
    (directory / f"tffs-v3-{os.geteuid()}").symlink_to(tmp_path / "elsewhere")
    assert process().read_bytes(spy.put("f", DATA)) == DATA
    assert not list((tmp_path / "elsewhere").iterdir())


def test_an_unusable_directory_costs_one_warning(process, spy, directory, caplog):
    directory.write_text("a file")
    assert fetched_by(process(), *[spy.put("f", DATA)] * 3, expected=DATA) == 3 * len(DATA)
    [warning] = caplog.records
    assert str(directory) in warning.getMessage()


def test_a_full_disk_costs_one_warning_and_what_is_there_still_serves(process, spy, caplog):
    old, new = spy.put("old", DATA), spy.put("new", DATA)
    process().read_bytes(old)

    def on_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        fs = process()
        return [fetched_by(fs, path, expected=DATA) for path in (new, new, old)], len(
            caplog.records
        )

    assert Child(on_a_full_disk).result() == ([len(DATA), len(DATA), 0], 1)


def test_processes_that_start_together_share_one_download(process, spy, monkeypatch):
    monkeypatch.setattr(tier, "_INDEX_WAIT_SECONDS", 30)
    monkeypatch.setattr(disk_tier, "_LONGEST_WAIT_SECONDS", 30)
    data = noise(300 * BLOCK)
    path = spy.put("f", data)
    children = [Child(lambda: fetched_by(process(), path, expected=data)) for _ in range(4)]
    assert sum(child.result() for child in children) == len(data)


def test_it_keeps_to_its_size_with_many_writers(process, spy, directory):
    paths = [spy.put(str(n), DATA) for n in range(24)]
    children = [
        Child(lambda n=n: fetched_by(process(pages=40), *paths[n::4] * 2, expected=DATA))
        for n in range(4)
    ]
    assert all(child.result() for child in children)
    assert 30 * PAGE < bytes_on_disk(directory) == process()._core.disk.usage().size <= 40 * PAGE


@pytest.mark.parametrize("fate", ["killed", "stopped"])
def test_a_dead_or_stopped_downloader_blocks_nobody(process, spy, tmp_path, monkeypatch, fate):
    path = spy.put("f", DATA)

    def stall_in_the_download():
        def before(operation, path):
            if operation == "read":
                (tmp_path / "stalled").touch()
                threading.Event().wait()

        spy.before = before
        process().read_bytes(path)

    child = Child(stall_in_the_download)
    until((tmp_path / "stalled").exists)
    # A killed holder's locks go at once: nobody needs to lose patience.
    monkeypatch.setattr(disk_tier, "_LONGEST_WAIT_SECONDS", 1e9 if fate == "killed" else 0.05)
    os.kill(child.pid, signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    try:
        assert fetched_by(process(), path, expected=DATA) == len(DATA)
    finally:
        child.kill()


def test_a_slow_download_is_waited_for_while_its_bytes_move(process, spy, tmp_path, monkeypatch):
    """Each of the waiter's pauses lets one more byte through. A block takes it 600 pauses."""
    monkeypatch.setattr(heartbeats, "_BEAT_SECONDS", 0)
    path, turns, moved = spy.put("f", DATA[:600]), threading.Semaphore(0), threading.Semaphore(0)

    def slowly(download):
        def readinto(buffer, read=download.readinto):
            moved.release()
            assert turns.acquire(timeout=30)
            return read(buffer[:1])

        download.readinto = readinto
        return download

    def pause(seconds):
        turns.release()
        until(lambda: moved.acquire(blocking=False) or holder.done())

    spy.wrap_download = slowly
    monkeypatch.setattr(heartbeats, "time", SimpleNamespace(**{**vars(time), "sleep": pause}))
    with ThreadPoolExecutor(1) as threads:
        holder = threads.submit(fetched_by, process(), path)
        assert moved.acquire(timeout=30)
        spy.wrap_download = lambda download: turns.release(600) or download
        assert (fetched_by(process(), path, expected=DATA[:600]), holder.result()) == (0, 600)


def test_a_process_stopped_inside_the_index_blocks_nobody(process, spy, directory, monkeypatch):
    fs, path = process(), spy.put("f", DATA)
    fs._core.disk.usage()
    monkeypatch.setattr(tier, "_INDEX_WAIT_SECONDS", 0.02)
    holder = sqlite3.connect(next(directory.rglob("index.sqlite")), isolation_level=None)
    holder.execute("BEGIN EXCLUSIVE")
    assert fetched_by(fs, path, expected=DATA) == len(DATA)
    holder.close()
    assert [fetched_by(fs, path) for _ in range(2)] == [len(DATA), 0]


@pytest.mark.parametrize("shuffled", [False, True])
def test_epochs_over_more_than_fits_still_hit(process, spy, shuffled):
    fs = process(pages=200)
    paths = [spy.put(str(n), DATA[: 5 * BLOCK]) for n in range(120)]
    hit_ratios = []
    for epoch in range(5):
        if shuffled:
            random.Random(epoch).shuffle(paths)
        hit_ratios.append(1 - fetched_by(fs, *paths) / (600 * BLOCK))
    assert min(hit_ratios[1:]) >= 0.9 * 200 / 600


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("blocks", [4, 20])
def test_epochs_hit_when_entries_come_back_a_block_at_a_time(process, spy, shuffled, blocks):
    fs = process(pages=400)
    paths = [spy.put(str(n), noise(blocks * BLOCK)) for n in range(800 // blocks)]
    hit_ratios = []
    for epoch in range(3):
        if shuffled:
            random.Random(epoch).shuffle(paths)
        spy.reads.clear()
        for path, index in itertools.product(paths, range(blocks)):
            fs.read_bytes(path, index * BLOCK, BLOCK)
        hit_ratios.append(1 - len(spy.reads) / 800)
    assert min(hit_ratios[1:]) >= 0.9 * 400 / 800


def test_a_new_working_set_displaces_an_abandoned_one_and_so_does_a_returning_one(process, spy):
    fs = process(pages=100)
    first, second = ([spy.put(f"{name}{n}", DATA) for n in range(8)] for name in "ab")
    fetched_by(fs, *first * 2)
    assert [bool(fetched_by(fs, *second)) for _ in range(3)] == [True, True, False]
    fetched_by(fs, *first * 3)
    assert fetched_by(fs, *first) == 0


def test_a_returning_working_set_of_single_blocks_moves_back_in(process, spy):
    fs, seconds = process(pages=100), itertools.count(1_700_000_000 * 10**9, 10**9)
    fs._core.disk.clock = seconds.__next__
    first, second = ([spy.put(f"{name}{n}", DATA) for n in range(40)] for name in "ab")
    for paths in (first, second, second, first, first, first, first, first):
        spy.reads.clear()
        for path in paths:
            fs.read_bytes(path, 9 * BLOCK, 1)
    assert not spy.reads


def test_a_tier_whose_every_entry_was_hit_admits_a_new_file_on_its_second_visit(process, spy):
    fs, old, new = process(pages=400), spy.put("old", noise(390 * BLOCK)), spy.put("new", DATA * 9)
    fetched_by(fs, old, old, new, new)
    assert fetched_by(fs, new) == 0


def test_hot_blocks_do_not_let_their_cold_neighbours_in(process, spy):
    fs, paths = process(pages=50), [spy.put(str(n), DATA[: 8 * BLOCK]) for n in range(20)]
    for cold in range(1, 8):
        spy.reads.clear()
        for path, index in itertools.product(paths, (0, cold)):
            fs.read_bytes(path, index * BLOCK, BLOCK)
    assert len(spy.reads) == 20


def test_a_full_tier_admits_a_model_at_once(process, spy):
    fs, path = process(pages=200), f"{spy.url}/m.safetensors"
    tffs.save_tensors(path, {"w": numpy.zeros(150 * BLOCK, "u1")}, fs=fs)
    fs.read_bytes(spy.put("before", DATA * 19))
    tffs.load_tensors(path, fs=fs)
    tffs.load_tensors(path, fs=(later := process(pages=200)))
    assert later.metrics()["bytes_fetched"] <= 40 * BLOCK  # Its header is an ordinary read.


def test_its_default_size_is_half_of_the_room_however_full_it_is(
    make_fs, spy, directory, monkeypatch
):
    def disk_usage(path):
        return SimpleNamespace(free=100 * PAGE - bytes_on_disk(directory))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for n in range(7):
        fs = make_fs(disk_cache_dir=directory, block_size=BLOCK)
        fs.prefetch(spy.put(str(n), DATA))
        assert fs._core.disk.capacity == 50 * PAGE
    assert 40 * PAGE < bytes_on_disk(directory) <= 50 * PAGE


def test_an_entry_in_use_outlasts_a_scan(process, spy):
    fs, hot = process(pages=60), spy.put("hot", DATA)
    fs.read_bytes(hot)
    for n in range(20):
        fs.read_bytes(spy.put(str(n), DATA))
        assert fetched_by(fs, hot) == 0


def test_prefetch_returns_with_the_files_on_disk_whatever_the_policy(process, spy):
    fs = process(pages=30, memory_cache_size="1MiB")
    paths = [spy.put(str(n), DATA) for n in range(6)]
    fetched_by(process(pages=30), *paths)
    fs.prefetch(paths[:2])
    assert fs.metrics()["bytes_cached"] == 0
    assert fetched_by(process(pages=30), *paths[:2], expected=DATA) == 0
