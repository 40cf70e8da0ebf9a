"""What a front end may ask of a plan, its check and the runner."""

import contextlib
import os

import pytest

from tffs import UnsupportedError
from tffs.core import components_of, tree
from tffs.plugin import path_error


def transfer(place, source, target, **fields):
    locate = components_of(place.fs).locate
    origin = locate(place / source)
    return tree.FileTransfer(origin, origin.stat(), locate(place / target), **fields)


def run(place, plan, **options):
    core = components_of(place.fs)
    return tree.run_plan(core.tasks, core.copier, plan, **options)


def test_a_stage_starts_once_the_one_before_it_has_ended(memory):
    memory.fill(dict.fromkeys("abc", b"x"))
    events = []

    @contextlib.contextmanager
    def watch(each):
        name = each.source.path[-1]
        yield lambda count: events.append((name, count))
        events.append((name, "done"))

    transfers = [transfer(memory, name, f"to/{name}", stage="bca".index(name)) for name in "abc"]
    run(memory, tree.TransferPlan(transfers), watch=watch)
    assert [event for event in events if event[1]] == [(n, e) for n in "bca" for e in (1, "done")]


def test_after_an_error_that_is_swallowed_the_rest_is_copied_and_nothing_is_deleted(memory):
    memory.fill({"a": b"a", "b": b"b", "extra": b""})
    core, extra = components_of(memory.fs), transfer(memory, "extra", "extra")

    def refuse_a(tasks, each, progress):
        if each.source.path.endswith("/a"):
            raise path_error(PermissionError, each.target.path)
        return core.copier.copy_file(tasks, each, progress)[0]

    @contextlib.contextmanager
    def watch(each):
        with contextlib.suppress(PermissionError):
            yield lambda count: None

    transfers = [transfer(memory, name, f"to/{name}") for name in "ab"]
    plan = tree.TransferPlan(transfers, delete_last=[(extra.source, extra.stat)])
    assert run(memory, plan, watch=watch, copy_file=refuse_a).deleted == []
    assert sorted(memory.files()) == ["a", "b", "extra", "to/b"]
    assert run(memory, plan).deleted == [extra.source]


def test_a_move_removes_only_the_directories_that_it_has_emptied(local):
    local.fill({"d/sub/f": b"f", "d/left": b""})
    transfers = [transfer(local, f"d{name}", f"e{name}") for name in ("", "/sub", "/sub/f")]
    run(local, tree.TransferPlan(transfers, move=True))
    assert local.files() == {"e/sub/f": b"f", "d/left": b""}
    assert os.listdir(local / "d") == ["left"]


@pytest.mark.parametrize(
    ("pairs", "move", "cause"),
    [
        (["a b", "b c"], False, "its own source"),
        (["a b", "b c"], True, "another file"),
        (["a c", "b c"], True, "another file"),
        (["d d/in"], True, "inside the source"),
    ],
)
def test_a_plan_that_would_lose_a_file_is_refused(place, pairs, move, cause):
    place.fill({"a": b"a", "b": b"b", "d/f": b"f"})
    plan = tree.TransferPlan([transfer(place, *pair.split()) for pair in pairs], move=move)
    with pytest.raises(OSError, match=cause):
        tree.check_plan(plan)


@pytest.mark.parametrize("names", [["../x"], ["p", "p/f"], ["d/x", "d//x"]])
def test_targets_must_fit_in_their_directory_on_a_disk(local, names):
    local.fill({"a": b"a"})
    plan = tree.TransferPlan([transfer(local, "a", f"out/{name}") for name in names])
    with pytest.raises(UnsupportedError):
        tree.check_plan(plan, inside=components_of(local.fs).locate(local / "out"))


def test_the_second_of_two_targets_that_a_disk_confuses_fails(local):
    local.fill({"one": b"1", "two": bytes(5 << 20)})  # The large one goes second.

    def ignore_case(each):
        if each.target.path.endswith("/a") and not os.path.exists(local / "a"):
            os.link(local / "A", local / "a")
        return contextlib.nullcontext(lambda count: None)

    plan = tree.TransferPlan([transfer(local, "one", "A"), transfer(local, "two", "a")])
    with pytest.raises(FileExistsError):
        run(local, plan, watch=ignore_case)


def test_names_that_a_disk_may_confuse_replace_only_files_of_their_own(local):
    local.fill({"one": b"1", "two": b"2", "f": b""})
    local.fill({"ONE": b"3"})
    with contextlib.suppress(FileExistsError):  # One file under two names, as on a Mac.
        os.link(local / "two", local / "TWO")
    expected = {"two", "TWO", "new", "NEW"}
    if os.path.samefile(local / "one", local / "ONE"):
        expected |= {"one", "ONE"}
    names = ["one", "ONE", "two", "TWO", "new", "NEW", "f", "g"]
    assert tree.confusable_names(components_of(local.fs).locate(local.root), names) == expected
