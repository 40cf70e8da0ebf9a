import itertools
import pickle
import subprocess
import sys
import threading

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import stored_state
from tests.support.tensors import FIXTURES, assert_same


def state_of(step):
    return {"step": step, "w": numpy.full(3, step)}


def deny_writes(operation, path):
    if operation == "write":
        raise PermissionError(13, "Denied", path)


def test_version_1_still_loads():
    assert_same(tffs.CheckpointManager(FIXTURES / "tffs-v1").restore(), (7, stored_state()))


def test_keeps_the_highest_steps_by_number_and_only_deletes_its_own(bucket, make_fs):
    foreign = ["run/notes.txt", "run/step-1.json", "run/step-1.pt", "run/step-1/model.safetensors"]
    for key in foreign:
        bucket.put(key, b"mine")
    manager = tffs.CheckpointManager(
        f"{bucket.url}/run", keep=2, fs=make_fs(options=bucket.options())
    )
    for step in 1, 9, 10, 100, 100:
        manager.save(step, state_of(step))
    assert manager.steps() == [10, 100]
    assert_same(manager.restore(), (100, state_of(100)))
    assert_same(manager.restore(10), (10, state_of(10)))
    assert set(foreign) < set(bucket.keys()) and len(bucket.keys()) == len(foreign) + 4


def test_a_step_below_the_kept_ones_is_not_deleted_by_its_own_save(tmp_path):
    manager = tffs.CheckpointManager(tmp_path, keep=1)
    for step in 10, 3:
        manager.save(step, state_of(step))
    assert manager.steps() == [3, 10]


def test_a_file_that_only_has_a_manifests_name_is_left_alone(tmp_path):
    (tmp_path / "step-1.tffs.json").write_text("mine")
    manager = tffs.CheckpointManager(tmp_path, keep=1)
    manager.save(2, None)
    assert (tmp_path / "step-1.tffs.json").read_text() == "mine"
    with pytest.raises(tffs.CorruptFileError, match="not valid JSON"):
        manager.restore(1)


@pytest.mark.parametrize("step", [1, 2])
def test_dying_at_any_request_leaves_a_whole_step_and_no_lasting_litter(spy, step):
    class Died(BaseException):
        pass

    for requests in itertools.count():
        manager = tffs.CheckpointManager(f"{spy.url}/{requests}", keep=1)
        manager.save(1, state_of(1))
        limit = len(spy.requests) + requests

        def die(operation, path, limit=limit):
            if len(spy.requests) > limit:
                raise Died

        spy.before = die
        try:
            manager.save(step, state_of(2))
            break
        except Died:
            spy.before = lambda operation, path: None
        restored, state = manager.restore()
        assert (restored, state["step"]) in [(1, 1), (step, 2)]
        manager.save(3, state_of(3))
        assert len(tffs.listdir(f"{spy.url}/{requests}")) == 2
    assert requests > 3


def test_a_background_save_stores_the_state_as_it_was(spy):
    proceed = threading.Event()
    spy.before = lambda operation, path: operation == "write" and proceed.wait(20)
    state = state_of(1)
    with tffs.CheckpointManager(spy.url) as manager:
        manager.save(1, state, wait=False)
        state["w"] += 1
        state["step"] = 2
        assert manager.steps() == []
        proceed.set()
        manager.save(2, state, wait=False)
        assert manager.steps()[0] == 1
    assert manager.steps() == [1, 2]
    assert_same(manager.restore(1), (1, state_of(1)))


@pytest.mark.parametrize(
    "then", [lambda manager: manager.wait(), lambda manager: manager.save(3, 0)]
)
def test_a_background_failure_surfaces_once_and_prunes_nothing(spy, then):
    manager = tffs.CheckpointManager(spy.url, keep=1)
    manager.save(1, state_of(1))
    spy.before = deny_writes
    manager.save(2, state_of(2), wait=False)
    with pytest.raises(PermissionError) as caught:
        then(manager)
    assert "step 2" in caught.value.__notes__[0]
    manager.wait()
    assert manager.steps() == [1]


def test_exit_waits_for_a_save_and_reports_a_failed_one(tmp_path):
    (tmp_path / "file").touch()
    script = """
import sys, threading, numpy, tffs
from tffs.checkpoints import manager
write_file = manager.write_file
def after_main_thread(*arguments):
    threading.main_thread().join()
    write_file(*arguments)
manager.write_file = after_main_thread
for name in "run", "file/run":
    tffs.CheckpointManager(f"{sys.argv[1]}/{name}").save(5, numpy.ones(1 << 21), wait=False)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert_same(tffs.CheckpointManager(tmp_path / "run").restore(), (5, numpy.ones(1 << 21)))
    assert "The save of step 5" in result.stderr and "file/run" in result.stderr


def test_nothing_saved_is_file_not_found(tmp_path, spy, bucket, make_fs):
    fs = make_fs(options=bucket.options())
    for directory in tmp_path, tmp_path / "absent", spy.url, f"{bucket.url}/run":
        manager = tffs.CheckpointManager(directory, fs=fs)
        assert manager.steps() == []
        with pytest.raises(FileNotFoundError, match="No checkpoint"):
            manager.restore()
        manager.save(1, None)
        with pytest.raises(FileNotFoundError, match="No step 2"):
            manager.restore(2)


def test_a_store_out_of_reach_is_not_taken_for_nothing_saved(bucket, make_fs):
    refusing = make_fs(options=bucket.options(endpoint_url="http://127.0.0.1:1"))
    for url, fs in (
        (bucket.url, refusing),
        (f"{bucket.url}-typo", make_fs(options=bucket.options())),
    ):
        with pytest.raises(OSError) as caught:
            tffs.CheckpointManager(f"{url}/run", fs=fs).restore()
        assert not isinstance(caught.value, FileNotFoundError)


def test_a_step_whose_data_is_gone_is_corrupt_not_missing(tmp_path):
    manager = tffs.CheckpointManager(tmp_path)
    manager.save(1, None)
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(tffs.CorruptFileError, match="is missing"):
        manager.restore()


def test_restore_follows_a_saver_that_prunes_under_it(spy, make_fs):
    saver = tffs.CheckpointManager(spy.url, keep=1, fs=make_fs())
    saver.save(1, state_of(1))
    pending = [2]

    def save_next(operation, path):
        if operation == "read" and path.endswith(".safetensors") and pending:
            saver.save(pending.pop(), state_of(2))

    spy.before = save_next
    assert_same(tffs.CheckpointManager(spy.url).restore(), (2, state_of(2)))


def test_a_relative_directory_survives_chdir_and_pickling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager = tffs.CheckpointManager("run")
    monkeypatch.chdir("/")
    pickle.loads(pickle.dumps(manager)).save(numpy.int64(1), None)
    assert tffs.CheckpointManager(tmp_path / "run").steps() == [1]


def test_bad_numbers_are_refused(tmp_path):
    with pytest.raises(ValueError, match="keep must be 1 or more"):
        tffs.CheckpointManager(tmp_path, keep=0)
    for step, error in (-1, ValueError), (1.5, TypeError), (True, TypeError), ("1", TypeError):
        with pytest.raises(error, match="step must be"):
            tffs.CheckpointManager(tmp_path).save(step, None)
