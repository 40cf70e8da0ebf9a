import json

from tests.support.shards import put_lines
from tffs.datasets import IndexedDataset


def test_a_job_needs_no_data_to_start_after_index(run, spy):
    expected = put_lines(spy.put, [3, 4, 5])
    options = ("--index-dir", f"{spy.url}/index")
    assert run("index", f"{spy.url}/{{000..001}}.txt", *options).lines == [
        f"7 samples in 2 files, 2 newly indexed, in {spy.url}/index"
    ]
    result = json.loads(run("index", f"{spy.url}/*.txt", "--json", *options).output)
    assert result == {"files": 3, "indexed": 1, "samples": 12, "index_dir": options[1]}
    spy.reads.clear()
    dataset = IndexedDataset(f"{spy.url}/*.txt", index_dir=options[1])
    assert not [path for path, *_ in spy.reads if path.endswith(".txt")]
    assert list(dataset) == expected


def test_index_fails_on_a_damaged_file_or_a_folder_that_it_cannot_write(run, spy, tmp_path):
    assert "a.tar" in run("index", spy.put("a.tar", b"no"), "--index-dir", "i", status=1).errors
    (tmp_path / "file").touch()
    assert "file/i" in run("index", spy.put("a", b"a"), "--index-dir", "file/i", status=1).errors
