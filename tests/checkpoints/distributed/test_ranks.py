import os
import shutil
import threading
from collections import Counter

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support import ranks
from tests.support.checkpoint_contents import MATRIX
from tests.support.object_store import objects
from tests.support.ranks import on_ranks, rows, shard
from tests.support.tensors import FIXTURES, assert_same, fetched, random_array
from tffs.checkpoints.save import state_file
from tffs.plugin import transient

__all__ = ["objects"]

GRID = numpy.arange(7 * 5, dtype="f4").reshape(7, 5)
BIG = [random_array("f4", (1000, 1000), seed) for seed in range(4)]


def save(size, path, state_of):
    on_ranks(size, lambda group: tffs.save_checkpoint(path, state_of(group), group=group))


def save_step(size, directory, step, state_of, keep=1, **options):
    def work(group):
        tffs.CheckpointManager(directory, keep=keep, group=group).save(step, state_of(group))

    return on_ranks(size, work, **options)


def test_index_version_1_still_opens_in_one_process():
    step, state = tffs.CheckpointManager(FIXTURES / "tffs-ranks-v1").restore()
    assert_same(state.pop("own").values, [numpy.full(2, rank) for rank in range(4)])
    assert_same((step, state), (7, {"grid": MATRIX, "plain": MATRIX[0], "step": 7}))


@pytest.mark.parametrize("saved", [((0, 4),), ((0, 2), (1, 2)), ((1, 2),), ((1, 2), (1, 2)), ()])
@pytest.mark.parametrize("restored", [((0, 3),), ((1, 3),), ()])
def test_any_shards_restore_into_any_others(spy, saved, restored):
    tensors = {"grid": GRID, "few": GRID[:1, :1], "none": GRID[:0], "half": GRID.astype("f2")}

    def cut(splits, number, **options):
        return {name: shard(each, splits, number, **options) for name, each in tensors.items()}

    count = numpy.prod([count for _, count in saved], dtype=int)
    save(4, path := f"{spy.url}/m", lambda group: cut(saved, group.rank % int(count)))

    def restore(group):
        number = group.rank if restored else 0
        tffs.load_checkpoint(path, into=(into := cut(restored, number, zeros=True)), group=group)
        for name, each in cut(restored, number).items():
            assert_same(into[name].local, each.local)

    on_ranks(3, restore)
    assert_same(tffs.load_checkpoint(path), tensors)
    assert_same(tffs.open_tensors(path).slice("grid")[::-2, 1:4], GRID[::-2, 1:4])
    assert tffs.verify(path).checked == list(tensors)


def test_replicated_tensors_are_written_once_by_all_and_fetched_once(spy, make_fs):
    state = {f"w.{index}": each for index, each in enumerate(BIG)} | {"tied": BIG[0]}
    save(4, path := f"{spy.url}/m", lambda group: state)
    files = tffs.glob(f"{path}.*.ranks/*")
    assert [list(safetensors.numpy.load(tffs.read_bytes(each))) for each in files] == [
        [f"w.{rank}"] for rank in range(4)
    ]
    tffs.save_tensors(flat := f"{spy.url}/flat", {str(i): each for i, each in enumerate(BIG)})
    for load, expected in [
        (lambda group: tffs.load_checkpoint(path, group=group, fs=make_fs()), state),
        (lambda group: list(tffs.load_tensors(flat, group=group, fs=make_fs()).values()), BIG),
    ]:
        spy.reads.clear()
        assert_same(on_ranks(3, load), [expected] * 3)
        assert fetched(spy) < 1.1 * 4 * BIG[0].nbytes


def test_row_shards_cost_little_more_than_their_bytes(spy, make_fs):
    save(2, path := f"{spy.url}/m", lambda group: [rows(each, group) for each in BIG * 3])

    def restore(group):
        into = [rows(each, group, zeros=True) for each in BIG * 3]
        tffs.load_checkpoint(path, into=into, group=group, fs=make_fs())

    spy.reads.clear()
    on_ranks(3, restore)
    assert fetched(spy) < 1.1 * 12 * BIG[0].nbytes


def test_replicas_with_gaps_are_filled_by_other_ranks(spy):
    save(2, path := f"{spy.url}/m", lambda group: [GRID, GRID + 1])

    def restore(group):
        into = [numpy.zeros((5, 7), "f4").T for _ in range(2)]
        return tffs.load_checkpoint(path, into=into, group=group)

    assert_same(on_ranks(4, restore), [[GRID, GRID + 1]] * 4)


def test_no_rank_makes_more_requests_in_a_larger_job(make_fs, objects):
    def most_requests(size):
        def work(group):
            fs = make_fs()
            manager = tffs.CheckpointManager(f"{objects.url}/{size}", group=group, fs=fs)
            state = {f"{i}": shard(GRID, ((0, 2),), group.rank % 2) for i in range(20)}
            state |= {f"plain{i}": GRID + i for i in range(20)}
            state |= {"rows": rows(BIG[0][:, :2], group), "own": tffs.PerRank(GRID + group.rank)}
            manager.save(1, state)
            saving = fs.metrics()["requests"]
            manager.restore(into=state)
            return saving, fs.metrics()["requests"] - saving

        return numpy.max(on_ranks(size, work), axis=0).tolist()

    assert most_requests(4) == most_requests(16)


def test_stages_save_the_union_and_restore_only_their_own(spy, caplog):
    def stage(group, scale=1):
        return {"model": {f"layer{group.rank}": GRID * scale + group.rank * scale}, "step": 5}

    save(3, path := f"{spy.url}/m", stage)
    model = {f"layer{rank}": GRID + rank for rank in range(3)}
    assert_same(tffs.load_checkpoint(path), {"model": model, "step": 5})

    def restore(group):
        assert_same(tffs.load_checkpoint(path, into=stage(group, 0), group=group), stage(group))

    on_ranks(3, restore)
    assert not caplog.messages


def test_a_metric_that_only_the_last_stage_has_chooses_the_best_step(tmp_path):
    def work(group):
        manager = tffs.CheckpointManager(tmp_path, keep_best=1, monitor="loss", group=group)
        for step, loss in enumerate([2.0, 1.0, 3.0]):
            manager.save(step, GRID, metrics={"loss": loss} if group.rank else None)
        return manager.steps(), manager.best()

    assert on_ranks(2, work) == [([1, 2], 1)] * 2


def test_different_places_with_one_name_are_not_taken_for_copies(spy):
    save(2, path := f"{spy.url}/m", lambda g: {"a": {"b": GRID}} if g.rank else {"a.b": GRID + 1})
    assert_same(tffs.load_checkpoint(path), {"a.b": GRID + 1, "a": {"b": GRID}})


def test_per_rank_values_are_kept_for_each_rank(spy):
    def own(rank):
        return {"seen": rank, "rng": numpy.full(rank + 1, rank), "shared": GRID}

    save(3, path := f"{spy.url}/m", lambda group: [GRID, tffs.PerRank(own(group.rank))])
    same = on_ranks(3, lambda group: tffs.load_checkpoint(path, group=group)[1])
    assert_same([each.value for each in same], [own(rank) for rank in range(3)])
    into = [GRID * 0, tffs.PerRank({"rng": numpy.zeros(9)})]
    with pytest.raises(ValueError, match=r"\[PerRank\]\['rng'\].*world size.*strict=False"):
        tffs.load_checkpoint(path, into=into)
    assert not into[0].any()
    other = on_ranks(2, lambda g: tffs.load_checkpoint(path, into=into, strict=False, group=g)[1])
    for each in *other, tffs.load_checkpoint(path)[1]:
        assert_same(each.values, same[0].values)
        with pytest.raises(ValueError, match="saved at world size 3"):
            _ = each.value


@pytest.mark.parametrize(
    ("step_of", "value_of", "cause"),
    [
        (lambda g: 2 + g.rank // 2, lambda g: 0, "rank 0 is saving step 2 .* rank 2 is .* step 3"),
        (lambda g: 2, lambda g: shard(GRID, ((0, 4),), g.rank), "no rank .* shard 3 of its 4"),
        (lambda g: 2, lambda g: object() if g.rank == 1 else 0, r"Cannot save state\['x'\]"),
        (lambda g: "2" if g.rank == 2 else 2, lambda g: 0, "step must be an integer"),
        (lambda g: 2, lambda g: tffs.PerRank(rows(GRID, g)), "cannot be in a PerRank"),
    ],
)
def test_a_state_that_does_not_fit_fails_on_every_rank(spy, step_of, value_of, cause):
    def work(group):
        manager = tffs.CheckpointManager(spy.url, group=group)
        with pytest.raises((TypeError, ValueError), match=cause):
            manager.save(step_of(group), {"x": value_of(group)}, wait=False)
        assert manager.steps() == []
        manager.save(4, group.size)

    on_ranks(3, work)
    assert tffs.CheckpointManager(spy.url).restore() == (4, 3)


class Died(BaseException):
    pass


@pytest.mark.parametrize("failure", [PermissionError(13, "Denied"), Died()])
@pytest.mark.parametrize("file", ["rank-00000", "rank-00002", "ranks.json", "step-2.tffs.json"])
def test_if_a_rank_fails_or_dies_no_step_appears_and_all_raise(objects, file, failure):
    def fail(operation, path):
        if operation == "put" and file in path:
            raise failure

    save_step(3, objects.url, 1, lambda group: rows(GRID, group))
    objects.before = fail
    errors = save_step(3, objects.url, 2, lambda group: rows(GRID + 1, group), may_fail=True)
    expected = {Died: 1, ConnectionError: 2} if isinstance(failure, Died) else {PermissionError: 3}
    assert Counter(map(type, errors)) == expected
    objects.before = lambda operation, path: None
    assert_same(tffs.CheckpointManager(objects.url).restore(), (1, GRID))
    save_step(2, objects.url, 3, lambda group: rows(GRID, group))
    assert [name[:6] for name in objects.names()] == ["step-3"] * 4


def test_the_others_hear_of_a_death_though_rank_0s_sockets_stay_open(spy, monkeypatch):
    close = ranks._Link.close
    monkeypatch.setattr(ranks._Link, "close", lambda link: link._rank and close(link))

    def work(group):
        def die(count):
            if group.rank == 2:
                raise Died

        tffs.save_checkpoint(f"{spy.url}/m", rows(GRID, group), group=group, progress=die)

    errors = on_ranks(4, work, may_fail=True)
    assert [str(errors[rank]) for rank in (0, 1, 3)] == ["Lost rank 2"] * 3


@pytest.mark.parametrize("was_reached", [False, True])
def test_all_ranks_wait_out_an_outage_of_a_store_that_one_has_reached(spy, make_fs, was_reached):
    failures = Counter()

    def fail_at_first(operation, path):
        if operation == "write" and "rank-0" in path:
            failures[path] += 1
            if failures[path] < 20:
                raise transient(ConnectionError("The store is away"))
        elif not was_reached:
            raise transient(ConnectionError("The store is away"))

    def work(group):
        manager = tffs.CheckpointManager(spy.url, group=group, fs=make_fs(retry_time=300))
        if was_reached and not group.rank:
            manager.steps()
        manager.save(1, rows(GRID, group))

    spy.before = fail_at_first
    errors = on_ranks(3, work, may_fail=True)
    assert {type(each) for each in errors} == {type(None) if was_reached else ConnectionError}


@pytest.mark.parametrize("size", [0, 2])
def test_a_tensor_that_changes_during_a_save_still_loads(spy, size):
    def work(group):
        def train(count):
            for each in state.value:
                each += 1

        state = tffs.PerRank([GRID * 0, GRID * 0])
        manager = tffs.CheckpointManager(spy.url, keep=1, group=group)
        manager.save(1, state, progress=train)
        assert_same(manager.restore()[1].value, state.value)
        tffs.save_checkpoint(f"{spy.url}/m", state, group=group, progress=train)
        assert_same(tffs.load_checkpoint(f"{spy.url}/m", group=group).value, state.value)

    on_ranks(size, work) if size else work(None)


def test_a_refused_upload_is_made_again_only_if_a_tensor_changed(objects):
    def refuse_once(operation, path):
        if operation == "put" and changes:
            state[0] += changes.pop()
            raise OSError("The bytes do not match their checksum")

    state, path, objects.before = GRID * 0, f"{objects.url}/m", refuse_once
    changes = [1, 0]
    with pytest.raises(OSError, match="do not match"):
        tffs.save_checkpoint(path, state)
    tffs.save_checkpoint(path, state)
    assert_same(tffs.load_checkpoint(path), state)
    assert state[0].all()


@pytest.mark.parametrize("pattern", ["/*", "/rank-00001*", ".json"])
def test_a_step_that_lost_rank_files_or_their_index_is_not_listed(spy, pattern):
    def prune(operation, path):
        if operation == "write" and path.endswith("step-2.tffs.json"):
            for each in tffs.glob(f"{spy.url}/step-2.*.ranks{pattern}"):
                tffs.remove(each)

    save_step(2, spy.url, 1, lambda group: rows(GRID, group))
    spy.before = prune
    errors = save_step(2, spy.url, 2, lambda group: rows(GRID + 1, group), may_fail=True)
    assert {type(each) for each in errors} == {tffs.FileChangedError}
    assert_same(tffs.CheckpointManager(spy.url).restore(), (1, GRID))


def test_only_the_manifest_and_its_check_wait_for_the_data(objects):
    looked, later = threading.Event(), []

    def hold_data(operation, path):
        if "rank-0" in path and operation == "put":
            assert looked.wait(20)
        elif looked.is_set():
            later.append(operation)
        elif operation == "read":
            looked.set()

    save_step(2, objects.url, 1, lambda group: rows(GRID, group), keep=None)
    objects.before = hold_data
    save_step(2, objects.url, 1, lambda group: rows(GRID + 1, group), keep=None)
    assert later[: later.index("delete_many")] == ["put", "list", "list"]


def test_a_background_save_commits_the_state_as_it_was(spy):
    proceed, started = threading.Event(), threading.Barrier(2)
    spy.before = lambda operation, path: operation == "write" and proceed.wait(20)

    def work(group):
        state = {"rows": rows(GRID, group), "plain": GRID.copy()}
        with tffs.CheckpointManager(spy.url, group=group) as manager:
            manager.save(1, state, metrics={"loss": group.rank}, wait=False)
            state["rows"].local[...] = state["plain"][...] = 0
            assert manager.steps() == []
            started.wait(20)
            proceed.set()
        assert manager.metrics(1) == {"loss": 0}

    on_ranks(2, work)
    assert_same(tffs.CheckpointManager(spy.url).restore(), (1, {"rows": GRID, "plain": GRID}))


@pytest.mark.parametrize("failing", [0, 2])
def test_training_waits_for_no_other_ranks_copy_but_hears_of_its_failure(spy, monkeypatch, failing):
    training, copied = threading.Barrier(3), state_file.StateFile.copied

    def copy(packed, host):
        if "fails" in packed.tensors:
            training.wait(20)
            raise MemoryError
        return copied(packed, host)

    def work(group):
        manager = tffs.CheckpointManager(spy.url, group=group)
        with pytest.raises(MemoryError):
            manager.save(1, {"fails" if group.rank == failing else "fine": GRID}, wait=False)
            training.wait(20)
            manager.wait()
        manager.save(2, GRID)

    monkeypatch.setattr(state_file.StateFile, "copied", copy)
    on_ranks(3, work)
    assert [name[:6] for name in tffs.listdir(spy.url)] == ["step-2"] * 3


def test_all_ranks_skip_a_step_in_which_one_finds_damage(tmp_path):
    def restore(group, **options):
        into = rows(GRID, group, zeros=True)
        step, _ = tffs.CheckpointManager(tmp_path, group=group).restore(into=into, **options)
        assert_same(into.local, rows(GRID + step, group).local)
        return step

    assert {type(each) for each in on_ranks(2, restore, may_fail=True)} == {FileNotFoundError}
    for step in range(1, 5):
        save_step(2, tmp_path, step, lambda group, step=step: rows(GRID + step, group), keep=None)
    files = {step: next(tmp_path.glob(f"step-{step}.*/*1.safetensors")) for step in range(1, 5)}
    files[4].write_bytes(files[4].read_bytes()[:-1] + b"\xff")
    files[3].unlink()
    shutil.copy(files[1], files[2])
    errors = on_ranks(2, restore, may_fail=True)
    assert [each.filename for each in errors] == [str(files[4])] * 2
    assert on_ranks(2, lambda group: restore(group, skip_damaged=True)) == [1, 1]


def test_a_misfit_on_one_rank_changes_no_tensor_on_any(spy):
    save(2, path := f"{spy.url}/m", lambda group: GRID)

    def restore(group):
        into = numpy.zeros((7, 5 + group.rank), "f4")
        with pytest.raises(ValueError, match=r"shape \[7, 6\]"):
            tffs.load_checkpoint(path, into=into, group=group)
        assert not into.any()

    on_ranks(2, restore)


def test_a_rank_with_an_old_version_cached_loads_the_new_one(spy, make_fs):
    tffs.save_checkpoint(path := f"{spy.url}/m", [GRID, GRID + 1])
    filesystems = [make_fs(), make_fs()]
    tffs.load_checkpoint(path, fs=filesystems[1])
    tffs.save_checkpoint(path, new := [GRID + 2, GRID + 3])
    loaded = on_ranks(2, lambda g: tffs.load_checkpoint(path, group=g, fs=filesystems[g.rank]))
    assert_same(loaded, [new, new])


def test_a_restore_follows_a_saver_that_prunes_the_ranks_files(spy):
    save_step(2, spy.url, 1, lambda group: GRID)
    pending = [2]

    def save_next(operation, path):
        if operation == "read" and "rank-0" in path and pending:
            tffs.CheckpointManager(spy.url, keep=1).save(pending.pop(), GRID + 1)

    spy.before = save_next
    restored = on_ranks(2, lambda group: tffs.CheckpointManager(spy.url, group=group).restore())
    assert_same(restored, [(2, GRID + 1)] * 2)


def test_saving_again_deletes_the_old_files_but_not_a_copys(tmp_path):
    save(3, tmp_path / "m", lambda group: rows(GRID, group))
    opened = tffs.open_tensors(tmp_path / "m")
    save(2, tmp_path / "m", lambda group: rows(GRID + 1, group))
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(tffs.FileChangedError):
        opened[""]
    shutil.copy(tmp_path / "m", tmp_path / "copy")
    save(2, tmp_path / "copy", lambda group: None)
    assert_same(tffs.load_checkpoint(tmp_path / "m"), GRID + 1)


def test_a_copy_of_an_index_keeps_its_files_for_as_long_as_it_names_them(objects):
    last, best = f"{objects.url}/last", f"{objects.url}/best"
    under_way = objects.put(f"last.{'0' * 16}.ranks/rank-00000.safetensors") and objects.names()
    for step in range(5):
        save(2, last, lambda group, step=step: rows(GRID + step, group))
        if step in (0, 3):
            tffs.copy(last, best, overwrite=True)
        assert_same(tffs.load_checkpoint(best), GRID + step // 3 * 3)
    assert len(tffs.glob(f"{last}.*.ranks")) == 3 and under_way[0] in objects.names()


def test_an_index_is_not_copied_to_where_it_would_lose_its_files(spy):
    save(2, last := f"{spy.url}/last.ckpt", lambda group: rows(GRID, group))
    save_step(2, spy.url, 1, lambda group: GRID)
    step, best = tffs.CheckpointManager(spy.url).path(1), f"{spy.url}/best/model.ckpt"
    for source, target in (last, best), (step, best), (step, f"{spy.url}/best.ckpt"):
        with pytest.raises(OSError, match="only the index of the ranks' files"):
            tffs.copy(source, target)
    [folder] = tffs.glob(f"{last}.*.ranks")
    tffs.copy(folder, folder.replace("/last", "/best/last"))
    tffs.copy(last, best)
    save(2, last, lambda group: None)
    assert_same(tffs.load_checkpoint(best), GRID)


def test_a_disk_that_the_ranks_do_not_share_is_refused(tmp_path, monkeypatch):
    write_file = state_file.write_file

    def write_only_first(uploads, location, *more):
        if "rank-00000" in location.path:
            write_file(uploads, location, *more)

    monkeypatch.setattr(state_file, "write_file", write_only_first)
    errors = save_step(2, tmp_path, 1, lambda group: GRID, may_fail=True)
    assert all(
        "cannot see the file of" in str(each) and "rank-00001" in str(each) for each in errors
    )
    assert os.listdir(tmp_path) == []


def test_no_flipped_bit_of_the_index_goes_unseen(spy):
    save(2, path := f"{spy.url}/m", lambda group: rows(GRID, group))
    data = tffs.read_bytes(path)
    for offset in range(len(data)):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        with pytest.raises(tffs.CorruptFileError):
            tffs.load_checkpoint(spy.put(str(offset), damaged))


def test_opening_a_managers_directory_says_what_to_open(tmp_path):
    save_step(2, tmp_path, 1, lambda group: GRID)
    with pytest.raises(FileNotFoundError, match=r"steps.*path\(step\)"):
        tffs.load_checkpoint(tmp_path)


def test_a_group_must_be_torchs(spy):
    with pytest.raises(TypeError, match="group must be a process group"):
        tffs.save_checkpoint(f"{spy.url}/m", None, group=True)
