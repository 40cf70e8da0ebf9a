"""A body is received in steps that span buffers, into memory that starts out arbitrary."""

import ctypes
import itertools

import pytest

from tests.support.filesystems import noise
from tffs._interpreter import new_bytes
from tffs.core.runtime import TaskGroup
from tffs.plugin import Download, path_error, transient

MIB = 1 << 20
BLOCK = 256 << 10
DATA = noise(12 * MIB)


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """New `bytes` hold what no file does."""
    allocate = new_bytes._allocate

    def allocate_dirty(text, size):
        data = allocate(text, size)
        ctypes.memset(data, 0xEE, size)
        return data

    monkeypatch.setattr(new_bytes, "_allocate", allocate_dirty)


class Breaking(Download):
    """Gives short reads, and breaks off after `limit` bytes with rubbish left in the buffer."""

    def __init__(self, download, limit):
        super().__init__(download.stat, download)
        self.download, self.left = download, limit
        self.sizes = itertools.cycle([MIB, MIB, 70_000])

    def readinto(self, buffer):
        if not self.left:
            buffer[:] = bytes(len(buffer))
            raise transient(path_error(ConnectionError, "spy://", "cut"))
        count = self.download.readinto(buffer[: min(self.left, next(self.sizes))])
        self.left -= count
        return count


@pytest.mark.parametrize("limit", [BLOCK, BLOCK + 1, 3 * BLOCK - 1])
def test_blocks_that_a_reader_holds_stay_right_through_cuts_seeks_and_evictions(
    make_fs, spy, limit
):
    spy.wrap_download = lambda download: Breaking(download, limit)
    fs = make_fs(memory_cache_size=8 * MIB)
    offsets = [*range(0, 5 * MIB, BLOCK), *range(2 * MIB, 12 * MIB, BLOCK), 0]
    with fs.open(spy.put("f", DATA), "rb") as file:
        held = [(file.seek(offset), file.read(BLOCK)) for offset in offsets]
    assert [offset for offset, data in held if data != DATA[offset : offset + BLOCK]] == []
    assert fs.metrics()["retries"] and fs._core.blocks.evictions


def test_pieces_with_and_without_gaps_are_right_when_a_step_is_cut(make_fs, spy):
    spy.wrap_download = lambda download: Breaking(download, 200_001)
    fs = make_fs(memory_cache_size=0)
    sizes = [3, 0, 150_000, 1, 140_000, 4000] * 6
    starts = itertools.accumulate((size + 77 * (size == 1) for size in sizes), initial=2 * MIB)
    ranges = list(zip(starts, sizes, strict=False))
    expected = [DATA[offset : offset + size] for offset, size in ranges]
    assert fs.read_ranges(spy.put("f", DATA), ranges) == expected
    assert fs.metrics()["retries"]


def test_small_buffers_share_a_step_and_only_the_first_is_short(make_fs, spy, monkeypatch):
    core, steps, guard = make_fs()._core, [], TaskGroup.guard
    store, path = core.locate(spy.put("f", DATA))
    whole = memoryview(bytearray(len(DATA)))

    def guard_and_note(*arguments):
        guard(*arguments)
        steps.append(stream.position / MIB)

    monkeypatch.setattr(TaskGroup, "guard", guard_and_note)
    with store.read(core.tasks, path, 0, len(DATA), None) as stream:
        stream.fill_all(whole[start : start + 100_000] for start in range(0, len(DATA), 100_000))
    assert (steps, whole.obj == DATA) == ([1, 5, 9, 12], True)
