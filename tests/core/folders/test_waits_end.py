"""After Ctrl-C at any point, or beside a stopped process, each call goes on or raises."""

import contextlib
import fcntl
import gc
import itertools
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy
import pytest

import tffs
from tests.support.filesystems import noise
from tests.support.local_copies import SIZE, released
from tests.support.waiting import Child, until
from tffs.cache.disk import copies, copy_files, holds, locks

WEIGHTS = numpy.arange(SIZE // 2, dtype=numpy.int32)


def interrupt(work, is_due):
    """Raise where Python would run Ctrl-C's handler: as a function starts, or a built-in returns.

    Returns the exception, whose frames stay alive as they do in a notebook.
    """
    counted = (os.path.dirname(tffs.__file__), contextlib.__file__)

    def profile(frame, event, argument):
        file = frame.f_code.co_filename
        if event in ("call", "c_return") and file.startswith(counted) and is_due(frame):
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None


def interrupts(work, prepare, count):
    """Interrupts `work` at lines chosen evenly, so that the loops do not take all the tries."""

    def line_of(frame):
        return frame.f_code.co_filename, frame.f_lineno

    lines = []
    for _ in range(2):  # The first run also imports.
        prepare()
        lines.clear()
        interrupt(work, lambda frame: lines.append(line_of(frame)))
    visits, rng = Counter(lines), random.Random(0)
    weights = [8 if "cache/disk" in file else 1 for file, _ in visits]
    for line in rng.choices(list(visits), weights, k=count):
        prepare()
        due = (n == stop for stop in [rng.randrange(visits[line])] for n in itertools.count())
        yield [interrupt(work, lambda frame: line_of(frame) == line and next(due))]  # noqa: B023


def has_no_exclusive_lock(root):
    """Asks from another process, as the kernel lets a process pass its own locks."""
    for path in Path(root).iterdir():
        if path.is_file():
            with path.open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("job", ["cached_path", "mmap", "clear", "read"])
def test_after_ctrl_c_this_process_and_another_go_on(process, spy, job):
    fs = process()
    fs._core.tasks.pool.max_threads = 0  # Ctrl-C reaches only this thread, so it does all the work.
    disk, old, new = fs._core.disk, spy.put("old", noise(SIZE)), f"{spy.url}/new.safetensors"
    tffs.save_tensors(new, {"w": WEIGHTS}, fs=fs)
    data = fs.read_bytes(new)
    jobs = {
        "cached_path": lambda: released(fs, new),
        "mmap": lambda: tffs.load_tensors(new, mmap=True, fs=fs),
        "clear": disk.clear,
        "read": lambda: fs.read_bytes(new),
    }

    def prepare():  # Each job has to evict both a copy and a block.
        disk.clear()
        assert disk.usage().size == 0, "a copy is still held"
        released(fs, old)
        fs.read_bytes(old)

    def go_on():
        assert numpy.array_equal(tffs.load_tensors(new, mmap=True, fs=fs)["w"], WEIGHTS)
        return released(fs, new).read_bytes() == data

    def run():
        gc.freeze()
        sys.unraisablehook = lambda _: None  # Python drops an interrupt inside a finalizer.
        for kept in interrupts(jobs[job], prepare, 30):
            assert Child(lambda: has_no_exclusive_lock(disk.root) and go_on(), 20).result()
            assert go_on()
            if job == "mmap":  # The frames have the mapping.
                kept.clear()
                gc.collect()
            disk.usage()
            until(lambda: not any(map(is_acquired, list(locks._instances.values()))))

    def is_acquired(each):
        return any(not isinstance(owner, set) for owner in list(each._held.values()))

    Child(run, seconds=200).result()


def test_the_wait_for_a_stopped_eviction_ends(process, spy, monkeypatch):
    fs, path = process(), spy.put("f", b"data")
    key = released(fs, path).parent.name
    monkeypatch.setattr(holds, "_WAIT_SECONDS", 0)

    def ask():
        with pytest.raises(TimeoutError, match="Resume it"):
            fs.cached_path(path)

    assert locks.if_free(*holds.lock_of_copy(fs._core.disk.root, key), ask)
    assert Path(fs.cached_path(path)).read_bytes() == b"data"


def test_the_wait_for_stopped_downloads_ends(process, spy, monkeypatch):
    fs, path = process(), spy.put("f", b"data")
    released(fs, path)
    [key] = os.listdir(f"{fs._core.disk.root}/files")
    fs._core.disk.clear()
    monkeypatch.setattr(copies, "_STALLED_SECONDS", 0.001)

    def ask():
        with pytest.raises(TimeoutError, match="Resume them"):
            fs.cached_path(path)

    file_locks = copy_files.copy_locks(fs._core.disk.root)
    until(lambda: locks.if_free(file_locks, copy_files.lock_of(key), ask, copy_files.TURNS))


def test_many_holds_are_spread_over_files_so_that_a_fork_is_quick(tmp_path):
    held = [holds.Hold(str(tmp_path), copy_files.digest(number)) for number in range(1000)]
    for hold in held:
        hold.take()
    assert max(Counter(hold._locks for hold in held).values()) < 40
