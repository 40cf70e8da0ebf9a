"""A folder that four ranks of torch.distributed.checkpoint saved, read with no torch."""

import os
import pickle
import shutil
from argparse import Namespace

import pytest
from click.testing import CliRunner

import tffs
from tests.support.checkpoint_contents import counting
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, put_folder, zip_of
from tffs.checkpoints.formats.sharding import tile
from tffs.checkpoints.tensors.snapshots import FileWindow
from tffs.cli.app import program
from tffs.core import components_of

MODEL = {"grid": counting("float32", 7, 5), "row": counting("bfloat16", 1, 3)}
STATE = {"model": MODEL, "plain": counting("int64", 4), "step": 7}
FLAT = {"model.grid": MODEL["grid"], "model.row": MODEL["row"], "plain": STATE["plain"]}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "dcp", tmp_path / "dcp")


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def test_it_loads_flat_nested_and_in_slices(spy, caplog):
    url = put_folder(spy, "dcp")
    assert_same(tffs.load_tensors(url), FLAT)
    assert_same(tffs.load_checkpoint(f"{url}/.metadata", framework="numpy"), STATE)
    with tffs.open_tensors(url) as tensors:
        assert_same(tensors.slice("model.grid")[1::2, 2:], MODEL["grid"][1::2, 2:])
    assert not caplog.messages


def test_an_item_fills_pieces_from_what_it_holds_and_from_its_file(spy, make_fs):
    core = components_of(make_fs())
    with core.snapshots.pin(core.locate(spy.put("data", bytes(range(100)))), []) as file:
        window = FileWindow(file, 10, 20)
        window.held = [(0, memoryview(b"held"))]
        pieces = [(offset, memoryview(bytearray(3))) for offset in (1, 2, 18)]
        assert window.read_into(pieces) == 8
        assert [view for _, view in pieces] == [b"eld", bytes([12, 13, 14]), bytes([28, 29, 0])]
        with pytest.raises(ValueError, match="outside the item"):
            window.read_into(pieces, bulk="model")


def test_it_is_inspected_and_converted(folder):
    assert "model.grid" in CliRunner().invoke(program, ["inspect", str(folder)]).output
    assert CliRunner().invoke(program, ["convert", str(folder), f"{folder}.st"]).exit_code == 0
    assert_same(tffs.load_tensors(f"{folder}.st"), FLAT)


def test_keys_open_only_the_files_that_hold_them(spy):
    tffs.load_tensors(put_folder(spy, "dcp"), keys=["plain"])
    assert len({path for path, _, _ in spy.reads if path.endswith(".distcp")}) == 1


def test_it_is_not_hidden_by_another_file_in_its_folder(folder):
    shutil.copy(FIXTURES / "torch/state.pt", folder / "meta.pt")  # As Lightning adds.
    assert_same(tffs.load_tensors(folder), FLAT)


@pytest.mark.parametrize("name", ["common.pt", "meta.pt"])
@pytest.mark.parametrize("inside", ["", "/.metadata"])
def test_the_state_that_megatron_or_lightning_put_beside_it_is_restored(folder, name, inside):
    more = {"args": Namespace(lr=0.1), "model": {"extra": counting("f4", 2)}, "step": 7}
    (folder / name).write_bytes(zip_of({"m/data.pkl": pickle.dumps(more, 2)}))
    expected = STATE | more | {"model": MODEL | more["model"]}
    assert_same(tffs.load_checkpoint(f"{folder}{inside}", framework="numpy"), expected)
    assert ("model.extra" in tffs.load_tensors(f"{folder}{inside}")) == (name == "common.pt")


def test_into_gives_back_the_empty_dicts_of_which_dcp_saves_no_trace(folder):
    into = {"model": {"hooks": {}}, "optimizer": {"state": {"w": {}}}, "step": 0}
    state = tffs.load_checkpoint(folder, into=into, framework="numpy")
    assert state["model"]["hooks"] == {} and state["optimizer"] == into["optimizer"]


def test_nothing_in_its_metadata_runs(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes()[:-1] + pickle.dumps(Trap(), 0)[:-1] + b"0.")
    assert_same(tffs.load_tensors(folder), FLAT)
    assert not (folder / "ran").exists()


def test_a_missing_cut_or_foreign_data_file_is_named(folder):
    data = folder / "__3_0.distcp"
    replace_in(data, b"FloatStorage", b"ShortStorage")
    assert_corrupt(folder, r"CRC.*'model.grid'", data)
    os.truncate(data, 100)
    assert_corrupt(folder, "truncated", data)
    data.unlink()
    assert_corrupt(folder, "__3_0.distcp', which is missing", folder / ".metadata")


def test_metadata_that_disagrees_with_a_chunk_or_leaves_the_folder_is_refused(folder):
    replace_in(folder / ".metadata", b"\x05int64", b"\x05int32")
    with pytest.raises(tffs.CorruptFileError, match=r"no int32 tensor of shape \[4\]"):
        tffs.load_tensors(folder)
    replace_in(folder / ".metadata", b"__3_0.", b"../_0.")
    assert_corrupt(folder, "outside its folder", folder / ".metadata")


def test_an_unfinished_save_is_named(folder):
    (folder / ".metadata").unlink()
    with pytest.raises(FileNotFoundError, match="did not finish"):
        tffs.load_tensors(folder)


@pytest.mark.parametrize(
    ("edges", "tiles"),
    [
        ([(0, 1, 0, 2), (1, 2, 0, 1), (1, 2, 1, 2)], True),
        ([(0, 1, 0, 2), (0, 2, 0, 1)], False),  # As many elements as the tensor has.
        ([(0, 1, 0, 2)], False),
        ([(0, 1, 0, 2), (2, 3, 0, 2)], False),
        ([], False),
    ],
)
def test_chunks_must_cover_each_element_once(edges, tiles):
    assert tile([(range(a, b), range(c, d)) for a, b, c, d in edges], (2, 2)) == tiles
