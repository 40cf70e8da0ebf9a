"""A load may begin on the version that the disk tier saw last, but never shows a wrong guess."""

import numpy as np
import pytest
from safetensors.numpy import save

import tffs
from tests.support.waiting import until
from tffs.cache.disk import tier
from tffs.plugin import path_error

OLD = save({"a": np.zeros(1000, np.uint8)})


@pytest.fixture
def later(make_fs, spy, tmp_path, monkeypatch):
    """Starts a process after one that loaded OLD. The store answers once all of it is read."""
    monkeypatch.setattr(tier, "_LEAST_GUESSED", 500)
    tffs.load_tensors(spy.put("m", OLD), fs=make_fs(disk_cache_dir=tmp_path))
    fs = make_fs(disk_cache_dir=tmp_path)
    spy.requests.clear()
    spy.before = lambda operation, path: until(lambda: fs.metrics()["bytes_from_disk"])
    return fs


def test_the_disk_tier_is_read_while_the_store_is_asked(later, spy):
    assert not tffs.load_tensors(f"{spy.url}/m", fs=later)["a"].any()
    assert spy.requests == [("stat", f"{spy.url}/m")]


@pytest.mark.parametrize("load", [tffs.load_tensors, tffs.load_checkpoint])
@pytest.mark.parametrize("size", [10, 1000, 2000])
def test_a_replaced_file_loads_as_it_is_now(later, spy, load, size):
    path = spy.put("m", save({"a": np.ones(size, np.uint8)}))
    assert load(path, fs=later)["a"].tolist() == [1] * size


def test_a_wrong_guess_is_not_made_again(later, spy, make_fs, tmp_path):
    path = spy.put("m", save({"a": np.ones(1)}))
    tffs.load_tensors(path, fs=later)
    assert make_fs(disk_cache_dir=tmp_path)._core.disk.last_seen(("", path)) is None


def test_an_error_that_only_the_old_version_has_does_not_show(later, spy):
    path = spy.put("m", save({"b": np.ones(1)}))
    assert tffs.load_tensors(path, keys=["b"], fs=later)["b"] == 1


def test_a_deleted_file_does_not_load(later, spy):
    spy.delete("m")
    with pytest.raises(FileNotFoundError):
        tffs.load_tensors(f"{spy.url}/m", fs=later)


def test_a_file_that_is_now_forbidden_does_not_load(later, spy):
    def refuse(operation, path):
        raise path_error(PermissionError, path)

    spy.before = refuse
    with pytest.raises(PermissionError):
        tffs.load_tensors(f"{spy.url}/m", fs=later)


def test_progress_hears_only_of_the_current_version(later, spy):
    spy.before, counts = lambda operation, path: None, []
    tffs.load_tensors(spy.put("m", save({"a": np.ones(7)})), fs=later, progress=counts.append)
    assert sum(counts) == 56


@pytest.mark.parametrize(
    "damage", [lambda data: data.replace(b", 10", b", 11"), lambda data: data[:-9]]
)
def test_a_damaged_hint_is_no_guess(later, spy, tmp_path, damage):
    [table] = tmp_path.rglob("recent")
    name = later._core.locate(f"{spy.url}/m").name
    assert later._core.disk.last_seen(name).size == len(OLD)
    table.write_bytes(damage(table.read_bytes()))
    assert later._core.disk.last_seen(name) is None
