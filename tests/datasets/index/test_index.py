"""The index is built once, shared, and never trusted when it is stale or damaged."""

import gzip
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tqdm

import tffs
from tests.support.shards import put_lines
from tffs.datasets import IndexedDataset
from tffs.datasets.formats import sample_index
from tffs.datasets.index import dataset_index, store
from tffs.plugin import transient

SAVED = Path(__file__).parents[2] / "fixtures" / "loader" / "index-v1"


def files_read(spy):
    found = Counter(path.rpartition("/")[2] for path, *_ in spy.reads if path.endswith(".txt"))
    spy.reads.clear()
    return found


def test_it_is_kept_in_the_cache_folder_and_only_a_changed_file_is_read_again(spy):
    expected = put_lines(spy.put, [3, 4])
    IndexedDataset(f"{spy.url}/*")
    assert files_read(spy) == {"000.txt": 1, "001.txt": 1}
    assert len(os.listdir(f"{os.environ['XDG_CACHE_HOME']}/tffs/index")) == 2
    assert not os.stat(f"{os.environ['XDG_CACHE_HOME']}/tffs").st_mode & 0o077
    spy.put("001.txt", b"same size, but other lines at all.\n\n")
    dataset = IndexedDataset(f"{spy.url}/*")
    assert files_read(spy) == {"001.txt": 1}
    assert list(dataset) == [*expected[:3], "same size, but other lines at all.", ""]
    assert {operation for operation, _ in spy.requests} <= {"list", "stat", "read"}


def test_machines_with_their_own_copy_of_a_path_do_not_replace_each_others_index(
    tmp_path, monkeypatch
):
    def on_machine(name):
        (data := tmp_path / "data").unlink(missing_ok=True)
        data.symlink_to(name)
        return list(IndexedDataset(data))

    for name in "ab":
        (tmp_path / name).write_text(name)
        on_machine(name)
    monkeypatch.delattr(store, "scan")
    assert on_machine("a") + on_machine("b") == ["a", "b"]


def test_a_local_file_that_is_rewritten_with_the_same_size_and_time_is_indexed_again(tmp_path):
    for text in ("ab\ncd\n", "a\nb\nc\n", "abcde\n"):
        (path := tmp_path / "a.txt").write_text(text)
        os.utime(path, (1, 1))
        assert list(IndexedDataset(path)) == text.split()


def test_every_spelling_of_a_local_path_has_the_same_index(put, tmp_path, monkeypatch):
    put("a", b"a")
    monkeypatch.chdir(tmp_path)
    for path in ("a", "./a", f"../{tmp_path.name}/a", tmp_path / "a", f"file://{tmp_path}/a"):
        IndexedDataset(path, index_dir="index")
    assert len(os.listdir("index")) == 1


def test_indexing_leaves_the_start_method_to_the_program(put, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    monkeypatch.delattr(tqdm.tqdm, "_lock", raising=False)  # As in a new process.
    monkeypatch.delattr(tqdm.std.TqdmDefaultWriteLock, "mp_lock", raising=False)
    put("a", b"a")
    IndexedDataset(tmp_path / "a")
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_every_cut_or_changed_index_is_rebuilt(spy):
    expected = put_lines(spy.put, [5])
    options = {"index_dir": f"{spy.url}/index"}
    IndexedDataset(f"{spy.url}/*", **options)
    [name] = tffs.listdir(options["index_dir"])
    whole = tffs.read_bytes(f"{spy.url}/index/{name}")
    cut = [whole[:end] for end in range(0, len(whole), 9)]
    changed = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(12, len(whole), 9)]
    for data in [*cut, *changed, whole + b"more"]:
        spy.put(f"index/{name}", data)
        assert list(IndexedDataset(f"{spy.url}/*", **options)) == expected
    assert tffs.read_bytes(f"{spy.url}/index/{name}") == whole


def test_jobs_that_start_together_share_the_work(spy, make_fs, monkeypatch):
    monkeypatch.setattr(store, "_SCANS_AT_ONCE", 1)
    monkeypatch.setattr(store, "_POLL_SECONDS", 0.001)
    expected = put_lines(spy.put, [2] * 6)
    together = threading.Barrier(3)  # No file is read unless each job is reading one.
    spy.before = lambda _, path: path.endswith(".txt") and together.wait(30)

    def job(fs):
        return IndexedDataset(f"{spy.url}/*", index_dir=f"{spy.url}/index", fs=fs)

    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(job, [make_fs() for _ in range(3)]))
    spy.before = lambda *request: None
    assert list(files_read(spy).values()) == [1] * 6
    assert [list(each) for each in datasets] == [expected] * 3
    assert len(tffs.listdir(f"{spy.url}/index")) == 6
    assert [operation for operation, _ in spy.requests].count("delete") == 6  # Only to build.


def test_a_claim_is_waited_for_until_it_stops_changing(spy, tmp_path, clock, monkeypatch):
    expected = put_lines(spy.put, [2])
    IndexedDataset(f"{spy.url}/*", index_dir=tmp_path)
    [stored] = tmp_path.iterdir()
    claim, start = stored.rename(stored.with_suffix(".claim")), clock()

    def sleep(seconds):
        clock.tick(1)
        if clock() <= start + 30:
            tffs.write_bytes(claim, b"x" * int(clock()))

    fake = SimpleNamespace(monotonic=clock, sleep=sleep, time_ns=time.time_ns)
    monkeypatch.setattr(store, "time", fake)
    monkeypatch.setattr("tffs.core.shared.claims.time", fake)
    assert list(IndexedDataset(f"{spy.url}/*", index_dir=tmp_path)) == expected
    assert clock() - start == 41
    assert list(tmp_path.iterdir()) == [stored]


def test_a_killed_jobs_claim_is_renewed_before_its_file_is_read(spy, monkeypatch):
    put_lines(spy.put, [2])
    IndexedDataset(f"{spy.url}/*", index_dir=f"{spy.url}/index")
    [name] = tffs.listdir(f"{spy.url}/index")
    spy.delete(f"index/{name}")
    claim = spy.put(f"index/{name.replace('.index', '.claim')}", b"old")
    monkeypatch.setattr(store, "_ABANDONED_SECONDS", -1)
    seen = []  # Or else every job that waits would read it too.
    spy.before = lambda _, path: path.endswith(".txt") and seen.append(tffs.read_bytes(claim))
    IndexedDataset(f"{spy.url}/*", index_dir=f"{spy.url}/index")
    assert seen and b"old" not in seen


def test_dead_claims_are_not_waited_for_and_are_removed(spy, tmp_path, monkeypatch):
    put_lines(spy.put, [2, 2])
    IndexedDataset(f"{spy.url}/*", index_dir=tmp_path)
    built, unbuilt = stored = sorted(tmp_path.iterdir())
    built.with_suffix(".claim").touch()
    live, of_no_file = (tmp_path / f"{digit * 32}.v1.claim" for digit in "01")
    live.touch()
    for old in (of_no_file, unbuilt.rename(unbuilt.with_suffix(".claim"))):
        old.touch()
        os.utime(old, (1, 1))
    monkeypatch.delattr(store, "_POLL_SECONDS")
    IndexedDataset(f"{spy.url}/*", index_dir=tmp_path)
    assert sorted(tmp_path.iterdir()) == [live, *stored]


@pytest.mark.parametrize("failing", ["stat", "write", "delete"])
def test_claims_that_always_fail_are_given_up_at_once(spy, make_fs, monkeypatch, failing):
    def fail(operation, path):
        if operation == failing and path.endswith(".claim"):
            failures.append(path)
            raise transient(OSError(path))

    monkeypatch.setattr(store, "_SCANS_AT_ONCE", 1)
    expected, failures, spy.before = put_lines(spy.put, [2] * 5), [], fail
    dataset = IndexedDataset(f"{spy.url}/*", index_dir=f"{spy.url}/index", fs=make_fs())
    assert list(dataset) == expected and len(failures) == 3
    assert len(tffs.glob(f"{spy.url}/index/*.index")) == 5


def test_a_folder_that_cannot_be_written_gives_one_warning(spy, put, tmp_path, caplog):
    expected = put_lines(spy.put, [2, 2])
    put("file", b"")
    assert list(IndexedDataset(f"{spy.url}/*", index_dir=tmp_path / "file" / "index")) == expected
    assert caplog.text.count("index is not kept") == 1


def test_a_large_index_is_one_mapped_file_that_pickles_leave_out(spy, monkeypatch):
    monkeypatch.setattr(dataset_index, "_MOST_IN_MEMORY", 100)
    expected = put_lines(spy.put, [1000, 2000])
    options = {"index_dir": f"{spy.url}/index"}
    pickled = pickle.dumps(IndexedDataset(f"{spy.url}/*", **options))
    [mapped] = Path(tempfile.gettempdir()).glob(f"tffs-index-*/{'?' * 32}")
    assert len(pickled) < 3000 and mapped.stat().st_size < 12.1 * 3000
    spy.reads.clear()
    assert pickle.loads(pickled)[2999] == expected[2999]
    assert len(spy.reads) == 1

    whole = mapped.read_bytes()
    for damaged in (b"", whole[:-1], b"\1" + whole[1:]):
        mapped.unlink()
        mapped.write_bytes(damaged)
        assert IndexedDataset(f"{spy.url}/*", **options)[0] == expected[0]
        assert mapped.read_bytes() == whole

    os.utime(mapped, (0, 0))
    IndexedDataset(f"{spy.url}/001.txt", **options)
    assert not mapped.exists()


def test_an_index_of_version_1_is_read():
    data = SAVED.read_bytes()
    contents = sample_index.check(data, ("s3://b/a.jsonl", 12, "etag"))
    assert contents == ("lines", "ranges", [3], [], [], None)
    assert sample_index.decode_spans(data).tolist() == [(0, 3), (4, 5), (9, 3)]
    with pytest.raises(ValueError, match="another version"):
        sample_index.check(data, ("s3://b/a.jsonl", 12, "other"))


@pytest.mark.parametrize(
    ("old", "new", "size"),
    [
        (b'"warnings": []', b'"warnings": ["The files are apart"]', 12),
        (b'"columns": []', b'"columns": ["a"]', 12),
        (b" 12, ", b" 130, ", 130),
    ],
)
def test_an_index_that_was_made_with_too_few_checks_is_not_trusted(old, new, size):
    data = gzip.compress(gzip.decompress(SAVED.read_bytes()).replace(old, new))
    with pytest.raises(ValueError, match="fewer checks"):
        sample_index.check(data, ("s3://b/a.jsonl", size, "etag"))
