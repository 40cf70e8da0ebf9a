import itertools
import os
import pickle
import subprocess
import sys
import threading

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import stored_state
from tests.support.object_store import objects
from tests.support.programs import program
from tests.support.tensors import FIXTURES, assert_same
from tffs.checkpoints.manager import step_saver

__all__ = ["objects"]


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


@pytest.mark.parametrize("wait", [True, False])
def test_the_step_after_a_failed_one_is_saved_and_the_failure_raised(spy, wait):
    spy.before = lambda operation, path: "step-1" in path and deny_writes(operation, path)
    with tffs.CheckpointManager(spy.url) as manager:
        manager.save(1, state_of(1), wait=False)
        with pytest.raises(PermissionError, match="background save of step 1"):
            manager.save(2, state_of(2), wait=wait)
    assert_same(manager.restore(), (2, state_of(2)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_background_failure_fails_a_multiprocessing_child(tmp_path, method):
    (tmp_path / "file").touch()
    source = f"""
        import functools, multiprocessing
        manager = tffs.CheckpointManager(path + "/file/run")
        save = functools.partial(manager.save, 5, None, wait=False)
        child = multiprocessing.get_context({method!r}).Process(target=save)
        child.start()
        child.join()
        print(child.exitcode)
    """
    with program(source, tmp_path) as process:
        output, errors = process.communicate(timeout=100)
    assert "The save of step 5" in errors and output.split() == ["1"]


@pytest.mark.parametrize(("then", "status"), [("del manager", 1), ("manager.wait()", 0)])
def test_a_failed_last_save_fails_the_process_unless_it_was_raised(tmp_path, then, status):
    (tmp_path / "file").touch()
    source = f"""
        import contextlib
        manager = tffs.CheckpointManager(path + "/file/run")
        manager.save(5, None, wait=False)
        with contextlib.suppress(OSError):
            {then}
    """
    with program(source, tmp_path) as process:
        process.communicate(timeout=100)
    assert process.returncode == status


def test_exit_waits_for_a_save_and_reports_a_failed_one(tmp_path):
    (tmp_path / "file").touch()
    script = """
import sys, threading, numpy, tffs
from tffs.checkpoints.save import state_file
write_file = state_file.write_file
def after_main_thread(*arguments):
    threading.main_thread().join()
    write_file(*arguments)
state_file.write_file = after_main_thread
for name in "run", "file/run":
    tffs.CheckpointManager(f"{sys.argv[1]}/{name}").save(5, numpy.ones(1 << 21), wait=False)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert_same(tffs.CheckpointManager(tmp_path / "run").restore(), (5, numpy.ones(1 << 21)))
    assert "The save of step 5" in result.stderr and "file/run" in result.stderr
    assert result.returncode == 1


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


@pytest.mark.parametrize("step", [1, None])
def test_a_step_that_is_pruned_while_it_fills_tensors_is_not_taken_for_no_step(spy, make_fs, step):
    saver = tffs.CheckpointManager(spy.url, fs=make_fs())
    saver.save(1, {"w": numpy.ones(1 << 20)})
    reads = itertools.count()

    def delete_after_the_header(operation, path):
        if operation == "read" and path.endswith(".safetensors") and next(reads) == 1:
            saver.delete(1)

    spy.before = delete_after_the_header
    reader = tffs.CheckpointManager(spy.url, fs=make_fs())
    with pytest.raises(tffs.FileChangedError, match="partly filled"):
        reader.restore(step, into={"w": numpy.zeros(1 << 20)})


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_a_saver_that_outruns_restore_is_not_taken_for_damage(spy, make_fs, suffix):
    saver, steps = tffs.CheckpointManager(spy.url, keep=1, fs=make_fs()), itertools.count()
    saver.save(next(steps), None)

    def save_next(operation, path):
        if operation == "read" and path.endswith(suffix):
            spy.before = lambda operation, path: None
            saver.save(next(steps), None)
            spy.before = save_next

    spy.before = save_next
    with pytest.raises(tffs.FileChangedError, match="pruned or replaced"):
        tffs.CheckpointManager(spy.url).restore()


def test_a_step_that_replaces_another_during_a_local_listing_is_found(tmp_path, monkeypatch):
    saver = tffs.CheckpointManager(tmp_path, keep=1)
    saver.save(1, None)

    def list_then_save(directory):
        monkeypatch.undo()
        names = os.listdir(directory)
        saver.save(2, None)
        return names

    monkeypatch.setattr(os, "listdir", list_then_save)
    assert tffs.CheckpointManager(tmp_path).restore() == (2, None)


def at_each_request(objects, interrupt, keep):
    """Yields a manager that has saved step 9, and whose next save `interrupt` will break into."""
    for moment in itertools.count():
        manager = tffs.CheckpointManager(f"{objects.url}/{moment}", keep=keep)
        manager.save(9, state_of(9))
        turns = itertools.count()
        objects.before = lambda *_, turns=turns, moment=moment, manager=manager: (
            next(turns) == moment and interrupt(manager)
        )
        yield manager
        objects.before = lambda operation, path: None
        if next(turns) <= moment:
            assert moment > 3
            return
        for step in manager.steps():
            assert_same(manager.restore(step), (step, state_of(step)))


@pytest.mark.parametrize("keep", [None, 1])
@pytest.mark.parametrize("step", [10, 11])
def test_a_signal_handler_may_save_during_a_save(objects, caplog, keep, step):
    for manager in at_each_request(objects, lambda same: same.save(step, state_of(step)), keep):
        manager.save(10, state_of(10))
    assert not caplog.messages


@pytest.mark.parametrize("step", [10, 11])
def test_a_second_saving_process_is_an_error_and_breaks_no_step(objects, monkeypatch, step):
    ran, errors = [], []

    def save(manager, step):
        try:
            manager.save(step, state_of(step))
        except (tffs.FileChangedError, FileExistsError) as error:
            errors.append(str(error))

    def save_elsewhere(manager):
        with monkeypatch.context() as patch:
            patch.setattr(step_saver, "_unfinished", {})
            save(pickle.loads(pickle.dumps(manager)), step)
        ran.append(manager)

    for manager in at_each_request(objects, save_elsewhere, None):
        errors.clear()
        save(manager, 10)
        objects.before = lambda operation, path: None
        assert all("Another process saves" in each or "below step 11" in each for each in errors)
        assert errors or (10 in manager.steps() and not (step == 10 and manager in ran))


def test_a_step_that_another_process_has_just_saved_is_not_replaced(tmp_path):
    one, other = tffs.CheckpointManager(tmp_path), tffs.CheckpointManager(tmp_path)
    one.save(1, "one")
    other.save(2, "other")
    with pytest.raises(tffs.FileChangedError, match="Pass group="):
        one.save(2, "one")
    assert one.restore() == (2, "other") and len(os.listdir(tmp_path)) == 4


def test_a_pruner_unlists_a_step_whose_data_it_took_for_a_leftover(objects):
    manager = tffs.CheckpointManager(objects.url)
    manager.save(10, None)
    manifest = objects.get("step-10.tffs.json")
    objects.delete(f"{objects.url}/step-10.tffs.json")
    objects.before = lambda operation, path: (
        operation == "delete_many"
        and "safetensors" in path
        and objects.put("step-10.tffs.json", manifest)
    )
    with pytest.raises(tffs.FileChangedError, match="Another process saves"):
        manager.save(11, None)
    assert manager.steps() == [11]


def test_a_resumed_run_may_save_its_steps_again(tmp_path, caplog):
    (tmp_path / f"step-1.{'0' * 16}.tffs.safetensors").touch()  # From a save that was killed.
    for _ in range(2):
        manager = tffs.CheckpointManager(tmp_path)
        manager.rewind(1)
        for step in 1, 2, 2, 3:
            manager.save(step, None)
    assert not caplog.messages and len(os.listdir(tmp_path)) == 6


def test_a_failed_first_save_does_not_make_the_earlier_run_a_rival(spy, caplog):
    def fail(operation, path):
        raise OSError("The store is away")

    tffs.CheckpointManager(spy.url).save(1, None)
    manager, before, spy.before = tffs.CheckpointManager(spy.url), spy.before, fail
    with pytest.raises(OSError, match="away"):
        manager.save(1, None)
    spy.before = before
    manager.save(1, None)
    assert not caplog.messages


def test_many_steps_are_pruned_in_two_batches(objects):
    manager = tffs.CheckpointManager(objects.url)
    for step in range(50):
        manager.save(step, None)
    objects.log.clear()
    tffs.CheckpointManager(objects.url, keep=1).save(50, None)
    assert len(objects.names()) == 2
    assert objects.counts() == {"delete_many": 2, "read": 50, "list": 2, "put": 2}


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
