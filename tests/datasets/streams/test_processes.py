import abc
import multiprocessing
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tffs
from tests.support.shards import put_lines
from tffs.datasets import FileDataset, LineDataset


@pytest.fixture
def dataset(put, tmp_path):
    put_lines(put, [20, 20])
    return LineDataset(f"{tmp_path}/*", shuffle=True)


def test_torch_takes_it_for_its_own_even_if_imported_later(dataset, monkeypatch):
    iterable = abc.ABCMeta("IterableDataset", (), {})
    assert not isinstance(dataset, iterable)
    monkeypatch.setitem(sys.modules, "torch.utils.data", SimpleNamespace(IterableDataset=iterable))
    assert isinstance(dataset, iterable)
    assert not isinstance(FileDataset(dataset._files.paths), iterable)
    assert dataset.__class__ is LineDataset


def test_the_configured_settings_travel_to_a_new_process(bucket):
    lines = put_lines(bucket.put, [2, 2])
    tffs.configure(options=bucket.options())
    code = "import pickle, sys; print(*pickle.load(sys.stdin.buffer))"
    pickled = pickle.dumps(LineDataset(f"{bucket.url}/*"))
    output = subprocess.check_output([sys.executable, "-c", code], input=pickled, timeout=100)
    assert output.decode().split() == lines


def test_a_copy_keeps_the_epoch_and_then_goes_its_own_way(dataset):
    dataset.set_epoch(4)
    samples = iter(dataset)
    order = [next(samples)]
    copy = pickle.loads(pickle.dumps(dataset))
    order += samples
    dataset.set_epoch(5)
    assert list(copy) == order != list(dataset)
    assert (copy.state_dict()["epoch"], dataset.state_dict()["epoch"]) == (4, 5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("workers", "expected"), [(1, [0, 7]), (0, [0, 1])])
def test_set_epoch_reaches_a_running_worker_and_no_other_child(
    dataset, become_worker, workers, expected
):
    here, there = multiprocessing.Pipe()

    def serve():
        become_worker(0, workers)
        while there.recv():
            list(dataset)
            there.send(dataset.state_dict()["epoch"])

    child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    child.start()
    epochs = []
    for _ in range(2):
        here.send(True)
        assert here.poll(60)
        epochs.append(here.recv())
        dataset.set_epoch(7)
    here.send(False)
    child.join(60)
    assert epochs == expected
