"""Writes, copies and odd keys on a store that enforces conditions and part sizes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.filesystems import noise
from tests.support.markers import FULL_MARKERS, check_a_full_marker_is_kept
from tests.support.programs import output_of
from tests.support.wire import PATIENT
from tffs import FileChangedError
from tffs_s3.operations import copies

PART = 5 << 20


@pytest.fixture(params=[{}, {"transport": "boto3"}], ids=["lean", "boto3"])
def fs(request, make_fs, bucket):
    return make_fs(options=bucket.options(part_size=PART, **request.param))


def etag(bucket, key):
    return bucket.client.head_object(Bucket=bucket.name, Key=key)["ETag"].strip('"')


def winners_of(write, contents, loss):
    barrier = threading.Barrier(len(contents), timeout=60)

    def attempt(data):
        try:
            write(data, barrier.wait)
        except loss:
            return None
        return data

    with ThreadPoolExecutor(len(contents)) as pool:
        return list(filter(None, pool.map(attempt, contents)))


@pytest.mark.parametrize("size", [10, PART + 10])
def test_of_racing_x_writers_exactly_one_wins(fs, bucket, size):
    def write(data, line_up):
        with fs.open(f"{bucket.url}/f", "xb") as file:
            file.write(data)
            line_up()

    winners = winners_of(write, [noise(size, seed) for seed in range(4)], FileExistsError)
    assert winners == [bucket.get("f")]
    assert bucket.open_uploads() == []


@pytest.mark.parametrize("size", [10, PART + 10])
def test_of_racing_if_version_writers_exactly_one_wins(fs, bucket, size):
    path = f"{bucket.url}/f"
    version = fs.write_bytes(path, noise(size, 99)).version

    def write(data, line_up):
        line_up()
        fs.write_bytes(path, data, if_version=version)

    winners = winners_of(write, [noise(size, seed) for seed in range(4)], FileChangedError)
    assert winners == [bucket.get("f")]
    assert bucket.open_uploads() == []


@pytest.mark.parametrize("size", [10, PART + 10])
def test_if_version_does_not_bring_back_a_deleted_file(fs, bucket, size):
    path = f"{bucket.url}/f"
    version = fs.write_bytes(path, b"old").version
    fs.remove(path)
    with pytest.raises(FileChangedError):
        fs.write_bytes(path, noise(size), if_version=version)
    assert (bucket.keys(), bucket.open_uploads()) == ([], [])


def test_of_racing_appends_exactly_one_wins(fs, bucket):
    path = bucket.put("f", noise(PART + 10))

    def write(data, line_up):
        with fs.open(path, "ab") as file:
            file.write(data)
            line_up()

    [winner] = winners_of(write, [b"a", b"b", b"c"], FileChangedError)
    assert bucket.get("f") == noise(PART + 10) + winner


def test_a_stream_goes_in_equal_parts(fs, bucket):
    data = noise(3 * PART + 1)
    with fs.open(f"{bucket.url}/f", "wb") as file:
        for start in range(0, len(data), 999_983):
            file.write(data[start : start + 999_983])
    heads = [
        bucket.client.head_object(Bucket=bucket.name, Key="f", PartNumber=number)
        for number in (1, 2, 3, 4)
    ]
    assert [head["ContentLength"] for head in heads] == [PART, PART, PART, 1]
    assert bucket.get("f") == data


def test_a_large_copy_is_made_by_the_server_in_parts(fs, bucket, monkeypatch):
    monkeypatch.setattr(copies, "_COPY_PART", PART)
    data, other = noise(2 * PART + 7), bucket.server.new_bucket()
    fs.copy(bucket.put("a #1", data), f"{bucket.url}/b")
    fs.rename(f"{bucket.url}/b", f"{other.url}/c")
    assert (other.get("c"), bucket.keys()) == (data, ["a #1"])
    assert etag(other, "c").endswith("-3")
    assert fs.metrics()["bytes_served"] == fs.metrics()["bytes_written"] == 0


def test_2000_files_in_20_folders_take_few_requests(make_fs, bucket):
    fs = make_fs(options=bucket.options(), retry=PATIENT)
    paths = sorted(f"{bucket.url}/t/d{n % 20}/{n}" for n in range(2000))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: fs.write_bytes(path, b""), paths))
    top = f"{bucket.url}/t"
    for find in (
        lambda: [f"{directory}/{name}" for directory, _, names in fs.walk(top) for name in names],
        lambda: fs.glob(f"{top}/**/[0-9]*"),
        lambda: fs.glob(f"{top}/*/**/*"),
        lambda: fs.rmtree(top) or paths,
    ):
        before = fs.metrics()["requests"]
        assert sorted(find()) == paths
        assert fs.metrics()["requests"] - before <= 5
    assert bucket.keys() == []


def test_odd_keys_and_markers_survive_a_trip_to_disk_and_back(fs, bucket, tmp_path):
    keys = ["a #1", "a?b", "a+b", "100%25", "f[1].txt", "1/\u00e9", "2/e\u0301", "x/hollow/"]
    for key in [*keys, "", "x/"]:
        bucket.put(f"d/{key}", b"" if key[-1:] in "/" else key.encode())
    fs.rename(f"{bucket.url}/d", f"{bucket.url}/e")
    fs.rename(f"{bucket.url}/e", tmp_path / "f")
    assert bucket.keys() == []
    fs.rename(tmp_path / "f", f"{bucket.url}/g")
    assert sorted(bucket.keys()) == sorted(f"g/{key}" for key in keys)
    assert [bucket.get(f"g/{key}").decode() for key in keys[:-1]] == keys[:-1]


@pytest.mark.parametrize("marker", FULL_MARKERS)
def test_bytes_in_a_folder_marker_are_never_lost(fs, bucket, tmp_path, marker):
    check_a_full_marker_is_kept(fs, bucket, tmp_path, marker)


def test_a_forked_childs_exit_leaves_the_upload_and_the_parents_exit_aborts_its_own(bucket):
    source = """
        import os
        kept, left_open = tffs.open(path + "/kept", "wb"), tffs.open(path + "/left-open", "wb")
        kept.write(b"k" * (20 << 20))
        if not os.fork():
            sys.exit()
        os.wait()
        kept.close()
        left_open.write(bytes(40 << 20))
    """
    output_of(source, bucket.url, bucket.server.environment, status=1)
    assert (bucket.keys(), bucket.open_uploads()) == (["kept"], [])
    assert bucket.get("kept") == b"k" * (20 << 20)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_saves_and_loads_through_our_files(make_fs, bucket, tmp_path, zipped):
    import torch

    fs = make_fs(options=bucket.options(part_size=PART))
    state = {"w": torch.arange(2_000_000.0), "b": torch.ones(3, dtype=torch.bfloat16), "step": 7}
    for path in (f"{bucket.url}/model.pt", tmp_path / "model.pt"):
        with fs.open(path, "wb") as file:
            torch.save(state, file, _use_new_zipfile_serialization=zipped)
        with fs.open(path, "rb") as file:
            torch.testing.assert_close(torch.load(file, weights_only=True), state)
    assert os.listdir(tmp_path) == ["model.pt"]
