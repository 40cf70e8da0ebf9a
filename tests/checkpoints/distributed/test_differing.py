"""Values that differ between ranks are all kept, and each rank gets its own back."""

import random
from collections import Counter

import numpy
import pytest

import tffs
import tffs.cli
from tests.support.checkpoint_contents import MATRIX, differing_state
from tests.support.ranks import on_ranks, rows, shard
from tests.support.tensors import FIXTURES, assert_same, fetched, random_array
from tffs.checkpoints.distributed import merge
from tffs.checkpoints.formats.native import checksums

TABLE = random_array("f4", (1024, 512))


def save(size, path, state_of):
    on_ranks(size, lambda group: tffs.save_checkpoint(path, state_of(group), group=group))


def load(size, path, **options):
    return on_ranks(size, lambda group: tffs.load_checkpoint(path, group=group, **options))


def table(rank):
    changed = TABLE.copy()
    changed[777, 3] += rank
    return changed


@pytest.mark.parametrize(
    "value_of",
    [
        lambda rank: rank / 2,
        lambda rank: ["name"] * rank,
        lambda rank: random.Random(rank).getstate(),
        lambda rank: Counter({"both": rank, f"only{rank}": 1}),
        lambda rank: b"x" * 5000 * rank,
        lambda rank: bytes([rank]) * 5000,
        lambda rank: MATRIX + rank // 2,
        lambda rank: MATRIX[rank // 2 :] + rank,
        lambda rank: [MATRIX + rank] * rank,
        lambda rank: rank or MATRIX,
        lambda rank: [{"lr": 0.1, "params": [f"layer{rank}"]}],
        lambda rank: {"state": {n: {"mean": MATRIX} for n in range(rank)}, "param_groups": [{}]},
        table,
    ],
)
def test_each_rank_gets_its_own_and_another_world_size_must_choose(spy, caplog, value_of):
    def state(rank):
        return {"same": MATRIX, "x": value_of(rank)}

    save(3, path := f"{spy.url}/m", lambda group: state(group.rank))
    assert_same(load(3, path), [state(rank) for rank in range(3)])
    assert_same(load(3, path, differing="first"), [state(rank) for rank in range(3)])
    with pytest.raises(ValueError, match=r"state\['x'\].* the 3 ranks .*differing='first'"):
        load(2, path)
    assert_same(load(2, path, differing="first"), [state(0)] * 2)
    assert_same(tffs.load_checkpoint(path, keys=["same"]), {"same": MATRIX})
    assert not caplog.messages


def test_a_background_save_keeps_each_ranks_tensors_as_they_were(spy):
    def work(group):
        state = {"table": table(group.rank), "same": MATRIX.copy()}
        with tffs.CheckpointManager(spy.url, group=group) as manager:
            manager.save(1, state, wait=False)
            state["table"][...] = state["same"][...] = 0
        manager.restore(into=state)
        assert_same(state, {"table": table(group.rank), "same": MATRIX})

    on_ranks(3, work)
    manager = tffs.CheckpointManager(spy.url)
    assert_same(manager.restore(differing="first")[1]["table"], TABLE)
    with pytest.raises(ValueError, match="differing must be"):
        manager.restore(differing="last")


def test_equal_experts_are_written_once_and_fetched_once(spy, make_fs):
    save(4, path := f"{spy.url}/m", lambda group: {"expert": table(group.rank % 2)})
    assert sum(tffs.stat(each).size for each in tffs.glob(f"{path}.*/*")) < 2.1 * TABLE.nbytes
    spy.reads.clear()
    loaded = on_ranks(4, lambda group: tffs.load_tensors(path, group=group, fs=make_fs()))
    assert_same(loaded, [{"expert": table(rank % 2)} for rank in range(4)])
    assert fetched(spy) < 3 * TABLE.nbytes


@pytest.mark.parametrize("meshes", [1, 2])
def test_replicas_of_a_shard_that_differ_are_all_kept(spy, meshes):
    def whole(rank):
        return numpy.concatenate([MATRIX, MATRIX + rank // 2])

    def own(group, **options):
        result = shard(whole(group.rank), ((0, 2),), group.rank % 2, **options)
        result.mesh = group.rank // 2 % meshes
        return result

    def restore(group):
        tffs.load_checkpoint(path, into=(into := own(group, zeros=True)), group=group)
        assert_same(into.local, own(group).local)
        assert_same(tffs.load_checkpoint(path, group=group), whole(group.rank))
        into = rows(whole(0), group, zeros=True)
        with pytest.raises(ValueError, match="other placements"):
            tffs.load_checkpoint(path, into=into, group=group)
        tffs.load_checkpoint(path, into=into, group=group, differing="first")
        assert_same(into.local, rows(whole(0), group).local)

    save(4, path := f"{spy.url}/m", own)
    on_ranks(4, restore)


def test_a_stage_does_not_get_what_differed_within_another(spy):
    def state(group):
        return {f"stage{group.rank // 2}": MATRIX + group.rank, f"at{group.rank // 2}": group.rank}

    save(4, path := f"{spy.url}/m", state)
    assert_same(load(4, path), on_ranks(4, state))
    firsts = {"stage0": MATRIX, "at0": 0, "stage1": MATRIX + 2, "at1": 2}
    assert_same(tffs.load_checkpoint(path, differing="first"), firsts)


@pytest.mark.parametrize("own", [lambda rank: MATRIX + rank, lambda rank: MATRIX[rank:]])
def test_a_ranks_own_copy_is_not_taken_for_what_another_rank_fills(spy, own):
    save(2, path := f"{spy.url}/m", lambda group: {"w": MATRIX + 9, "own": own(group.rank)})

    def restore(group):
        into = {"w": MATRIX * 0} | ({} if group.rank else {"own": MATRIX * 0})
        with pytest.raises(KeyError, match=r"no tensor for state\['own'\]"):
            tffs.load_checkpoint(path, into=into, group=group)
        return tffs.load_checkpoint(path, into=into, strict=False, group=group)["own"]

    assert_same(on_ranks(2, restore), [own(0), own(1)])


def test_a_tie_on_one_rank_hides_no_other_ranks_tensor(spy):
    save(2, path := f"{spy.url}/m", lambda group: [MATRIX, MATRIX + 1 if group.rank else MATRIX])
    assert_same(load(2, path), [[MATRIX, MATRIX], [MATRIX, MATRIX + 1]])
    save(2, path, lambda group: [MATRIX + group.rank] * 2)
    assert [first is second for first, second in load(2, path)] == [True, True]


def test_one_process_can_list_verify_and_export_them(tmp_path, capsys):
    save(3, path := f"{tmp_path}/m", lambda group: {"w": MATRIX, "mean": MATRIX + group.rank})
    first, output = {"w": MATRIX, "mean": MATRIX}, f"{tmp_path}/out.safetensors"
    for read in tffs.load_tensors, lambda path: tffs.open_tensors(path)["mean"]:
        with pytest.raises(ValueError, match=r"'mean'.*differing='first'"):
            read(path)
    assert_same(tffs.load_tensors(path, keys=["w"]), {"w": MATRIX})
    for mmap in False, True:
        assert_same(tffs.load_tensors(path, differing="first", mmap=mmap), first)
    assert_same(dict(tffs.open_tensors(path, differing="first")), first)
    assert tffs.cli.main(["inspect", path]) == 0 and "mean" in capsys.readouterr().out
    assert tffs.cli.main(["convert", path, output]) != 0
    assert "--differing first" in capsys.readouterr().err and not tffs.exists(output)
    assert tffs.cli.main(["convert", path, output, "--differing", "first"]) == 0
    assert_same(tffs.load_tensors(output), first)
    assert tffs.verify(path).checked == ["w", "mean"]
    last = next(tmp_path.glob("m.*/rank-00002*"))
    last.write_bytes(last.read_bytes()[:-1] + b"\xff")
    with pytest.raises(tffs.CorruptFileError, match="'mean'"):
        tffs.verify(path)


def test_a_rank_hashes_a_replica_once_more_and_a_shard_of_its_own_never(spy, monkeypatch):
    sizes, sums_of = [], checksums.sums_of
    monkeypatch.setattr(checksums, "sums_of", lambda *a: sizes.append(a[1]) or sums_of(*a))
    save(2, f"{spy.url}/m", lambda group: [TABLE, rows(TABLE, group)])
    # Whoever writes a tensor hashes it before and after.
    assert Counter(sizes) == {TABLE.nbytes: 2 + 1, TABLE.nbytes // 2: 2 + 2}


def test_a_loaders_state_does_not_make_rank_0_merge_each_ranks_model(spy, monkeypatch):
    outlined, outline = [], merge._outline
    monkeypatch.setattr(merge, "_outline", lambda *copy: outlined.append(1) or outline(*copy))
    model = {f"w{index}": MATRIX + index for index in range(50)}
    save(4, path := f"{spy.url}/m", lambda g: {"model": model, "at": g.rank, "tied": model["w0"]})
    assert len(outlined) < len(model)
    loaded = tffs.load_checkpoint(path, differing="first")
    assert list(loaded) == ["model", "at", "tied"] and loaded["tied"] is loaded["model"]["w0"]


def test_index_version_2_still_opens():
    def restore(group):
        return tffs.CheckpointManager(FIXTURES / "tffs-ranks-v2", group=group).restore()

    assert_same(on_ranks(3, restore), [(7, differing_state(rank)) for rank in range(3)])
