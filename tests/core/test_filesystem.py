import copy
import math
import pathlib
import pickle
import subprocess
import sys

import pytest

import tffs
from tests.support.spy import SpyPlugin
from tffs.errors import path_error


def settings_of(fs):
    return fs._core.settings


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("1.5 GB", 1_500_000_000), ("64k", 64_000), (" 10 ", 10), (1e6, 10**6)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert settings_of(tffs.FileSystem(memory_cache_size=text)).memory_cache_size == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("memory_cache_size", bad)
            for bad in ("lots", "-1", -1, 1.5, "1.5", True, None, math.inf)
        ),
        ("block_size", 0),
        *(("max_connections", bad) for bad in (0, 1.5, True, "many", 5000)),
        ("retry_time", -1),
        ("hedge", "perhaps"),
        ("stat_ttl", -1),
        ("stat_ttl", math.nan),
        ("stat_ttl", "soon"),
        ("max_block_age", 0),
        ("disk_cache_dir", "s3://bucket/cache"),
        ("options", {"endpoint_url": "http://127.0.0.1"}),
        ("options", {"s4": {}}),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        tffs.FileSystem(**{name: value})


def test_a_variable_applies_only_where_the_argument_is_left_out(monkeypatch, tmp_path):
    monkeypatch.setenv("TFFS_STAT_TTL", "inf")
    monkeypatch.setenv("TFFS_DISK_CACHE_DIR", str(tmp_path))
    settings = settings_of(tffs.FileSystem(disk_cache_dir=None))
    assert (settings.stat_ttl, settings.disk_cache_dir) == (math.inf, None)
    monkeypatch.setenv("TFFS_BLOCK_SIZE", "big")
    with pytest.raises(ValueError, match=r"TFFS_BLOCK_SIZE.*'big'"):
        tffs.FileSystem()


def test_a_misspelt_variable_is_reported_once_with_the_nearest_name(monkeypatch, caplog):
    monkeypatch.setenv("TFFS_DISK_CACHE_DIRR", "secret")
    monkeypatch.setenv("TFFS_MAX_CONNECTIONS", "8")
    tffs.FileSystem()
    tffs.FileSystem()
    [message] = caplog.messages
    assert "TFFS_DISK_CACHE_DIRR " in message and "TFFS_DISK_CACHE_DIR " in message
    assert "secret" not in message


def test_the_text_none_names_no_file(monkeypatch, tmp_path, spy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFFS_DISK_CACHE_DIR", "None")
    tffs.FileSystem(trace_file="none").read_bytes(spy.put("f", b"x"))
    assert not list(tmp_path.iterdir())
    assert settings_of(tffs.FileSystem(disk_cache_dir="./None")).disk_cache_dir.endswith("/None")


def test_the_urls_that_fsspec_takes_work_in_every_call(spy, tmp_path):
    top = f"tffs://spy/{spy.name}"
    spy.put("d/f", b"data")
    assert tffs.open(f"{top}/d/f").read() == tffs.open(f"tffs://{spy.url}/d/f").read() == "data"
    assert tffs.glob(f"{top}/*/f") == [f"{top}/d/f"]
    tffs.copy(f"{top}/d", f"tffs://file{tmp_path}/d")
    assert (tmp_path / "d/f").read_bytes() == b"data"
    with pytest.raises(ValueError, match="must start with its store"):
        tffs.stat(f"tffs://{tmp_path}")


@pytest.mark.parametrize("use", ["tffs.open", "tffs.gfile", "import tffs.cli"])
def test_windows_is_said_to_be_unsupported(use):
    program = (
        "import os, sys; del os.fork, os.register_at_fork; sys.modules['fcntl'] = None;"
        f"import tffs; {use}"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError" in errors and "does not support Windows" in errors


def test_a_url_that_pathlib_has_mangled_is_explained():
    with pytest.raises(ValueError, match=r"pathlib.*'s3://bucket/key'"):
        tffs.read_bytes(pathlib.Path("s3://bucket/key"))


def test_local_paths_may_have_a_scheme_or_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tffs.write_bytes("run:/12:30", b"x")
    assert tffs.read_bytes(f"file://{tmp_path}/run:/12:30") == b"x"


def test_a_file_url_is_the_path_that_it_stands_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my model é 100%"
    tffs.write_bytes((folder / "a#b?").as_uri(), b"x")
    (folder / "a#b?").rename(folder / "a%20b")
    (listed,) = tffs.glob(f"{folder.as_uri()}/*")
    for url in (listed, (folder / "a%20b").as_uri(), f"file://{folder.name}/a%20b"):
        assert tffs.read_bytes(url) == b"x"
    (folder / "a b").write_bytes(b"meant")
    assert tffs.read_bytes((folder / "a b").as_uri()) == b"meant"
    tffs.write_bytes(f"file://localhost{tmp_path}/f", b"y")
    with pytest.raises(ValueError, match="host 'elsewhere'"):
        tffs.write_bytes("file://elsewhere/f", b"z")
    assert tffs.listdir(tmp_path) == ["f", folder.name]


def test_configure_leaves_open_files_alone(spy):
    tffs.configure(block_size=2)
    file = tffs.open(spy.put("f", b"abcdef"), "rb")
    tffs.configure(memory_cache_size=0)
    assert file.read() == b"abcdef"
    assert tffs.metrics()["requests"] == 0


def test_a_closed_filesystem_refuses_work_and_holds_nothing(spy):
    path = spy.put("f", b"x")
    with tffs.FileSystem() as fs:
        fs.read_bytes(path)
    assert fs.metrics()["bytes_cached"] == 0
    with pytest.raises(ValueError, match="closed"):
        fs.read_bytes(path)


def test_equal_settings_unpickle_to_one_instance_that_stays_open(spy):
    options = [{"anonymous": True, "region_name": "r"}, {"region_name": "r", "anonymous": True}]
    first, second = (copy.copy(tffs.FileSystem(stat_ttl=7, options={"s3": o})) for o in options)
    assert first is second is pickle.loads(pickle.dumps(first))
    assert first is not copy.copy(tffs.FileSystem(stat_ttl=8, options={"s3": options[0]}))
    first.close()
    assert second.read_bytes(spy.put("f", b"x")) == b"x"


def test_module_functions_pickle_by_name():
    assert pickle.loads(pickle.dumps(tffs.read_bytes)) is tffs.read_bytes


def test_the_repr_shows_no_option():
    options = {"s3": {"aws_access_key_id": "id", "aws_secret_access_key": "hunter2"}}
    assert "hunter2" not in repr(tffs.FileSystem(options=options))


@pytest.mark.parametrize("kind", ["FileChangedError", "CorruptFileError", "UnsupportedError"])
def test_errors_survive_pickling(kind):
    error = pickle.loads(pickle.dumps(path_error(getattr(tffs, kind), "s3://b/k", "The cause")))
    assert (type(error).__name__, error.filename, error.strerror) == (kind, "s3://b/k", "The cause")


def test_metrics_add_up(make_fs, spy):
    fs = make_fs(block_size=2000, memory_cache_size=8000)
    paths = [spy.put(str(n), bytes(2000)) for n in range(5)]
    for path in (*paths, paths[-1]):
        fs.read_bytes(path)
    expected = {"requests": 5, "bytes_fetched": 10_000, "bytes_served": 12_000, "retries": 0}
    expected |= {"hits": 1, "misses": 5, "evictions": 1, "bytes_cached": 8000}
    assert fs.metrics().items() >= expected.items()


def test_importing_and_local_files_load_no_heavy_library():
    program = "import sys, tffs; tffs.read_bytes(sys.executable, 0, 1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"boto3", "botocore", "fsspec", "numpy", "torch"} & set(loaded)


def test_a_rename_that_lands_and_then_fails_leaves_no_stale_stat(make_fs, spy, monkeypatch):
    def rename(plugin, source, target, condition):
        spy.put("new", b"moved")
        spy.delete("old")
        raise PermissionError(source)

    monkeypatch.setattr(SpyPlugin, "rename", rename)
    fs, old, new = make_fs(), spy.put("old", b"moved"), spy.put("new", b"stale")
    assert fs.read_bytes(new) == b"stale"
    with pytest.raises(PermissionError):
        fs.rename(old, new, overwrite=True)
    assert (fs.exists(old), fs.read_bytes(new)) == (False, b"moved")
