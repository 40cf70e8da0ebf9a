import io
import tarfile

import numpy as np
import pytest

import tffs
from tffs.datasets import TarDataset, TarWriter
from tffs.datasets.writers import tar

# Each takes 1,536 bytes, and a shard's end takes 1,024.
SAMPLES = [{"__key__": f"{index}", "bin": bytes([index]) * 1000} for index in range(7)]
THREE = 3 * 1536 + 1024


@pytest.fixture
def pattern(tmp_path):
    return f"{tmp_path}/train/{{:02}}.tar"


def write(pattern, samples, **options):
    with TarWriter(pattern, **options) as writer:
        for sample in samples:
            writer.write(sample)


def shards(pattern):
    return [list(TarDataset([path])) for path in tffs.glob(pattern.replace("{:02}", "*"))]


@pytest.mark.parametrize(("max_size", "count"), [(THREE, 3), (THREE - 1, 2), (1, 1), ("1MiB", 7)])
def test_shards_are_as_full_as_max_size_allows(pattern, max_size, count):
    write(pattern, SAMPLES, max_size=max_size)
    assert shards(pattern) == [SAMPLES[start : start + count] for start in range(0, 7, count)]
    assert len(tffs.read_bytes(pattern.format(0))) == count * 1536 + 1024


def test_no_samples_make_no_shard(pattern):
    write(pattern, [])
    assert shards(pattern) == []


def test_values_are_encoded_and_names_of_any_length_are_kept(pattern):
    key = "v1.0/" + "é" * 120
    values = {"txt": "é", "cls": np.int64(7), "Box.JSON": {"x": [1]}, "raw.json": b"{", "e": b""}
    values |= {"npy": np.eye(2), "view": memoryview(np.ones(1, "<u2")), "__url__": "a.tar"}
    write(pattern, [{"__key__": key, **values}])
    [[sample]] = shards(pattern)
    assert np.load(io.BytesIO(sample.pop("npy"))).tolist() == [[1, 0], [0, 1]]
    assert sample == {"__key__": key, "txt": "é".encode(), "cls": b"7", "view": b"\1\0"} | {
        "box.json": b'{"x": [1]}',
        "raw.json": b"{",
        "e": b"",
    }
    with tarfile.open(pattern.format(0)) as archive:
        assert archive.getnames()[0] == f"{key}.txt"


@pytest.mark.parametrize(
    ("sample", "error", "cause"),
    [
        (b"bytes", TypeError, "must be a dict"),
        ({"txt": "a"}, TypeError, "__key__"),
        ({"__key__": 5, "txt": "a"}, TypeError, "__key__"),
        ({"__key__": "a"}, ValueError, "no files"),
        ({"__key__": "0", "txt": "a"}, ValueError, "would merge"),
        *[
            ({"__key__": key, "txt": "a"}, ValueError, "would not be read back")
            for key in ("", "cat.jpg", "a/", ".a", "__meta__/a", "a\0")
        ],
        ({"__key__": "a", "b/txt": "a"}, ValueError, "would not be read back"),
        ({"__key__": "a", "txt": "a", "TXT": "b"}, ValueError, "twice"),
        ({"__key__": "a", "txt": "a", "jpg": np.eye(2)}, TypeError, "'a.jpg' is a ndarray"),
        ({"__key__": "a", "json": {1}}, TypeError, "not JSON serializable"),
        ({"__key__": "a", "npy": None}, ValueError, "Object arrays"),
        ({"__key__": "a", "bin": bytes(2000)}, ValueError, "over the limit of 2000 bytes"),
    ],
)
def test_a_bad_sample_is_refused_and_the_rest_are_kept(monkeypatch, pattern, sample, error, cause):
    monkeypatch.setattr(tar, "MAX_SAMPLE", 2000)
    with TarWriter(pattern) as writer:
        writer.write(SAMPLES[0])
        with pytest.raises(error, match=f"train/.*{cause}"):
            writer.write(sample)
        writer.write(SAMPLES[1])
    assert shards(pattern) == [SAMPLES[:2]]


@pytest.mark.parametrize("name", ["a.tar", "%05d.tar", "{}{}.tar", "{n}.tar", "{.tar", "{}.tar.gz"])
def test_a_bad_pattern_is_refused(name):
    with pytest.raises(ValueError, match=r"pattern.*memory://"):
        TarWriter(f"memory://bucket/{name}")


@pytest.mark.parametrize("how", ["raise", "discard"])
def test_only_full_shards_outlast_a_failure(pattern, how):
    writer = TarWriter(pattern, max_size=THREE)
    with pytest.raises(KeyError if how == "raise" else ValueError), writer:
        for sample in SAMPLES[:5]:
            writer.write(sample)
        assert shards(pattern) == [SAMPLES[:3]]
        if how == "raise":
            raise KeyError
        writer.discard()
        writer.write(SAMPLES[5])
    writer.close()
    assert shards(pattern) == [SAMPLES[:3]]


def test_the_writer_does_not_go_on_past_a_shard_that_was_lost(spy):
    def refuse(operation, path):
        if operation == "write" and path.endswith("01.tar"):
            raise PermissionError(path)

    spy.before = refuse
    writer = TarWriter(pattern := f"{spy.url}/{{:02}}.tar", max_size=THREE)
    with pytest.raises(PermissionError):
        for sample in SAMPLES:
            writer.write(sample)
    with pytest.raises(ValueError, match="closed"):
        writer.write(SAMPLES[6])
    assert shards(pattern) == [SAMPLES[:3]]


def test_a_shorter_run_replaces_all_of_a_longer_one(pattern):
    write(pattern, SAMPLES, max_size=1)
    before = tffs.read_bytes(pattern.format(3))
    write(pattern, SAMPLES[3:5], max_size=1)
    assert shards(pattern) == [SAMPLES[3:4], SAMPLES[4:5]]
    assert tffs.read_bytes(pattern.format(0)) == before


def test_a_run_that_fails_halfway_leaves_none_of_an_earlier_runs_shards(pattern):
    write(pattern, SAMPLES, max_size=1)
    with pytest.raises(TypeError):
        write(pattern, [*SAMPLES[3:5], None], max_size=1)
    assert shards(pattern) == [SAMPLES[3:4]]


def test_a_run_with_no_samples_deletes_nothing(pattern):
    write(pattern, SAMPLES)
    with pytest.raises(FileExistsError, match=r"earlier run.*00\.tar"):
        write(pattern, [])
    assert shards(pattern) == [SAMPLES]


@pytest.mark.parametrize("is_late", [False, True])
def test_two_writers_with_one_pattern_do_not_both_succeed(spy, is_late):
    pattern = f"{spy.url}/{{}}.tar"
    writer = TarWriter(pattern, max_size=1)
    for key in "ab" if is_late else "a":
        writer.write({"__key__": key, "txt": key})
    with TarWriter(pattern) as other:
        other.write({"__key__": "other", "txt": "other"})
    with pytest.raises(FileExistsError, match="its own pattern"):
        writer.close()
    assert [sample["__key__"] for sample in TarDataset(f"{spy.url}/*.tar")] == ["other"]


def test_two_writers_that_publish_at_one_moment_do_not_both_succeed(spy, monkeypatch):
    monkeypatch.setattr(TarWriter, "_find", lambda *shard: None)  # Neither sees the other's yet.
    first, second = (TarWriter(f"{spy.url}/{{}}.tar") for _ in range(2))
    first.write(SAMPLES[0])
    second.write(SAMPLES[1])
    first.close()
    with pytest.raises(FileExistsError, match="its own pattern"):
        second.close()
    assert list(TarDataset(f"{spy.url}/*.tar")) == SAMPLES[:1]
