"""Objects in a state and in `into=`, and `cast=`. tests/interop/objects_job.py has torch's."""

import tracemalloc

import ml_dtypes
import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.ranks import on_ranks, rows
from tests.support.tensors import assert_same
from tffs.checkpoints.restore import fill


class Holder:
    def __init__(self, **state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"a": [1, x]}, lambda x: Holder(a=x)])
@pytest.mark.parametrize("saved", [Holder, dict])
def test_an_object_is_saved_as_its_state_and_filled_in_place(tmp_path, nest, saved):
    manager = tffs.CheckpointManager(tmp_path)
    manager.save(1, nest(saved(w=MATRIX, count=3)), wait=False)
    held = Holder(w=(memory := numpy.zeros_like(MATRIX)), count=0)
    assert_same(manager.restore(into=nest(held)), manager.restore())
    assert_same(held.state, {"w": MATRIX, "count": 3})
    assert held.state["w"] is memory and held.loads == 1


def test_an_object_gets_new_tensors_where_it_has_none_that_fit(tmp_path):
    state = {"w": MATRIX, "grown": MATRIX + 1, "wider": MATRIX + 2, "late": [MATRIX + 3], "no": 1}
    tffs.save_checkpoint(tmp_path / "m", {"held": Holder(**state)})
    wider, gone = MATRIX.astype("u1"), numpy.zeros(2)
    held = Holder(w=MATRIX * 0, grown=numpy.zeros(0), wider=wider, late=[], no=gone, gone=gone)
    tffs.load_checkpoint(tmp_path / "m", into={"held": held})
    assert_same(held.state, state)


def test_an_object_that_was_not_saved_is_an_error_before_any_is_loaded(tmp_path):
    tffs.save_checkpoint(path := tmp_path / "m", {"old": {"count": 3}})
    into = {"old": Holder(count=0), "new": Holder(count=0)}
    with pytest.raises(KeyError, match=r"Holder state\['new'\].*strict=False"):
        tffs.load_checkpoint(path, into=into)
    assert not into["old"].loads
    tffs.load_checkpoint(path, into=into, strict=False)
    tffs.load_checkpoint(path, into=into, keys=["old"])
    assert (into["old"].loads, into["new"].loads) == (2, 0)


def test_each_rank_gets_its_own_object_and_all_hear_of_one_that_refuses(tmp_path):
    def state(group, scale):
        own = tffs.PerRank(Holder(at=scale * group.rank))
        return {"own": own, "sharded": Holder(w=rows(MATRIX * scale, group))}

    def work(group):
        tffs.save_checkpoint(tmp_path / "m", state(group, 1), group=group)
        tffs.load_checkpoint(tmp_path / "m", into=(into := state(group, 0)), group=group)
        assert into["own"].value.state == {"at": group.rank}
        assert_same(into["sharded"].state["w"].local, rows(MATRIX, group).local)
        if group.rank:
            into["sharded"].load_state_dict = lambda state: 1 / 0
        with pytest.raises(ZeroDivisionError, match=r"restoring state\['sharded'\]"):
            tffs.load_checkpoint(tmp_path / "m", into=into, group=group)

    on_ranks(2, work)
    with pytest.raises(KeyError, match="nothing there for this rank"):
        tffs.load_checkpoint(tmp_path / "m", into={"own": tffs.PerRank(Holder(at=0))})


def test_ranks_cast_their_own_parts_and_fetch_each_byte_once(spy, make_fs):
    whole = (numpy.arange(3 << 19) % 251).astype(ml_dtypes.bfloat16).reshape(-1, 1024)
    saved = {"embed": whole, "norm": whole[:512] + 1}
    tffs.save_tensors(path := f"{spy.url}/model.safetensors", saved)

    def work(group):
        embed = rows(whole.astype("f4"), group, zeros=True)
        norm = numpy.zeros((512, 1024), "f8" if group.rank == 2 else "f4")
        into, options = {"embed": embed, "head": embed, "norm": norm}, {"fs": make_fs()}
        with pytest.raises(ValueError, match="cast=True"):
            tffs.load_checkpoint(path, into=into, group=group, **options)
        tffs.load_checkpoint(path, into=into, cast=True, group=group, **options)
        assert_same(embed.local, rows(whole.astype("f4"), group).local)
        assert_same(norm, saved["norm"].astype(norm.dtype))

    on_ranks(3, work)
    tensor_bytes = sum(length for _, offset, length in spy.reads if offset)  # Not the headers.
    assert tensor_bytes <= whole.nbytes + 2 * saved["norm"].nbytes  # Once for each dtype.


def test_a_cast_refuses_to_overflow_and_compares_tied_tensors_as_cast(tmp_path):
    tffs.save_tensors(path := tmp_path / "m", {"a": MATRIX, "b": MATRIX, "big": MATRIX + 1e6})
    tied = numpy.zeros(MATRIX.shape, "f2")
    tffs.load_checkpoint(path, into={"a": tied, "b": tied}, keys=["a", "b"], cast=True)
    assert_same(tied, MATRIX.astype("f2"))
    with pytest.raises(ValueError, match=r"Cannot cast state\['big'\] of .* to float16"):
        tffs.load_checkpoint(path, into={"big": tied}, keys=["big"], cast=True)
    assert numpy.isfinite(tied).all()


def test_a_cast_holds_a_few_tensors_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "_GROUP_BYTES", 1 << 18)
    tffs.save_tensors(tmp_path / "m", {str(n): numpy.full(1 << 16, n, "f4") for n in range(40)})
    into = {str(n): numpy.zeros(1 << 16, "f2") for n in range(40)}
    tracemalloc.start()
    try:
        tffs.load_checkpoint(tmp_path / "m", into=into, cast=True)
        assert tracemalloc.get_traced_memory()[1] < 8 << 18
    finally:
        tracemalloc.stop()
    assert all((values == int(name)).all() for name, values in into.items())
