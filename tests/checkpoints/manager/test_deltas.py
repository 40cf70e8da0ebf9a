"""Steps that store only what changed, and every reader of them."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_contents import changing_state
from tests.support.deltas import is_delta, save_steps, train, unneeded, weights
from tests.support.ranks import on_ranks, rows, shard
from tests.support.tensors import FIXTURES, assert_same, fetched
from tffs.checkpoints.formats.native import checksums, delta
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.manager import delta_saver
from tffs.formats.arrays import dtype_named


def size_of(manager, step):
    return os.path.getsize(manager.path(step))


@pytest.mark.parametrize("folder", ["tffs-deltas-v1", "tffs-ranks-v3"])
def test_version_1_still_loads_and_patches(folder):
    manager, live = tffs.CheckpointManager(FIXTURES / folder), copy.deepcopy(changing_state(1))
    assert_same(manager.restore(), (3, changing_state(3)))
    assert_same(manager.restore(into=live, since=1), (3, changing_state(3)))


@pytest.mark.parametrize("wait", [True, False])
def test_so_many_steps_are_small_and_then_one_is_whole(tmp_path, wait):
    manager = pickle.loads(pickle.dumps(tffs.CheckpointManager(tmp_path, deltas=2)))
    saved = save_steps(manager, weights(), range(5), wait=wait)
    assert [is_delta(manager, step) for step in saved] == [False, True, True, False, True]
    assert size_of(manager, 2) < size_of(manager, 0) / 200
    for step, state in saved.items():
        assert_same(manager.restore(step), (step, state))
    with safetensors.safe_open(manager.path(3), "numpy") as whole:
        assert_same(whole.get_tensor("dense"), saved[3]["dense"])
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(manager.path(4))


def test_every_reader_takes_a_delta(tmp_path):
    manager = tffs.CheckpointManager(tmp_path, deltas=5, keep=1)
    state, path = save_steps(manager, weights(), range(4))[3], manager.path(3)
    assert_same(tffs.load_tensors(path), state)
    assert_same(tffs.load_tensors(path, mmap=True), state)
    assert_same(tffs.load_checkpoint(path, keys=["frozen"]), {"frozen": state["frozen"]})
    assert set(tffs.verify(path).checked) == set(state)
    with tffs.open_tensors(path) as tensors:
        assert not tensors.metadata
        for index in numpy.s_[520:530, ::-200, (..., 7), (524, 288)]:
            assert tensors.slice("big")[index].tobytes() == state["big"][index].tobytes()
        tffs.save_tensors(tmp_path / "export.safetensors", tensors)
    assert_same(tffs.load_tensors(tmp_path / "export.safetensors"), state)


def test_a_slice_fetches_only_its_blocks(spy, make_fs):
    manager = tffs.CheckpointManager(spy.url, deltas=5)
    saved = save_steps(manager, weights(), range(3))
    with tffs.open_tensors(manager.path(2), fs=make_fs()) as tensors:
        tensors.slice("big")[0]  # This opens the files.
        spy.reads.clear()
        assert_same(tensors.slice("big")[1000:1010], saved[2]["big"][1000:1010])
    assert fetched(spy) < saved[2]["big"].nbytes / 8


def test_any_dtype_and_any_change_comes_back_bit_for_bit(tmp_path):
    random, state, saved = numpy.random.default_rng(0), {}, {}
    manager = tffs.CheckpointManager(tmp_path, deltas=100)
    for step in range(12):
        for name in sorted(CODES.keys() - {"bool"}):
            dtype = dtype_named(name)
            if name not in state or random.random() < 0.1:  # NaNs of every kind, and -0.
                count = int(random.choice([1, 77, 3000]))
                state[name] = numpy.frombuffer(bytearray(random.bytes(8 * count)), dtype)[::2]
            bits = state[name].view(f"u{dtype.itemsize}")
            changed = random.random(len(bits)) < random.choice([0, 0, 0.01, 0.01, 0.4, 1])
            bits[changed] = numpy.frombuffer(random.bytes(bits[changed].nbytes), bits.dtype)
        del state[random.choice(list(state))]
        manager.save(step, state)
        saved[step] = copy.deepcopy(state)
    assert sum(is_delta(manager, step) for step in saved) > 6
    for step, state in saved.items():
        assert_same(manager.restore(step)[1], state)


def test_a_run_of_changed_rows_costs_only_those(tmp_path):
    manager, table = tffs.CheckpointManager(tmp_path, deltas=1), numpy.zeros((4, 1 << 17))
    manager.save(0, table)
    table[1] = numpy.random.default_rng(0).random(1 << 17)
    manager.save(1, table)
    assert size_of(manager, 1) < table.nbytes / 3
    assert_same(manager.restore()[1], table)


def test_tensors_with_the_same_chunk_checksums_are_not_taken_for_equal(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_SUM_BYTES", 1)  # So that a collision is quick to find.

    def sums(value):
        return checksums.hash_chunks(numpy.full(1, value).tobytes(), 8)[-1]

    twin = next(value for value in range(1, 10_000) if sums(value) == sums(0))
    manager = tffs.CheckpointManager(tmp_path, deltas=5)
    for step, value in enumerate([0, twin, twin]):
        manager.save(step, {"w": numpy.full(1, value), "frozen": numpy.ones(99)})
    live = {"w": numpy.full(1, 0), "frozen": numpy.ones(99)}
    assert manager.restore(2)[1]["w"] == twin
    assert manager.restore(2, into=live, since=1)[1]["w"] == twin


def test_a_state_in_which_nearly_all_changes_is_saved_whole(tmp_path):
    manager = tffs.CheckpointManager(tmp_path, deltas=5, keep=1)
    for step in range(3):
        manager.save(step, {"w": numpy.full(1000, step + 0.1), "frozen": numpy.ones(3)})
    assert not is_delta(manager, 2) and len(os.listdir(tmp_path)) == 2


def test_a_load_fetches_at_most_twice_the_state_however_long_the_chain(spy, make_fs):
    random, state = numpy.random.default_rng(0), {"w": numpy.zeros(50_000), "f": numpy.ones(50_000)}
    manager = tffs.CheckpointManager(spy.url, deltas=100)
    for step in range(12):
        state["w"][step % 3 :: 3] = random.random(len(state["w"][step % 3 :: 3]))
        manager.save(step, state)
    path = manager.path(11)
    spy.reads.clear()
    assert_same(tffs.load_checkpoint(path, fs=make_fs(block_size=1 << 16)), state)
    assert fetched(spy) < 2 * 800_000 and is_delta(manager, 11)


def test_adapters_need_only_their_frozen_base(tmp_path):
    manager, frozen = tffs.CheckpointManager(tmp_path, deltas=9, keep=1), numpy.ones(1000)
    for step in range(5):
        manager.save(step, {"base": frozen, "adapter": numpy.full(10, step)})
    assert sorted(name[5] for name in os.listdir(tmp_path)) == ["0", "4", "4"]


def test_ranks_compare_their_own_shards_and_any_number_restores(tmp_path):
    def save(group):
        state, saved = weights(rows=60), {}
        manager = tffs.CheckpointManager(tmp_path, deltas=3, keep=1, group=group)
        for step in range(7):
            saved = train(state, step)
            own = {"big": rows(state["big"], group), "mean": numpy.full(4, group.rank + step)}
            manager.save(step, state | own, wait=step % 2 == 0)
        manager.wait()
        assert manager.restore()[1]["mean"][0] == group.rank + 6
        return saved

    def restore(group):
        live = {"big": shard(saved["big"], ((1, 2),), group.rank, zeros=True)}
        tffs.CheckpointManager(tmp_path, group=group).restore(into=live, keys=["big"], since=5)
        return live["big"].local

    saved, manager = on_ranks(3, save)[0], tffs.CheckpointManager(tmp_path)
    assert_same(manager.restore(differing="first")[1], saved | {"mean": numpy.full(4, 6)})
    assert_same(numpy.hstack(on_ranks(2, restore)), saved["big"])
    assert "big" in tffs.verify(manager.path(6)).checked and not unneeded(tmp_path)
    files = list(tmp_path.glob("step-6.*/*"))
    assert len(files) == 3 and sum(file.stat().st_size for file in files) < 5000
    with pytest.raises(tffs.UnsupportedError, match="one rank's file"):
        tffs.load_tensors(files[0])


@pytest.mark.parametrize("step", [0, 1, 2])
def test_damage_in_any_file_of_a_chain_is_found_and_not_built_on(tmp_path, step):
    manager, state = tffs.CheckpointManager(tmp_path, deltas=9), {"w": numpy.zeros(9000)}
    for number in range(3):
        state["w"][number * 7 :: 90] = numpy.pi + number
        manager.save(number, state)
    data = bytearray((file := Path(manager.path(step))).read_bytes())
    data[-9] ^= 1
    file.write_bytes(data)
    with pytest.raises(tffs.CorruptFileError, match=r"'w' fails its checksum, as it is made from"):
        tffs.verify(manager.path(2))
    with pytest.raises(tffs.CorruptFileError):
        manager.restore(2)
    manager.save(3, state)
    assert_same(manager.restore(), (3, state))


def test_a_cut_newer_or_lone_delta_says_so(tmp_path, monkeypatch):
    manager = tffs.CheckpointManager(tmp_path / "run", deltas=9)
    save_steps(manager, state := weights(rows=10), range(2))
    with pytest.raises(OSError, match="only what changed"):
        tffs.copy(manager.path(1), tmp_path / "best.safetensors")
    shutil.copy(manager.path(1), lone := tmp_path / "best.safetensors")
    with pytest.raises(tffs.CorruptFileError, match=r"names .*step-0.* which is missing"):
        tffs.load_tensors(lone)
    os.truncate(lone, lone.stat().st_size - 1)
    with pytest.raises(tffs.CorruptFileError, match="its header describes"):
        tffs.load_tensors(lone)
    with monkeypatch.context() as patch:
        patch.setattr(delta, "VERSION", 2)
        save_steps(manager, state, [2])
    with pytest.raises(tffs.UnsupportedError, match="newer tffs"):
        manager.restore()


def test_a_step_is_whole_after_a_lost_file_a_repeat_or_a_fork(tmp_path, monkeypatch):
    manager, state = tffs.CheckpointManager(tmp_path, deltas=9), weights(rows=10)
    save_steps(manager, state, range(2))
    os.remove(manager.path(0))
    for step in 2, 2:
        save_steps(manager, state, [step])
        assert not is_delta(manager, 2) and not unneeded(tmp_path)
    monkeypatch.setattr(delta_saver.os, "getpid", lambda: -1)
    manager.save(3, state)
    assert not is_delta(manager, 3)


@pytest.mark.parametrize(
    ("deltas", "error"), [(-1, ValueError), (1001, ValueError), (True, TypeError)]
)
def test_a_bad_count_is_refused(tmp_path, deltas, error):
    with pytest.raises(error, match="deltas must be"):
        tffs.CheckpointManager(tmp_path, deltas=deltas)
