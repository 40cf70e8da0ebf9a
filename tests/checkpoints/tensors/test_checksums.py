import io
import shutil
import zipfile

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import tensor, torch_file
from tests.support.checkpoint_contents import MATRIX, stored_state
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, fetched, random_array
from tffs.checkpoints.frameworks import live_tensor
from tffs.checkpoints.tensors import checked_region

BIG = random_array("f4", (1024, 1000))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_a_file_with_checksums_still_opens():
    path = tffs.CheckpointManager(FIXTURES / "tffs-checksums").path(7)
    assert_same(tffs.load_checkpoint(path), stored_state())
    assert tffs.verify(path).unchecked == []


def test_no_flipped_bit_goes_unseen(spy):
    tffs.save_checkpoint(f"{spy.url}/m", {"w": numpy.ones(2, "f4"), "lr": 0.5})
    data = tffs.read_bytes(f"{spy.url}/m")
    for offset in range(len(data)):
        damaged = bytearray(data)
        damaged[offset] ^= 1 << offset % 8
        with pytest.raises(tffs.CorruptFileError):
            tffs.load_checkpoint(spy.put(str(offset), damaged))


@pytest.mark.parametrize(
    "read",
    [
        tffs.load_checkpoint,
        tffs.load_tensors,
        tffs.verify,
        lambda path: tffs.load_checkpoint(path, into={"big": numpy.zeros_like(BIG)}),
        lambda path: tffs.open_tensors(path).slice("big")[-2],
        lambda path: tffs.open_tensors(path).slice("big")[:, 3],
    ],
)
def test_every_reader_names_the_damaged_tensor(tmp_path, spy, read):
    tffs.save_checkpoint(path := tmp_path / "m", {"big": BIG})
    flip(path, -1)
    for each in path, spy.put("m", path.read_bytes()):
        with pytest.raises(tffs.CorruptFileError, match="'big' fails its checksum") as caught:
            read(each)
        assert caught.value.filename == str(each)


@pytest.mark.parametrize("scratch", [0, 32 << 20])
@pytest.mark.parametrize(
    "index", [numpy.s_[100:700], numpy.s_[5, 7:9], numpy.s_[::300], numpy.s_[:, 10:20], ...]
)
def test_a_slice_is_right_wherever_it_cuts_the_chunks(spy, monkeypatch, scratch, index):
    monkeypatch.setattr(checked_region, "_SCRATCH_BYTES", scratch)
    tffs.save_checkpoint(f"{spy.url}/m", {"before": MATRIX, "big": BIG})
    assert_same(tffs.open_tensors(f"{spy.url}/m").slice("big")[index], BIG[index])


def test_a_slice_fetches_only_its_chunks_and_ignores_damage_elsewhere(spy, tmp_path):
    tffs.save_checkpoint(tmp_path / "m", {"big": BIG})
    flip(tmp_path / "m", -1)
    tensors = tffs.open_tensors(spy.put("m", (tmp_path / "m").read_bytes()))
    spy.reads.clear()
    assert_same(tensors.slice("big")[300:600], BIG[300:600])
    assert len(spy.reads) <= 2 and fetched(spy) < 1.12 * BIG[300:600].nbytes


@pytest.mark.parametrize("piece", [4000, 700_000, 1 << 20, 3 << 20])
def test_sums_do_not_depend_on_how_the_bytes_arrive(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(live_tensor, "_COPY_BYTES", piece)
    tffs.save_checkpoint(tmp_path / "in pieces", numpy.asfortranarray(BIG))
    tffs.save_checkpoint(tmp_path / "at once", BIG)
    assert (tmp_path / "in pieces").read_bytes() == (tmp_path / "at once").read_bytes()


@pytest.mark.parametrize("offset", [60, 3_000_000], ids=["header", "tensor"])
def test_a_bad_block_in_the_disk_tier_is_dropped_and_fetched_again(spy, make_fs, tmp_path, offset):
    path = f"{spy.url}/m"
    tffs.save_checkpoint(path, {"big": BIG})

    def garble(download):
        _, start, length = spy.reads[-1]
        if start <= offset < start + length:
            download.readinto(
                data := memoryview(bytearray(min(length, download.stat.size - start)))
            )
            data[offset - start] ^= 1
            return tffs.plugin.Download(download.stat, io.BytesIO(data))
        return download

    def load():
        return tffs.load_checkpoint(path, fs=make_fs(disk_cache_dir=tmp_path))

    spy.wrap_download = garble
    make_fs(disk_cache_dir=tmp_path, max_connections=1).prefetch(path)
    spy.wrap_download = lambda download: download
    spy.reads.clear()
    assert_same(load(), {"big": BIG})
    assert spy.reads and (offset < 1000 or fetched(spy) <= 512 << 10)
    spy.reads.clear()
    assert_same(load(), {"big": BIG})
    assert not spy.reads


def test_verify_reads_the_store_and_not_a_cache(spy, make_fs, tmp_path):
    fs = make_fs(disk_cache_dir=tmp_path)
    tffs.save_checkpoint(path := f"{spy.url}/m", {"big": BIG})
    fs.prefetch(path)
    tffs.load_checkpoint(path, fs=fs)
    spy.reads.clear()
    assert tffs.verify(path, fs=fs).checked == ["big"]
    assert fetched(spy) >= BIG.nbytes


@pytest.mark.parametrize(
    ("name", "is_checked"),
    [
        ("sharded-bin", True),
        ("tf-sharded/ckpt", True),
        ("numpy/stored.npz", True),
        ("numpy/deflated.npz", True),
        ("dcp", True),
        ("torch/legacy.pt", False),
        ("numpy/fortran.npy", False),
        ("sharded-safetensors", False),
    ],
)
def test_verify_says_how_far_a_format_can_be_checked(name, is_checked):
    result, tensors = tffs.verify(FIXTURES / name), tffs.open_tensors(FIXTURES / name)
    assert sorted(result.checked + result.unchecked) == sorted(tensors)
    readable = [name for name in tensors if not tensors.info(name).problem]
    assert result.checked == (readable if is_checked else [])


def test_verify_finds_the_tensor_of_a_damaged_torch_storage(tmp_path):
    source = FIXTURES / "sharded-bin/pytorch_model-00001-of-00002.bin"
    (path := tmp_path / "m").write_bytes(data := source.read_bytes())
    with zipfile.ZipFile(source) as archive:
        storage = archive.read(next(name for name in archive.namelist() if "/data/" in name))
    flip(path, data.index(storage))
    [name] = [n for n, each in tffs.load_tensors(source).items() if each.tobytes() == storage]
    with pytest.raises(tffs.CorruptFileError, match=f"Tensor '{name}': .* fails its CRC"):
        tffs.verify(path)


COUNT = 600_000
STORAGE_VIEWS = {
    "whole": [((COUNT,), (1,), 0)],
    "tied": [((2, COUNT // 2), (COUNT // 2, 1), 0), ((COUNT // 2, 2), (1, COUNT // 2), 0)],
    "halves": [((COUNT // 2,), (1,), 0), ((COUNT // 2 - 9,), (1,), COUNT // 2 + 5)],
    "overlapping": [((COUNT - 9,), (1,), 0), ((COUNT - 9,), (1,), 5)],
    "strided": [((COUNT // 2,), (2,), 0)],
}


@pytest.mark.parametrize("views", STORAGE_VIEWS.values(), ids=STORAGE_VIEWS)
def test_a_flipped_bit_in_a_torch_storage_fails_every_load(tmp_path, spy, views):
    storage = numpy.arange(COUNT, dtype="f4")
    tensors = (tensor(shape, steps, offset=at, count=COUNT) for shape, steps, at in views)
    data = torch_file(b"(" + b"".join(tensors) + b"l", storage.tobytes())
    expected = [
        numpy.ndarray(shape, "f4", storage, 4 * at, [4 * step for step in steps])
        for shape, steps, at in views
    ]
    reads = [
        lambda path: list(tffs.load_tensors(path).values()),
        lambda path: list(tffs.load_tensors(path, mmap=True).values()),
        lambda path: list(tffs.open_tensors(path).values()),
        lambda path: tffs.load_checkpoint(path, into=[numpy.zeros(v[0], "f4") for v in views]),
    ]
    (local := tmp_path / "m").write_bytes(data)
    for read in reads:
        assert_same(read(local), expected)
    flip(local, data.index(storage[1000:1002].tobytes()))
    remote = spy.put("m", local.read_bytes())
    for read, path in [*((read, local) for read in reads), (reads[0], remote)]:
        with pytest.raises(tffs.CorruptFileError, match="fails its CRC"):
            read(path)


def test_a_flipped_bit_in_a_dcp_chunk_fails_the_load(tmp_path):
    folder = shutil.copytree(FIXTURES / "dcp", tmp_path / "dcp")
    plain = numpy.arange(4).tobytes()
    [path] = [each for each in folder.iterdir() if plain in each.read_bytes()]
    flip(path, path.read_bytes().index(plain))
    assert_corrupt(folder, "fails its CRC", path)


def test_a_converted_state_does_not_keep_the_old_checksums(tmp_path):
    tffs.save_checkpoint(tmp_path / "a", {"w": MATRIX})
    with safetensors.safe_open(tmp_path / "a", "np") as file:
        tffs.save_tensors(tmp_path / "b", {"v": MATRIX}, metadata=file.metadata())
    assert tffs.open_tensors(tmp_path / "a").metadata == {}
    assert tffs.verify(tmp_path / "b").unchecked == ["v"]


def test_skip_damaged_takes_the_newest_sound_step_or_raises(tmp_path, caplog):
    manager = tffs.CheckpointManager(tmp_path)
    for step in range(1, 6):
        manager.save(step, {"w": numpy.full(3, step)})
    flip(tmp_path / manager.path(5), -1)
    (tmp_path / manager.path(4)).unlink()
    (tmp_path / "step-3.tffs.json").write_text("{")
    with pytest.raises(tffs.CorruptFileError, match="'w' fails"):
        manager.restore()
    into = {"w": numpy.zeros(3, int)}
    assert manager.restore(skip_damaged=True, into=into)[0] == 2 and list(into["w"]) == [2, 2, 2]
    assert [message.split(" of ")[0][-1] for message in caplog.messages] == ["5", "4", "3"]
    assert manager.restore(1, skip_damaged=True)[0] == 1
    for step in 1, 2:
        manager.delete(step)
    with pytest.raises(tffs.CorruptFileError, match="Every step is damaged"):
        manager.restore(skip_damaged=True)


def test_a_file_that_safetensors_wrote_again_loads_unless_it_was_changed(tmp_path):
    state = {"z": numpy.ones(3, "i1"), "b": MATRIX, "a": numpy.ones(2), "step": 5}
    tffs.save_checkpoint(tmp_path / "m", state)
    tensors = safetensors.numpy.load_file(tmp_path / "m")
    metadata = safetensors.safe_open(tmp_path / "m", "np").metadata()
    safetensors.numpy.save_file(tensors, tmp_path / "same", metadata=metadata)
    assert_same(tffs.load_checkpoint(tmp_path / "same"), state)
    assert tffs.verify(tmp_path / "same").unchecked == []
    safetensors.numpy.save_file(tensors | {"a": MATRIX}, tmp_path / "new", metadata=metadata)
    with pytest.raises(tffs.CorruptFileError, match="If another tool changed the file"):
        tffs.load_checkpoint(tmp_path / "new")
