"""What each release pickled or stored still works, whichever modules have moved since."""

import errno
import pickle
import shutil
from pathlib import Path

import fsspec
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX, counting, stored_state
from tests.support.tensors import FIXTURES, assert_same
from tffs import gfile
from tffs.datasets import FileDataset, LineDataset, TarDataset, TFRecordDataset

RELEASED = Path(__file__).parent / "fixtures" / "tffs-0.1.0"
BUCKET = "s3://pickled"
KEYS = {"aws_access_key_id": "fake-id", "aws_secret_access_key": "fake-secret"}
LINES = ["a1é", "a3é", "a2é", "b1é", "b2é", "a0é", "b3é", "b0é"]
MODEL = {f"layer{number}": MATRIX + number for number in range(3)}


def unpickle(name):
    return pickle.loads((RELEASED / "pickles" / f"{name}.pickle").read_bytes())


@pytest.fixture
def put(moto, monkeypatch):
    """Fills the bucket that the pickles name, and returns a way to change it behind their back."""

    def put(key, data):
        moto.client.put_object(Bucket="pickled", Key=key, Body=data)
        unpickle("filesystem").invalidate()  # Unpickled filesystems outlive a test.
        unpickle("fsspec-tffs").invalidate_cache()
        unpickle("fsspec-s3").invalidate_cache()

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.endpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")  # The keys must come from the pickles.
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    moto.client.create_bucket(Bucket="pickled")
    for file in (RELEASED / "pickles" / "bucket").iterdir():
        put(file.name, file.read_bytes())
    return put


def test_a_filesystem_reads_and_writes(put):
    fs = unpickle("filesystem")
    assert fs.read_bytes(f"{BUCKET}/digits", 2, 3) == b"234"
    fs.write_bytes(f"{BUCKET}/digits", b"new")
    assert fs.read_bytes(f"{BUCKET}/digits") == b"new"


def test_a_filesystem_keeps_its_settings_and_gets_the_defaults_of_later_ones():
    with tffs.FileSystem(
        memory_cache_size="3MiB",
        block_size=4,
        max_block_age=600,
        stat_ttl=900,
        disk_cache_size="1GiB",
        options={"s3": {**KEYS, "region_name": "us-east-1"}},
    ) as same:
        # Only equal settings unpickle to one instance.
        assert unpickle("filesystem") is pickle.loads(pickle.dumps(same))


def test_a_function_and_a_method_can_be_called(put):
    function, method = unpickle("functions")
    assert function is tffs.read_bytes
    assert method(f"{BUCKET}/digits") == b"0123456789"


@pytest.mark.parametrize(
    ("name", "kind", "samples"),
    [
        ("tfrecord-dataset", TFRecordDataset, b"a0 a1 a2 a3 b0 b1 b2 b3".split()),
        (
            "tar-dataset",
            TarDataset,
            [{"__key__": key, "txt": key.encode()} for key in ("b0", "b1", "b2", "b3", "b0")],
        ),
        ("line-dataset", LineDataset, LINES),
        ("resumed-line-dataset", LineDataset, LINES[3:]),
        (
            "file-dataset",
            FileDataset,
            [
                (f"{BUCKET}/a.txt", b"a0\xe9\na1\xe9\na2\xe9\na3\xe9\n"),
                (f"{BUCKET}/digits", b"0123456789"),
            ],
        ),
    ],
)
def test_a_dataset_yields_what_it_did_and_pickles_again(put, name, kind, samples):
    dataset = unpickle(name)
    copy = pickle.loads(pickle.dumps(dataset))
    assert type(dataset) is kind
    assert list(dataset) == list(copy) == samples


@pytest.mark.filterwarnings("ignore:The dataset repeats")
def test_a_dataset_resumes_and_changes_epoch(put):
    dataset, resumed = unpickle("line-dataset"), unpickle("line-dataset")
    assert next(iter(dataset)) == LINES[0]
    resumed.load_state_dict(dataset.state_dict())
    assert list(resumed) == LINES[1:]
    dataset.set_epoch(3)
    assert list(dataset) != LINES
    assert sorted(dataset) == sorted(LINES)


def test_a_file_dataset_keeps_its_share_and_order(put):
    dataset = unpickle("shuffled-file-dataset")
    batch = dataset.__getitems__(range(len(dataset)))
    names = ["b.txt", "digits", "a.txt", "b.tar.gz"]
    assert [path for path, _ in batch] == [f"{BUCKET}/{name}" for name in names]


@pytest.mark.parametrize("name", ["line-dataset", "file-dataset"])
def test_a_dataset_keeps_its_pinned_versions(put, name):
    put("a.txt", b"just as long...\n")
    with pytest.raises(tffs.FileChangedError):
        list(unpickle(name))


def test_the_objects_that_came_with_0_2_0_work(put):
    objects = pickle.loads((RELEASED.with_name("tffs-0.2.0") / "objects.pickle").read_bytes())
    records = b"a0 a1 a2 a3 b0 b1 b2 b3".split()
    assert list(objects["records"]) == [sample["txt"] for sample in objects["shards"]] == records
    assert [window.tobytes() for window in objects["tokens"]] == [b"01234", b"56789"]
    assert [each for each in objects["mixture"] if isinstance(each, bytes)] == records[:3]
    assert list(objects["loader"]) == [records[3:6], records[6:]]
    assert objects["per_rank"].value == 7
    with objects["manager"] as manager:
        for step, loss in enumerate([1, 3, 2]):
            manager.save(step, {}, metrics={"loss": loss})
    assert manager.steps() == [0, 2]


def test_a_manager_restores_saves_and_prunes(put):
    for file in (FIXTURES / "tffs-v1").iterdir():
        put(f"run/{file.name}", file.read_bytes())
    with unpickle("manager") as manager:
        assert_same(manager.restore(), (7, stored_state()))
        manager.save(8, {"loss": 0.5})
        manager.save(9, {"loss": 0.25}, wait=False)
    assert manager.steps() == [8, 9]
    assert manager.restore() == (9, {"loss": 0.25})


@pytest.mark.parametrize(("protocol", "path"), [("tffs", "s3/pickled"), ("s3", "pickled")])
def test_an_fsspec_filesystem_lists_and_reads(put, protocol, path):
    fs = unpickle(f"fsspec-{protocol}")
    assert isinstance(fs, fsspec.get_filesystem_class("tffs"))
    assert fs.glob(f"{path}/*.txt") == [f"{path}/a.txt", f"{path}/b.txt"]
    assert fs.cat_file(f"{path}/digits") == b"0123456789"


def test_the_result_of_fsspec_open_opens(put):
    with unpickle("fsspec-open") as file:
        assert file.read() == b"0123456789"


@pytest.mark.parametrize("name", ["fsspec-tffs-file", "fsspec-s3-file"])
def test_an_open_fsspec_file_keeps_its_position_and_version(put, name):
    with unpickle(name) as file:
        assert (file.size, file.read()) == (10, b"456789")
    put("digits", b"9876543210")
    with pytest.raises(tffs.FileChangedError), unpickle(name) as file:
        file.read()


def test_a_stat_keeps_its_fields():
    assert unpickle("stat") == tffs.Stat(size=10, mtime_ns=123, is_dir=False, version="v1")
    stat = unpickle("gfile-stat")
    assert (stat.length, stat.mtime_nsec, stat.is_directory) == (10, 123, False)


def test_each_error_keeps_its_class_path_and_cause():
    errors = unpickle("errors")
    assert len(errors) == 17
    for name, error in errors.items():
        assert type(error) is getattr(gfile if name in gfile.__all__ else tffs, name)
        assert (error.filename, error.strerror) == (f"{BUCKET}/a", "The cause")


def test_a_gfile_error_keeps_its_built_in_class_too():
    error = unpickle("gfile-combined-error")
    assert isinstance(error, gfile.FailedPreconditionError)
    assert isinstance(error, IsADirectoryError)
    assert (error.errno, error.filename) == (errno.EISDIR, "memory://folder")


@pytest.mark.parametrize("folder", ["sharded", "resharded"])
def test_shards_load_and_can_be_replaced(folder, tmp_path):
    model = shutil.copytree(RELEASED / folder, tmp_path / "model")
    assert_same(tffs.load_tensors(model), MODEL)
    with tffs.open_tensors(model) as tensors:
        assert tensors.metadata["a"] == "b"
        assert_same(tensors.slice("layer2")[3:5], MODEL["layer2"][3:5])
    tffs.save_tensors(model, {"new": MATRIX}, max_shard_size="1KB")
    assert_same(tffs.load_tensors(model), {"new": MATRIX})
    assert not set(tffs.listdir(model)) & {file.name for file in (RELEASED / folder).glob("*-of-*")}


def test_a_state_with_torch_tensors_and_clashing_names_loads():
    state = tffs.load_checkpoint(RELEASED / "state" / "torch.ckpt", framework="numpy")
    expected = {"tensor": MATRIX, "trained": MATRIX + 1, "frozen": MATRIX + 2}
    assert_same(state, {**expected, "a.b": counting("int8", 2), "a": {"b": counting("int8", 3)}})
