import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest

import tffs
from tffs.plugin import CONTRACT_VERSION, Plugin, register, registry, schemes
from tffs_memory import MemoryPlugin


class Custom(MemoryPlugin):
    def __init__(self, scheme, options):
        self.given = (scheme, options)


@pytest.fixture(autouse=True)
def entry_points(monkeypatch):
    """Entry points to add to. Neither they nor registrations outlive the test."""
    found = dict(registry._entry_points())
    monkeypatch.setattr(registry, "_entry_points", lambda: found)
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))

    def add(name, target):
        found[name] = EntryPoint(name, target, "tffs.plugins")

    return add


def plugin_of(fs, url):
    return fs._core.locate(url).store.plugin


def test_a_backend_is_imported_only_when_its_scheme_is_used():
    script = """
import sys, tffs
def loaded():
    print(*sorted({"tffs_memory", "tffs_s3", "tffs_fsspec", "boto3", "fsspec"} & set(sys.modules)))
assert {"file", "memory", "s3", "s3a"} <= set(tffs.plugin.schemes())
loaded()
tffs.exists("memory://f")
loaded()
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["", "tffs_memory"]


def test_a_plugin_registered_by_hand_gets_its_scheme_and_options(make_fs):
    register("My+Store", Custom)
    fs = make_fs(options={"my+store": {"region": "north"}})
    fs.write_bytes("MY+STORE://b/f", b"data")
    assert fs.read_bytes("my+store://b/f") == b"data"
    assert plugin_of(fs, "my+store://b").given == ("my+store", {"region": "north"})
    assert "my+store" in schemes()


def test_a_scheme_is_replaced_only_on_request(make_fs):
    earlier = make_fs()
    assert not earlier.exists("memory://absent")
    with pytest.raises(ValueError, match="replace=True"):
        register("memory", Custom)
    register("memory", Custom, replace=True)
    register("memory", Custom)  # The same again is harmless.
    assert type(plugin_of(make_fs(), "memory://")) is Custom
    assert type(plugin_of(earlier, "memory://")) is MemoryPlugin


@pytest.mark.parametrize("scheme", ["", "3d", "a b", "s3://", "_fallback"])
def test_a_name_that_is_no_scheme_is_refused(scheme):
    with pytest.raises(ValueError, match="not a URL scheme"):
        register(scheme, Custom)


def test_an_alias_shares_files_caches_and_options(make_fs):
    register("real", Custom)
    register("nick", "Real")
    fs = make_fs(options={"nick": {"a": 1}})
    fs.write_bytes("real://b/f", b"old")
    assert fs.read_bytes("nick://b/f") == b"old"
    fs.write_bytes("real://b/f", b"new")
    assert fs.read_bytes("nick://b/f") == b"new"
    assert plugin_of(fs, "nick://b").given == ("real", {"a": 1})


def test_s3a_is_s3(make_fs):
    assert make_fs()._core.locate("s3a://b/k").path == "s3://b/k"


def test_a_loop_of_aliases_is_reported():
    register("ping", "pong")
    register("pong", "ping")
    with pytest.raises(ValueError, match="ping -> pong"):
        tffs.exists("ping://f")


class FromTheFuture(MemoryPlugin):
    contract_version = CONTRACT_VERSION + 1


class Unversioned(Plugin):
    stat = read = write = list = delete = MemoryPlugin.stat


class Partial(Plugin):
    contract_version = 1
    stat = read = list = MemoryPlugin.stat


REFUSALS = [
    (FromTheFuture, f"FromTheFuture.*new://.*version {CONTRACT_VERSION + 1}.*upgrade tffs"),
    (Unversioned, "Unversioned.*must state its contract_version"),
    (Partial, "Partial.*lacks required operations: delete, write"),
    (plugin_of, "must be a Plugin subclass"),
]


@pytest.mark.parametrize(("plugin", "message"), REFUSALS)
def test_an_unfit_plugin_is_refused_by_name(plugin, message):
    with pytest.raises(TypeError, match=message):
        register("new", plugin)
    assert "new" not in schemes()


@pytest.mark.parametrize(("plugin", "message"), REFUSALS)
def test_an_unfit_entry_point_fails_only_its_own_scheme(entry_points, plugin, message):
    entry_points("new", f"{__name__}:{plugin.__name__}")
    with pytest.raises(TypeError, match=message):
        tffs.exists("new://f")
    assert not tffs.exists("memory://absent")


def test_an_entry_point_that_cannot_be_imported_names_its_scheme(entry_points):
    entry_points("new", "not_installed:Plugin")
    with pytest.raises(ImportError, match="not_installed:Plugin, the plugin for new://"):
        tffs.exists("new://f")


def test_an_earlier_contract_version_stays_accepted(monkeypatch):
    monkeypatch.setattr(registry, "CONTRACT_VERSION", CONTRACT_VERSION + 5)
    register("old", Custom)
    assert not tffs.exists("old://absent")


def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(tffs.UnsupportedError, match=r"'s4'.*file.*memory.*s3, s3a") as caught:
        tffs.exists("s4://bucket/key")
    assert caught.value.filename == "s4://bucket/key"
    assert "_fallback" not in str(caught.value)


def test_options_that_nothing_takes_are_refused():
    with pytest.raises(ValueError, match="Unknown scheme 's4'"):
        tffs.FileSystem(options={"s4": {}})
    with pytest.raises(ValueError, match=r"memory:// takes no options.*colour"):
        tffs.FileSystem(options={"memory": {"colour": "red"}})
