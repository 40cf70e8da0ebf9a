"""Each sample once an epoch, across restarts of any shape."""

import gzip
import hashlib
import json
import shutil
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shards import put_lines, tar_of, tfrecord_of
from tests.support.spy import Spy
from tffs.datasets import FileDataset, IndexedDataset, LineDataset, Loader, Mixture, TokenDataset
from tffs.datasets.order import plan, windows

SAVED = Path(__file__).parents[2] / "fixtures" / "loader"

_files = st.lists(st.tuples(st.integers(0, 70), st.booleans()), min_size=1, max_size=4)
_shapes = st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(0, 6))


def run(dataset, state, world_size, batch_size, steps=None, **options):
    """Each rank's batches, and the state after them."""
    batches, states = [], []
    for rank in range(world_size):
        loader = Loader(dataset, batch_size=batch_size, rank=rank, world_size=world_size, **options)
        if state is not None:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches.append(list(islice(running := iter(loader), steps)))
        states.append(loader.state_dict())
        running.close()
    assert states == states[:1] * world_size
    assert len(set(map(len, batches))) == 1
    return batches, states[0]


def flat(batches):
    return [sample for own in batches for batch in own for sample in batch]


def made_of(spy, parts):
    """A dataset, or a mixture of several. Files are (lines, whether compressed)."""
    datasets = []
    for part, files in enumerate(parts):
        paths = []
        for file, (count, is_packed) in enumerate([*files, (1, False)]):
            data = "".join(f"{part}-{file}-{n}\n" for n in range(count)).encode()
            paths.append(spy.put(f"{part}-{file}", gzip.compress(data) if is_packed else data))
        datasets.append(IndexedDataset(paths, index_dir=spy.url))
    return Mixture(datasets, weights=[1] * len(parts)) if len(parts) > 1 else datasets[0]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    parts=st.lists(_files, min_size=1, max_size=2),
    shapes=st.lists(_shapes, min_size=1, max_size=4),
    shuffle=st.sampled_from([True, True, False]),
    epoch=st.integers(0, 2),
)
# So small that these few samples make many windows, and compressed files are read in parts.
@mock.patch.object(plan, "WINDOW", 100_000)
@mock.patch.object(windows, "_LARGEST_RUN", 30_000)
def test_any_changes_of_shape_give_each_sample_once(parts, shapes, shuffle, epoch):
    spy = Spy()
    dataset = made_of(spy, parts)
    loader = Loader(dataset, batch_size=1000, shuffle=shuffle)
    loader.set_epoch(epoch)
    state = loader.state_dict()
    expected, seen = Counter(next(iter(loader))), Counter()
    assert expected.total() == len(dataset)
    if len(parts) == 1:
        assert set(expected) == set(LineDataset(f"{spy.url}/0-*"))
    for world_size, batch_size, steps in [*shapes, (*shapes[0][:2], None)]:
        left = len(dataset) - seen.total()
        whole, _ = run(dataset, state, world_size, batch_size, shuffle=shuffle)
        first, state = run(dataset, state, world_size, batch_size, steps, shuffle=shuffle)
        seen.update(flat(first))
        if state["epoch"] > epoch:
            break
        rest, _ = run(dataset, state, world_size, batch_size, shuffle=shuffle)
        assert [a + b for a, b in zip(first, rest, strict=True)] == whole
    repeats = -left % world_size if batch_size == 1 or left < world_size else 0
    assert not expected - seen and (seen - expected).total() == repeats
    spy.close()


@pytest.fixture
def new_loader(spy):
    put_lines(spy.put, [20, 23])
    dataset = IndexedDataset(f"{spy.url}/*")

    def make(state=None, **options):
        loader = Loader(dataset, **{"batch_size": 10, "shuffle": True, **options})
        if state is not None:
            loader.load_state_dict(state)
        return loader

    return make


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_of_any_batch_resumes_with_or_without_set_epoch(new_loader, drop_last):
    loader = new_loader(drop_last=drop_last)
    steps = [(epoch, batch, loader.state_dict()) for epoch in range(3) for batch in loader]
    for done, (epoch, _, state) in enumerate(steps[: 2 * len(loader)], 1):
        assert new_loader(state).state_dict() == state
        resumed, batches = new_loader(state, drop_last=drop_last), []
        for later in range(epoch, 3):
            resumed.set_epoch(later)
            batches += [(later, batch, resumed.state_dict()) for batch in resumed]
        assert batches == steps[done:]
        resumed = new_loader(state, drop_last=drop_last)
        batches = [batch for _ in range(state["epoch"], 3) for batch in resumed]
        assert batches == [batch for _, batch, _ in steps[done:]]


def test_a_state_that_a_signal_handler_takes_at_any_moment_can_be_loaded(new_loader):
    loader, states = new_loader(), {}

    def take(frame, event, argument):
        if frame.f_code.co_filename.endswith(("loader.py", "passes.py")):
            state = loader.state_dict()
            states[repr(state)] = state
            return take

    before = sys.gettrace()
    sys.settrace(take)
    try:
        batches = list(loader)
    finally:
        sys.settrace(before)
    assert len(states) == len(batches) + 1
    for done, state in enumerate(list(states.values())[:-1]):
        assert list(new_loader(state)) == batches[done:]


def test_a_state_grows_only_with_changes_of_the_world_size_in_one_epoch(spy):
    put_lines(spy.put, [400])
    dataset, state, seen = IndexedDataset(f"{spy.url}/*"), None, []
    for restart in range(40):
        batches, state = run(dataset, state, 1 + restart // 20, 1 + restart % 3, 1, shuffle=True)
        seen += flat(batches)
    assert state["stretches"] == [[1, 39], [2, 40]]
    batches, state = run(dataset, state, 3, 50, shuffle=True)
    assert sorted(seen + flat(batches)) == list(dataset) and state["stretches"] == []


def test_a_state_follows_copied_files_and_is_refused_by_any_other_order(new_loader, spy, tmp_path):
    loader = new_loader()
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    put_lines(lambda name, data: (tmp_path / name).write_bytes(data), [20, 23])
    paths = sorted(tmp_path.iterdir())
    assert run(IndexedDataset(paths), state, 1, 10, shuffle=True)[0] == [list(batches)]
    paths[0].write_bytes(b"\n" + paths[0].read_bytes()[1:])
    for other in (paths, f"{spy.url}/000.txt", [f"{spy.url}/001.txt", f"{spy.url}/000.txt"]):
        with pytest.raises(ValueError, match="of another dataset"):
            run(IndexedDataset(other), state, 1, 10, shuffle=True)
    for changed, message in [
        ({**state, "seed": 1}, "seed=1, not 0"),
        ({**state, "shuffle": False}, "shuffle=False"),
        ({**state, "version": 3}, "Upgrade"),
        ({**state, "epoch": -1}, "damaged"),
        ({**state, "stretches": [[1, 43]]}, "damaged"),
        ({**state, "stretches": [[1]]}, "damaged"),
        ({**state, "draws": [[1, 43]]}, "damaged"),
        ({**state, "draws": [[0, 44]]}, "damaged"),
        ({**state, "world_sizes": [0]}, "damaged"),
        ({**state, "earlier": [[]]}, "damaged"),
        ({name: state[name] for name in state if name != "epoch"}, "lacks 'epoch'"),
        (LineDataset(paths).state_dict(), "not the state_dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            new_loader(changed)


def saved_dataset(folder):
    """Has several windows, runs of each length, and compressed files that are read in parts."""
    for number, count in enumerate([70_000, 35]):
        (folder / f"{number}.txt").write_text("".join(f"{number}-{n}\n" for n in range(count)))
    (folder / "long.txt").write_text("".join(f"{n:300000}\n" for n in range(20)))
    for number in range(2):
        shutil.copy(SAVED / "lines.gz", folder / f"{number}.gz")
    patterns = ("{0,long}.txt", "1.txt", "*.gz")
    return Mixture([IndexedDataset(f"{folder}/{each}") for each in patterns], weights=[90, 1, 9])


def saved_formats(folder):
    """Each kind of source says in its own way what it holds, and how large its samples are."""
    values = [b"%d" % n * (n % 7) for n in range(300)]
    (folder / "a.tar").write_bytes(tar_of([(f"{n}.x", each) for n, each in enumerate(values)]))
    (folder / "a.tfrecord").write_bytes(tfrecord_of(values))
    (folder / "a.txt").write_bytes(b"\xff\xfe" + b"\n".join(values).decode().encode("utf-16-le"))
    (folder / "a.bin").write_bytes(b"".join(n.to_bytes(2, "little") for n in range(3000)))
    for number in range(30):
        (folder / f"{number}.file").write_bytes(values[number])
    datasets = [IndexedDataset(f"{folder}/a.{ending}") for ending in ("tar", "tfrecord", "txt")]
    datasets.append(TokenDataset(f"{folder}/a.bin", length=10, dtype="<u2"))
    return Mixture([*datasets, FileDataset(f"{folder}/*.file")], weights=[1] * 5)


def plain(sample):
    """With no folder's name, and no array."""
    if isinstance(sample, tuple):
        return sample[1]
    return sample.tolist() if hasattr(sample, "tolist") else sample


def changed_dataset(folder, weights):
    """Of `saved_dataset`'s files, with one too large for the cells of a small dataset."""
    (folder / "large.txt").write_text("".join(f"{n}\n" for n in range(120_000)))
    saved_dataset(folder)
    patterns = ("large.txt", "{0,long}.txt", "1.txt", "*.gz")
    datasets = [IndexedDataset(f"{folder}/{each}") for each in patterns]
    return [Mixture(datasets, weights=each, length=40_000) for each in weights]


def digest_of_rest(dataset, state):
    options = {"shuffle": True, "seed": 7, "transform": plain}
    loader = Loader(dataset, batch_size=100, rank=1, world_size=2, **options)
    loader.load_state_dict(state)
    return hashlib.sha256(repr(list(loader)).encode()).hexdigest()


@pytest.mark.parametrize(
    ("name", "make"), [("state-v1", saved_dataset), ("state-v1-formats", saved_formats)]
)
def test_a_state_of_version_1_resumes_in_the_very_same_order(tmp_path, name, make):
    saved = json.loads((SAVED / f"{name}.json").read_text())
    assert digest_of_rest(make(tmp_path), saved["state"]) == saved["rest"]


def test_a_state_of_version_2_resumes_in_the_very_same_order(tmp_path):
    saved = json.loads((SAVED / "state-v2.json").read_text())
    [dataset] = changed_dataset(tmp_path, [saved["weights"]])
    assert digest_of_rest(dataset, saved["state"]) == saved["rest"]
