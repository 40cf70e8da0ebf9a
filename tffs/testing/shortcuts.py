"""The optional operations, called on the plugin itself.

Each must do its whole job, or raise UnsupportedError and change nothing.
"""

import contextlib
import hashlib
import os
import select
from collections.abc import Callable

from tffs.errors import FileChangedError, UnsupportedError
from tffs.plugin import Condition, Plugin, SentRead, Stat
from tffs.testing.base import Fixtures, Ground, fails


class ShortcutCases(Fixtures):
    def test_an_empty_directory_can_be_made_and_removed(self, _ground: Ground) -> None:
        _ground.call(_ground.plugin.make_directory, _ground / "a/b")
        assert _ground.stat("a/b").is_dir
        assert _ground.contents() == {"a/b/": None}
        _ground.call(_ground.plugin.remove_directory, _ground / "a/b")
        with fails(FileNotFoundError, "a/b"):
            _ground.stat("a/b")

    def test_identity_is_steady(self, _ground: Ground) -> None:
        plugin = _ground.plugin
        before = plugin.store_id(), plugin.real_path(_ground / "f")
        _ground.put("f", b"x")
        assert (plugin.store_id(), plugin.real_path(_ground / "f")) == before
        assert isinstance(before[0], str)
        assert plugin.real_path(before[1]) == before[1] != plugin.real_path(_ground / "g")
        assert not plugin.is_link(_ground / "f")
        assert not plugin.is_link(_ground / "absent")

    def test_different_bytes_never_share_a_checksum(self, _ground: Ground) -> None:
        _ground.fill({"f": b"one", "g": b"two"})
        one, two = (_ground.plugin.checksum(_ground.stat(name)) for name in "fg")
        assert one is None or (one != two and one.algorithm in hashlib.algorithms_available)

    def test_a_sent_read_brings_the_start_of_the_file(self, _ground: Ground) -> None:
        stat = _ground.put("f", b"012345")
        for length in (1, 6, 7):
            # The core takes any of these errors for a refusal, and calls `read`.
            with contextlib.suppress(OSError):
                if reply := _reply_to(_ground.plugin.send_read(_ground / "f", length)):
                    assert (reply[0].size, reply[0].version) == (6, stat.version)
                    assert reply[1] == b"012345"[:length]
        with contextlib.suppress(OSError):
            assert _reply_to(_ground.plugin.send_read(_ground / "absent", 1)) is None

    def test_list_tree_reaches_every_depth(self, _ground: Ground) -> None:
        _ground.fill({"d/": None, "d/a": b"1", "d/s/t/b": b"22", "d/void/": None, "d2/c": b""})
        with contextlib.suppress(UnsupportedError):
            entries = _ground.entries("d", "", _ground.plugin.list_tree)
            files = {name: (stat.size, stat.version) for name, stat in entries if not stat.is_dir}
            assert files == {
                "a": (1, _ground.stat("d/a").version),
                "s/t/b": (2, _ground.stat("d/s/t/b").version),
            }
            assert {name for name, stat in entries if stat.is_dir} - {"s", "s/t"} == {"void"}
            assert "s/t/b" in dict(_ground.entries("d", "s", _ground.plugin.list_tree))

    def test_delete_many_passes_over_missing_files(self, _ground: Ground) -> None:
        files = {"a": b"1", "b <&> c": b"2", "kept": b"3"}
        _ground.fill(files)
        paths = [_ground / name for name in ("a", "absent", "b <&> c")]
        done = _is_offered(lambda: _ground.call(_ground.plugin.delete_many, paths))
        assert _ground.contents() == ({"kept": b"3"} if done else files)

    def test_copy_in_the_store_keeps_its_condition(self, _ground: Ground) -> None:
        source = _ground.put("source", b"copied")
        _ground.put("taken", b"kept")
        expected = {"source": b"copied", "taken": b"kept"}
        absent = Condition(must_be_absent=True)
        if _is_offered(lambda: _copy(_ground, source, "new/target", absent)):
            expected["new/target"] = b"copied"
            with fails((FileExistsError, UnsupportedError), "taken", "source"):
                _copy(_ground, source, "taken", absent)
        assert _ground.contents() == expected

    def test_copy_in_the_store_takes_only_the_named_version(self, _ground: Ground) -> None:
        old = _ground.put("source", b"old")
        _ground.put("source", b"new")
        expected = {"source": b"new"}
        with contextlib.suppress(FileChangedError, UnsupportedError):
            _copy(_ground, old, "target", Condition())
            expected["target"] = b"old"
        assert _ground.contents() == expected

    def test_rename_in_one_step_moves_files_and_trees(self, _ground: Ground) -> None:
        _ground.fill({"f": b"1", "d/g": b"2", "d2/h": b"3"})

        def rename(source: str, target: str) -> None:
            condition = Condition(must_be_absent=True)
            _ground.call(_ground.plugin.rename, _ground / source, _ground / target, condition)

        with fails((FileExistsError, UnsupportedError), "d2/h", _ground / "f"):
            rename("f", "d2/h")
        file = "new/f" if _is_offered(lambda: rename("f", "new/f")) else "f"
        inner = "e/g" if _is_offered(lambda: rename("d", "e")) else "d/g"
        assert _ground.contents() == {file: b"1", inner: b"2", "d2/h": b"3"}

    def test_append_in_place_keeps_what_is_there(self, _ground: Ground) -> None:
        _ground.put("old", b"one ")

        def append(name: str, expected_size: int) -> None:
            upload, size = _ground.call(_ground.plugin.append, _ground / name)
            assert size == expected_size
            assert _ground.call(upload.put, memoryview(b"two")).size == size + 3

        if _is_offered(lambda: append("old", 4)):
            append("d/new", 0)
            assert _ground.contents() == {"old": b"one two", "d/new": b"two"}
        else:
            assert _ground.contents() == {"old": b"one "}

    def test_extend_keeps_the_old_bytes(self, _ground: Ground) -> None:
        # Only a plugin that defines it is asked to hold enough for a part of S3's.
        old = b"one " * (1 if type(_ground.plugin).extend is Plugin.extend else 5 << 18)
        stat = _ground.put("f", old)

        def extend() -> None:
            upload, steps = _ground.call(_ground.plugin.extend, _ground / "f", stat)
            try:
                for step in reversed(steps):
                    _ground.call(step)
                rest = old[sum(map(upload.part_size, range(len(steps)))) :] + b"two"
                _ground.call(upload.write, len(steps), memoryview(rest))
                _ground.call(upload.commit)
            except BaseException:
                upload.abort()
                raise

        expected = old + b"two" if _is_offered(extend) else old
        assert _ground.contents() == {"f": expected}

    def test_a_descriptor_reads_the_file(self, _ground: Ground) -> None:
        written = _ground.put("f", b"content")
        try:
            descriptor, stat = _ground.plugin.open_descriptor(_ground / "f")
        except UnsupportedError:
            assert not _ground.plugin.uses_descriptors
            return
        with os.fdopen(descriptor, "rb") as file:
            assert (file.read(), stat.size, stat.version) == (b"content", 7, written.version)


def _reply_to(read: SentRead | None) -> tuple[Stat, bytes] | None:
    if read is None:
        return None
    with contextlib.closing(read):
        poller = select.poll()
        poller.register(read.fileno(), select.POLLIN)
        while poller.poll(60_000):
            if reply := read.receive():
                return reply
    raise AssertionError("The descriptor of a sent read did not become readable")


def _is_offered(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except UnsupportedError:
        return False
    return True


def _copy(ground: Ground, stat: Stat, target: str, condition: Condition) -> None:
    upload, steps = ground.call(
        ground.plugin.copy, ground / "source", stat, ground / target, condition
    )
    try:
        for step in reversed(steps):
            ground.call(step)
        ground.call(upload.commit)
    except BaseException:
        upload.abort()
        raise
