"""The datasets inside torch's and torchdata's loaders."""

import subprocess
import sys
from itertools import islice

import pytest
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import tffs
from tests.support.shards import put_lines
from tffs.datasets import FileDataset, LineDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def pattern(bucket):
    tffs.configure(options=bucket.options())
    return f"{bucket.url}/*.txt"


def flat(batches):
    return [sample for batch in batches for sample in batch]


def test_torch_is_not_imported_but_may_be_after_the_dataset_is_made(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    code = """
import sys
from tffs.datasets import LineDataset
dataset = LineDataset(sys.argv[1])
assert list(dataset) and "torch" not in sys.modules
from torch.utils.data import DataLoader
print(list(DataLoader(dataset, batch_size=2, num_workers=2)))
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.txt"], text=True)
    assert output == "[['a', 'c'], ['b']]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_share_one_file_and_follow_the_epoch(bucket, pattern, method):
    lines = put_lines(bucket.put, [41])
    dataset = LineDataset(pattern, shuffle=True)
    loader = DataLoader(
        dataset, 4, num_workers=2, persistent_workers=True, multiprocessing_context=method
    )
    orders = []
    for epoch in (1, 2, 1):
        dataset.set_epoch(epoch)
        orders.append(flat(loader))
        assert sorted(orders[-1]) == lines
    assert orders[0] == orders[2] != orders[1]


def test_uneven_ranks_get_the_same_batches_with_samples_per_rank(bucket, pattern):
    put_lines(bucket.put, [30, 3, 11])
    for rank in range(2):
        dataset = LineDataset(pattern, rank=rank, world_size=2, samples_per_rank=21)
        assert list(map(len, DataLoader(dataset, 4, num_workers=2))) == [4, 4, 4, 4, 3, 2]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("stop", [0, 7, 13, "after the loop"])
def test_a_stateful_loader_resumes_and_goes_on_to_the_next_epoch(
    tmp_path, workers, persistent, stop
):
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [13, 20, 9, 17])

    def make(epoch):
        dataset = LineDataset(f"{tmp_path}/*", shuffle=True, shuffle_buffer=5)
        dataset.set_epoch(epoch)
        return StatefulDataLoader(dataset, 4, num_workers=workers, persistent_workers=persistent)

    loader = make(3)
    batches = iter(loader)
    list(islice(batches, stop if isinstance(stop, int) else None))
    state = loader.state_dict()
    resumed = make(3)
    resumed.load_state_dict(state)
    if isinstance(stop, int):
        assert list(resumed) == list(batches) != []
    resumed.dataset.set_epoch(4)
    assert list(resumed) == list(make(4))


@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_workers_count_the_epochs_together(tmp_path, method, persistent):
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [40] * 6)

    def make(**options):
        return DataLoader(LineDataset(f"{tmp_path}/*", shuffle=True), 4, num_workers=2, **options)

    chosen, orders = make(), []
    for epoch in range(4):
        chosen.dataset.set_epoch(epoch)
        orders.append(list(chosen))
    loader = make(persistent_workers=persistent, multiprocessing_context=method)
    assert list(loader) == orders[0]
    assert list(islice(loader, 5)) == orders[1][:5]
    assert list(loader) == orders[2]
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        loader.dataset.state_dict()
    loader.dataset.set_epoch(2)
    next(iter(loader))
    assert [list(loader), list(loader)] == orders[2:]


def test_two_loaders_of_one_stream_each_give_every_sample(tmp_path):
    lines = put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [8] * 8)
    loader = DataLoader(LineDataset(f"{tmp_path}/*", shuffle=True), 4, num_workers=2)
    for batches in zip(*zip(loader, loader, strict=True), strict=True):
        assert sorted(flat(batches)) == lines


def test_workers_refuse_an_epoch_that_came_late_and_a_state_that_a_look_took(tmp_path):
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [100, 100])
    loader = StatefulDataLoader(LineDataset(f"{tmp_path}/*", shuffle=True), 4, num_workers=2)
    state = loader.state_dict()
    loader.dataset.set_epoch(3)
    with pytest.raises(RuntimeError, match=r"set_epoch\(3\) came after"):
        list(loader)
    loader.dataset.set_epoch(0)
    loader.load_state_dict(state)
    next(iter(loader))
    with pytest.raises(RuntimeError, match="Load the state again"):
        list(loader)


def test_a_state_from_a_short_last_batch_gives_no_empty_epoch(tmp_path):
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [6])
    loader = StatefulDataLoader(LineDataset(f"{tmp_path}/*"), 4)
    states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(states[-1])
    loader.dataset.set_epoch(1)
    with pytest.raises(RuntimeError, match=r"Resume with set_epoch\(0\)"):
        list(loader)


def test_a_wrapper_that_hides_the_state_resumes_only_in_the_middle_of_a_named_epoch(tmp_path):
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [10])

    def run(state, epoch):
        dataset = LineDataset(f"{tmp_path}/*", shuffle=True)
        if epoch is not None:
            dataset.set_epoch(epoch)
        loader = StatefulDataLoader(ChainDataset([dataset]), 4)
        loader.load_state_dict(state)
        return [(batch, loader.state_dict()) for batch in loader], loader.state_dict()

    steps, ended = run({}, 1)
    assert [batch for batch, _ in run(steps[0][1], 1)[0]] == [batch for batch, _ in steps[1:]]
    with pytest.raises(RuntimeError, match=r"Call set_epoch\(n\) first"):
        run(steps[0][1], None)
    with pytest.raises(RuntimeError, match="pass on state_dict"):
        run(ended, 2)


def test_a_sampler_splits_a_file_dataset(bucket, pattern):
    lines = put_lines(bucket.put, [1] * 20)
    dataset, seen = FileDataset(pattern), []
    for rank in range(2):
        sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
        for _, contents in DataLoader(dataset, 4, sampler=sampler, num_workers=2):
            seen += [data.decode().strip() for data in contents]
    assert sorted(seen) == lines


@pytest.mark.parametrize("kind", [LineDataset, FileDataset])
def test_with_the_disk_tier_new_workers_fetch_nothing_again(bucket, tmp_path, kind):
    put_lines(bucket.put, [40_000, 1, 5, 200, 3])
    tffs.configure(options=bucket.options(), disk_cache_dir=tmp_path)
    loader = DataLoader(kind(f"{bucket.url}/*"), 1000, num_workers=2)
    first = list(loader)
    for path in loader.dataset._files.paths:  # Any request would now fail.
        bucket.client.delete_object(Bucket=bucket.name, Key=path.rpartition("/")[2])
    assert list(loader) == first


@pytest.mark.parametrize("persistent", [False, True])
def test_only_a_worker_that_will_read_again_keeps_what_it_has_read(bucket, make_fs, persistent):
    for name in "ab":
        bucket.put(name, (b"x" * 65535 + b"\n") * 96)
    fs = make_fs(options=bucket.options(), memory_cache_size="16MiB")

    def cached(batch):
        return fs.metrics()["bytes_cached"]

    loader = DataLoader(
        LineDataset(f"{bucket.url}/*", fs=fs),
        collate_fn=cached,
        num_workers=1,
        persistent_workers=persistent,
    )
    held = list(loader)
    if persistent:
        for name in "ab":  # Any request would now fail.
            bucket.client.delete_object(Bucket=bucket.name, Key=name)
        assert list(loader) == [12 << 20] * 192
    else:
        assert max(held) <= 7 << 20 and held[-1] == 0


def test_a_workers_error_keeps_its_kind_and_names_the_file(bucket, pattern):
    bucket.put("cut.txt", b"\x1f\x8b\x08")
    with pytest.raises(tffs.CorruptFileError, match=r"offset 3.*cut\.txt"):
        list(DataLoader(LineDataset(pattern), num_workers=1))
