"""Downloads of many small files, whose bytes are fetched ahead of their writes."""

import threading

import pytest

from tests.support import faults
from tests.support.filesystems import noise
from tests.support.local_copies import contents
from tests.support.wire import PATIENT, plain_proxy, proxy, raises_naming
from tffs.cache import machine
from tffs.core import components_of, tree
from tffs.core.read import Pipeline
from tffs.core.tree import small_downloads
from tffs.plugin import path_error

__all__ = ["plain_proxy", "proxy"]

SIZES = [0, 1, 70_000, 128 << 10, (128 << 10) + 1, *range(100, 130)]
FILES = {f"{number:02}": noise(size, number) for number, size in enumerate(SIZES)}


@pytest.fixture(params=["tmpfs", "ext4"], autouse=True)
def kind_of_disk(request, monkeypatch):
    monkeypatch.setattr(machine, "filesystem_type_at", lambda path: request.param)
    monkeypatch.setattr(small_downloads, "_BATCH", 8)
    return request.param


@pytest.fixture
def folder(bucket):
    for name, data in FILES.items():
        bucket.put(f"d/{name}", data)
    return f"{bucket.url}/d"


@pytest.mark.parametrize("settings", [{}, {"block_size": 16 << 10}, {"memory_cache_size": 0}])
def test_each_file_is_fetched_once_and_none_is_kept_in_memory(
    make_fs, proxy, folder, tmp_path, monkeypatch, settings
):
    polled, receive = [], Pipeline._receive
    monkeypatch.setattr(Pipeline, "_receive", lambda *given: polled.append(receive(*given)))
    fs = make_fs(options=proxy.options(), retry=PATIENT, max_connections=4, **settings)
    fs.sync(folder, tmp_path)
    assert contents(tmp_path) == FILES and polled
    assert len(proxy.seen("GetObject")) == len(FILES) - 1
    assert fs.metrics()["bytes_fetched"] == fs.metrics()["bytes_served"] == sum(SIZES)
    assert components_of(fs).blocks.used == 0


@pytest.mark.parametrize("size", [0, 100, 1 << 20])
def test_files_replaced_after_the_listing_are_copied_whole_and_reported_as_such(
    make_fs, plain_proxy, bucket, folder, tmp_path, size
):
    core = components_of(make_fs(options=plain_proxy.options(), retry=PATIENT, max_connections=4))
    source = core.locate(folder)
    plan = tree.plan_tree(source, tree.descendants(core.tasks, source), core.locate(tmp_path))
    new = {name: noise(size, 99) for name in ("05", "20", "30")}
    for name, data in new.items():
        bucket.put(f"d/{name}", data)
    copied = tree.run_plan(core.tasks, core.copier, plan).copied
    assert contents(tmp_path) == FILES | new
    assert all(stat.version == place.stat(fresh=True).version for place, stat in copied.items())


def test_a_sync_copies_the_others_if_a_file_vanishes(
    make_fs, plain_proxy, bucket, folder, tmp_path
):
    def delete_first(exchange):
        make_fs(options=plain_proxy.options()).remove(f"{folder}/20")
        faults.none(exchange)

    plain_proxy.script(delete_first, on=lambda request: request.target.endswith("d/20"))
    with raises_naming(FileNotFoundError, f"{folder}/20"):
        make_fs(options=plain_proxy.options(), retry=PATIENT).sync(folder, tmp_path)
    assert contents(tmp_path) == {name: data for name, data in FILES.items() if name != "20"}


def test_a_failure_is_raised_without_waiting_for_later_files(make_fs, spy, tmp_path):
    core, has_raised, waits = components_of(make_fs()), threading.Event(), []
    first, _ = spy.put("a", b"a"), spy.put("b", b"b")
    source, target = core.locate(spy.url), core.locate(tmp_path)
    plan = tree.plan_tree(source, sorted(tree.descendants(core.tasks, source)), target)

    def refuse_the_first(operation, path):
        if path == first:
            raise path_error(PermissionError, path)
        if operation == "read":
            waits.append(has_raised.wait(30))

    spy.before = refuse_the_first
    with raises_naming(PermissionError, first):
        tree.run_plan(core.tasks, core.copier, plan)
    has_raised.set()
    assert all(waits) and spy.requests.count(("read", first)) == 1


def test_files_in_memory_are_written_by_one_thread(make_fs, spy, tmp_path, kind_of_disk):
    core, threads = components_of(make_fs()), set()
    together = threading.Barrier(1 if kind_of_disk == "tmpfs" else 4, timeout=30)
    sources = [core.locate(spy.put(name, b"x")) for name in "abcd"]

    def note_thread(tasks, transfer):
        threads.add(threading.get_ident())
        together.wait()

    transfers = [tree.FileTransfer(each, each.stat(), core.locate(tmp_path)) for each in sources]
    core.copier.run_copies(core.tasks, note_thread, transfers)
    assert len(threads) == together.parties
