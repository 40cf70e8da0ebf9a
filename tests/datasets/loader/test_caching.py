"""What Loaders fetch when each machine has a cache. Everything is a 32nd of its usual size."""

import pytest

from tffs.cache.disk import entries
from tffs.core.read import planner
from tffs.datasets import IndexedDataset, Loader, TokenDataset
from tffs.datasets.order import homes, plan, windows
from tffs.datasets.sources import prefetch

SCALE = 32
SAMPLE, SHARD, SHARDS = 110_000 // SCALE, 160, 40
SIZE = SAMPLE * SHARD * SHARDS


@pytest.fixture
def new_loader(spy, make_fs, monkeypatch):
    for module, names in [
        (homes, ["_CELL"]),
        (entries, ["PAGE"]),
        (planner, ["MAX_GAP"]),
        (plan, ["WINDOW"]),
        (prefetch, ["WINDOW", "_LEAST_MEMORY"]),
        (windows, ["_LEAST_COST", "_RUN", "_LARGEST_RUN", "_MERGED_RUN"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) // SCALE)
    for shard in range(SHARDS):
        lines = (f"{shard}-{n}".ljust(SAMPLE - 1) + "\n" for n in range(SHARD))
        spy.put(f"{shard}.txt", "".join(lines).encode())
    IndexedDataset(f"{spy.url}/*")  # Building the index would fill a cache.

    def make(rank=0, world_size=1, **settings):
        fs = make_fs(block_size=(256 << 10) // SCALE, **settings)
        dataset = IndexedDataset(f"{spy.url}/*", fs=fs)
        return Loader(dataset, batch_size=64, shuffle=True, rank=rank, world_size=world_size)

    return make


def test_eight_machines_whose_disks_together_hold_a_dataset_fetch_it_once(
    new_loader, spy, tmp_path
):
    fetched, size = [], int(1.2 * SIZE / 8)
    loaders = [
        new_loader(rank, 8, disk_cache_dir=tmp_path / str(rank), disk_cache_size=size)
        for rank in range(8)
    ]
    for _ in range(2):
        spy.reads.clear()
        for loader in loaders:
            assert sum(map(len, loader)) == SHARD * SHARDS // 8
            loader.dataset._source.core.invalidate_all()  # So that only the disk has anything.
        fetched.append(sum(length for _, _, length in spy.reads) / SIZE)
    assert 1 <= fetched[0] <= 1.15 and fetched[1] <= 0.05


def test_less_memory_gives_the_same_batches_from_the_same_bytes(new_loader, spy):
    found, peaks = [], []
    for memory in (512 << 20) // SCALE, 0:
        loader = new_loader(memory_cache_size=memory)
        spy.reads.clear()
        batches, ahead, used = [], 0, 0
        for batch in loader:
            batches.append([sample[:8] for sample in batch])
            used += len(batch) * SAMPLE
            ahead = max(ahead, sum(length for _, _, length in spy.reads) - used)
        found.append(batches)
        peaks.append(ahead * SCALE >> 20)
        assert sum(length for _, _, length in spy.reads) <= 1.05 * SIZE
    assert found[0] == found[1] and peaks[1] <= 52 < peaks[0]


def test_windows_leave_no_room_for_samples_in_a_small_memory_tier(spy, make_fs):
    path = spy.put("a.bin", bytes(1_000_000))
    for memory, is_kept in (900_000, False), (1_200_000, True):
        fs = make_fs(memory_cache_size=memory)
        list(
            Loader(
                TokenDataset(path, length=1000, dtype="uint8", fs=fs), batch_size=9, shuffle=True
            )
        )
        assert (fs.metrics()["bytes_cached"] > 0) == is_kept
