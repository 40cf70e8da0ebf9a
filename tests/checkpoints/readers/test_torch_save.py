import argparse
import pickle
import sys
import tracemalloc
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy
import pytest

import tffs
from tests.support import checkpoint_contents as contents
from tests.support.checkpoint_builders import call, pickled, tensor, torch_file
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import (
    FIXTURES,
    assert_corrupt,
    assert_same,
    fetched,
    members_of,
    zip_of,
)

TORCH = FIXTURES / "torch"
VIEWS = {name: view(MATRIX) for name, view in contents.VIEWS.items()}


@pytest.fixture(params=["state.pt", "protocol5.pt", "legacy.pt", "rezipped", "deflated"])
def saved(request, spy):
    """The path of the state, and the dtypes that it holds."""
    dtypes = contents.TORCH_DTYPES + contents.TORCH_ZIP_ONLY_DTYPES * (request.param != "legacy.pt")
    if request.param.endswith(".pt"):
        return spy.put("m", (TORCH / request.param).read_bytes()), dtypes
    method = zipfile.ZIP_DEFLATED if request.param == "deflated" else zipfile.ZIP_STORED
    return spy.put("m", zip_of(members_of(TORCH / "state.pt"), method)), dtypes


def test_tensors_get_flat_names(saved):
    path, dtypes = saved
    expected = {f"dtypes.{name}": array for name, array in contents.of_dtypes(dtypes).items()}
    expected |= {f"views.{name}": array for name, array in VIEWS.items()}
    expected |= {name: contents.PLAIN_STATE[name] for name in ("rng", "fortran")}
    expected |= dict.fromkeys(["tied", "parameter", "state_dict.weight"], MATRIX)
    expected |= {"expanded": numpy.ones((2, 3), "f4"), "args.mean": numpy.ones(2, "f4")}
    loaded = tffs.load_tensors(path)
    assert_same(loaded, expected)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())
    assert loaded["tied"] is loaded["views.whole"]
    assert numpy.shares_memory(loaded["views.rows"], loaded["views.transposed"])
    with tffs.open_tensors(path) as lazy:
        assert_same(dict(lazy), expected)


def test_nested_state_is_rebuilt(saved):
    state = tffs.load_checkpoint(saved[0], framework="numpy")
    assert_same({key: state[key] for key in contents.PLAIN_STATE}, contents.PLAIN_STATE)
    assert_same(state["views"], VIEWS)
    expected = OrderedDict(weight=MATRIX)
    expected._metadata = OrderedDict({"": {"version": 1}})
    assert_same(state["state_dict"], expected)
    assert type(state["args"]) is argparse.Namespace
    assert_same(vars(state["args"]), {"lr": 0.1, "mean": numpy.ones(2, "f4")})


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_the_values_that_saved_state_holds_come_back_from_a_pickle_too(spy, protocol):
    paths = [Path("/a/b"), PurePosixPath("c"), PureWindowsPath("C:/d")]
    state = {
        "args": argparse.Namespace(out=paths, inner=argparse.Namespace()),
        "counts": defaultdict(int, a=1),
        "names": numpy.array([["a", None]], object),
        "half": MATRIX.astype(ml_dtypes.bfloat16),
    }
    path = spy.put("m", zip_of({"m/data.pkl": pickle.dumps(state, protocol)}))
    loaded = tffs.load_checkpoint(path)
    assert_same(loaded, state)
    assert loaded["counts"]["b"] == 0


def test_without_torch_a_checkpoint_loads_as_numpy_but_torch_is_never_faked(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_same(tffs.load_checkpoint(TORCH / "state.pt")["tied"], MATRIX)
    for arguments in {"framework": "torch"}, {"device": "cuda"}:
        with pytest.raises(ModuleNotFoundError, match="need PyTorch"):
            tffs.load_checkpoint(TORCH / "state.pt", **arguments)


def test_a_whole_module_has_the_names_of_its_state_dict():
    names = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    expected = ["0.weight", "0.bias", *(f"1.{name}" for name in names)]
    assert list(tffs.load_tensors(TORCH / "module.pt")) == expected


def test_undecodable_tensors_are_listed_and_the_others_load_by_name():
    path = TORCH / "unusual.pt"
    expected = {"conjugate": numpy.array([1 - 2j], "c8"), "negative": numpy.array([-2], "f4")}
    assert_same(tffs.load_tensors(path, keys=expected), expected)
    lazy = tffs.open_tensors(path)
    for name, shape in {"sparse": (3, 3), "quantized": (4,), "meta": (2, 2)}.items():
        assert lazy.info(name).shape == shape
        with pytest.raises(tffs.UnsupportedError, match=f"{name} tensors are not supported"):
            lazy[name]


def test_nothing_is_imported_or_run(spy, tmp_path):
    calls = call("os.mkdir", pickled(str(tmp_path / "ran"))) + call("this.s")
    calls += call("torch.storage._load_from_bytes", pickled(b"cthis\ns\n."))
    path = spy.put("m", torch_file(b"(" + calls + tensor((4,), (1,)) + b"t"))
    assert list(tffs.load_tensors(path)) == ["3"]
    assert tffs.load_checkpoint(path, framework="numpy")[0].name == "os.mkdir"
    assert not (tmp_path / "ran").exists() and "this" not in sys.modules


def test_a_state_that_holds_itself_loads(spy):
    path = spy.put("m", torch_file(b"]q\x00(h\x00" + tensor((4,), (1,)) + b"e"))
    assert list(tffs.load_tensors(path)) == ["1"]
    state = tffs.load_checkpoint(path, framework="numpy")
    assert state[0] is state


def test_parts_that_a_pickle_shares_stay_shared(spy):
    owner = argparse.Namespace(weights=[MATRIX])
    owner.cycle = (owner, owner.weights)
    path = spy.put("m", torch_file(pickle.dumps([owner, owner.weights], 2)[2:-1]))
    loaded, weights = tffs.load_checkpoint(path)
    assert_same(weights, [MATRIX])
    assert loaded.weights is weights is loaded.cycle[1]
    assert loaded.cycle[0] is loaded


def test_a_tensor_that_is_a_key_loads_as_a_placeholder_around_its_array(spy):
    path = spy.put("m", torch_file(b"}" + tensor((4,), (1,)) + b"K\x07s"))
    [(key, value)] = tffs.load_checkpoint(path, framework="numpy").items()
    assert_same((key.args, value), ((numpy.zeros(4, "f4"),), 7))


def test_tangled_and_deep_objects_do_not_stop_the_tensors(spy):
    nodes = [argparse.Namespace() for _ in range(15)]
    for node in nodes:
        node.others = nodes[:]
    nodes[0].mean = numpy.ones(1)
    chain = None
    for _ in range(80):
        chain = argparse.Namespace(next=chain)
    path = spy.put("m", torch_file(pickle.dumps({"graph": nodes[0], "chain": chain}, 2)[2:-1]))
    assert list(tffs.load_tensors(path)) == ["graph.mean"]


def test_names_that_collide_lose_no_tensor(spy):
    state = {"a.b": numpy.zeros(1), "a": {"b": numpy.ones(1)}}
    path = spy.put("m", torch_file(pickle.dumps(state, 2)[2:-1]))
    assert_same(tffs.load_tensors(path), {"a.b": numpy.zeros(1), "a.b#2": numpy.ones(1)})


def test_a_big_endian_file_is_swapped_once(spy):
    views = b"(" + tensor((4,), (1,)) + tensor((2,), (2,), offset=1) + b"t"
    data = numpy.arange(4, dtype=">f4").tobytes()
    path = spy.put("m", torch_file(views, data, byteorder=b"big"))
    expected = {"0": numpy.arange(4, dtype="f4"), "1": numpy.array([1, 3], "f4")}
    assert_same(tffs.load_tensors(path), expected)
    assert_same(dict(tffs.open_tensors(path)), expected)


def test_a_small_view_of_a_large_storage_costs_its_own_bytes(spy):
    count = 1 << 20
    view = tensor((100,), (1,), offset=count // 2, count=count)
    path = spy.put("m", torch_file(view, numpy.arange(count, dtype="f4").tobytes()))
    loaded = tffs.load_tensors(path)[""]
    assert_same(loaded, numpy.arange(count // 2, count // 2 + 100, dtype="f4"))
    assert loaded.base.nbytes == 400
    assert fetched(spy) < 600_000


def test_padding_between_members_costs_a_second_read_not_wrong_bytes(spy, tmp_path):
    with zipfile.ZipFile(tmp_path / "m", "w") as archive:
        for name, data in members_of(TORCH / "state.pt").items():
            archive.writestr(name, data)
            archive.start_dir += 7
    assert_same(tffs.load_tensors(tmp_path / "m"), tffs.load_tensors(TORCH / "state.pt"))


def test_a_failure_of_the_store_is_not_taken_for_a_bad_zip(spy):
    path = spy.put("m", torch_file(b"N", bytes(1 << 20)))

    def deny(operation, _):
        if len(spy.requests) > 1:
            raise PermissionError(13, "Denied", path)

    spy.before = deny
    with pytest.raises(PermissionError):
        tffs.load_tensors(path)


def test_torchscript_is_refused_by_name(spy):
    with pytest.raises(tffs.UnsupportedError, match="TorchScript"):
        tffs.load_tensors(spy.put("m", torch_file(b"N", **{"constants.pkl": b""})))


STATE, LEGACY = ((TORCH / name).read_bytes() for name in ("state.pt", "legacy.pt"))
DOUBLE = b"2\x86"  # A tuple that holds the value before it twice.
DAMAGE = {
    "zip file is truncated": STATE[:-100],
    "storages need": LEGACY[:-1],
    "pickle is truncated": LEGACY[:1000],
    "data.pkl' fails its CRC": STATE.replace(b"epoch", b"Epoch"),
    "reaches outside storage": torch_file(tensor((4,), (2,))),
    "strides are not valid": torch_file(tensor((4,), (-1,))),
    "needs 4398046511104 bytes, and has 16": torch_file(tensor((1 << 40,), (1,), count=1 << 40)),
    "'9' needs 16 bytes, and is missing": torch_file(tensor((4,), (1,), key="9")),
    "more than the file stores": torch_file(tensor((1 << 20, 1 << 20), (0, 0))),
    "nested over 1000 levels": torch_file(b"]" * 20_000 + b"a" * 19_999),
    "nested over 100 levels": torch_file(tensor((4,), (1,)) + b"\x85" * 101),
    "nesting bomb": torch_file(tensor((4,), (1,)) + DOUBLE * 60),
    "key is too large": torch_file(b"})" + DOUBLE * 60 + b"Ns"),
    "pickle bomb": torch_file(
        pickled("x" * 50_000) + b"q\0" + call("_codecs.encode", b"h\0") * 999
    ),
    "expected bytes, not int": torch_file(call("builtins.bytearray", pickled(1 << 40))),
    "pickle is damaged or truncated": torch_file(b"\x8e" + (1 << 40).to_bytes(8, "little")),
    "zip bomb": zip_of({"m/data.pkl": bytes(8 << 20)}, zipfile.ZIP_DEFLATED),
    "plain or truncated pickle": pickle.dumps({"a": list(range(9))}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_in_little_memory(spy, cause):
    path = spy.put("m.pt", DAMAGE[cause])
    tffs.load_tensors(TORCH / "module.pt")  # Imports are not counted.
    tracemalloc.start()
    try:
        assert_corrupt(path, cause)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_huge_memo_index_allocates_nothing(spy):
    assert tffs.load_checkpoint(spy.put("m", torch_file(b"K\x07r\xff\xff\xff\x7f"))) == 7
