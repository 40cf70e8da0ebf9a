import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.filesystems import noise
from tests.support.invariants import check_memory_tier
from tests.support.waiting import until
from tffs.core.read.tiers import RemoteFile

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 256 * KIB


def bytes_requested(spy):
    return sum(length for _, _, length in spy.reads)


def test_reading_a_header_fetches_nothing_ahead(make_fs, spy):
    make_fs().open(spy.put("f", bytes(8 * MIB)), "rb").read(BLOCK)
    assert bytes_requested(spy) == BLOCK


def test_random_reads_cost_one_block_each(make_fs, spy):
    file = make_fs(block_size=4 * KIB).open(spy.put("f", bytes(8 * MIB)), "rb")
    for block in random.Random(1).sample(range(2, 2048, 2), 40):
        file.seek(block * 4 * KIB + 100)
        file.read(3000)
    assert [length for _, _, length in spy.reads] == [4 * KIB] * 41


def test_a_sequential_reader_gets_large_requests_in_parallel(make_fs, spy):
    data = noise(32 * MIB)
    file = make_fs().open(spy.put("f", data), "rb")
    received = file.read(BLOCK) + file.read(BLOCK)
    until(lambda: len(spy.reads) >= 4)
    together = threading.Barrier(2, timeout=30)
    waiting = [together.wait, together.wait]
    spy.before = lambda operation, path: waiting and waiting.pop()()
    received += b"".join(iter(lambda: file.read(BLOCK), b""))
    assert received == data and not waiting
    assert bytes_requested(spy) == len(data)
    assert len(spy.reads) <= 30


def test_read_ahead_makes_no_more_requests_at_once_than_a_transfer_may(make_fs, spy):
    fs = make_fs(max_connections=6)
    file, pool = fs.open(spy.put("f", bytes(64 * MIB)), "rb"), fs._core.tasks.pool
    for _ in range(32):
        file.read(BLOCK)
    until(lambda: pool._spare == pool._threads)
    assert 20 * MIB < bytes_requested(spy) - 8 * MIB <= 6 * 4 * MIB


def test_a_seek_ends_the_read_ahead(make_fs, spy):
    fs = make_fs(block_size=4 * KIB)
    file = fs.open(spy.put("f", bytes(8 * MIB)), "rb")
    for _ in range(8):
        file.read(4 * KIB)
    for offset in (4 * MIB, 6 * MIB):
        file.seek(offset)
        file.read(4 * KIB)
    assert [read[1:] for read in spy.reads if read[1] > MIB] == [(4 * MIB, 4096), (6 * MIB, 4096)]


def test_16_threads_reading_one_file_fetch_it_once(make_fs, spy):
    data = noise(8 * MIB)
    fs, path = make_fs(), spy.put("f", data)

    def read(_):
        with fs.open(path, "rb") as file:
            return b"".join(iter(lambda: file.read(100_000), b"")) == data

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(read, range(16)))
    assert fs.metrics()["bytes_fetched"] == len(data)


def test_16_files_read_in_turn_through_a_small_cache_are_fetched_about_once(make_fs, spy):
    data = noise(32 * MIB)
    fs = make_fs(memory_cache_size="64MiB")
    files = [fs.open(spy.put(str(n), data), "rb") for n in range(16)]
    for offset in range(0, len(data), BLOCK):
        assert all(file.read(BLOCK) == data[offset : offset + BLOCK] for file in files)
    assert 512 * MIB <= fs.metrics()["bytes_fetched"] <= 520 * MIB


def test_a_reader_whose_read_ahead_is_evicted_asks_for_less(make_fs, spy):
    fs = make_fs(memory_cache_size=400 * KIB, block_size=4 * KIB)
    path = spy.put("slow", bytes(400 * KIB))
    file = fs.open(path, "rb")
    pool = fs._core.tasks.pool
    for _ in range(100):
        file.read(4 * KIB)
        until(lambda: pool._spare == pool._threads)
        fs._core.blocks.drop(file._snapshot.file.key.name)
    assert bytes_requested(spy) <= 3 * 400 * KIB


def test_idle_files_hold_nothing_outside_the_budget_and_block_no_read(make_fs, spy):
    data = noise(MIB)
    fs = make_fs(memory_cache_size=256 * KIB, block_size=4 * KIB)
    files = [fs.open(spy.put(str(n), data), "rb") for n in range(100)]
    for file in files:
        file.read(8 * KIB)
        file.read(8 * KIB)
    check_memory_tier(fs._core.blocks)
    assert not any(file._snapshot._first_blocks for file in files)
    assert files[0].read() == data[16 * KIB :]


def test_the_reader_allocates_its_read_ahead_so_that_one_arena_holds_it(make_fs, spy, monkeypatch):
    data, threads, new_block = noise(16 * MIB), [], RemoteFile.new_block

    def noting_the_thread(source, index):
        threads.append(threading.get_ident())
        return new_block(source, index)

    monkeypatch.setattr(RemoteFile, "new_block", noting_the_thread)
    file = make_fs().open(spy.put("f", data), "rb")
    assert b"".join(iter(lambda: file.read(BLOCK), b"")) == data
    assert threads == [threading.get_ident()] * 63  # The first block came with the stat.
