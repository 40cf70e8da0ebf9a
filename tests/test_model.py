"""Random operations, faults and outside changes, against a plain record of every version."""

import contextlib
import itertools
import math
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import tffs
from tests.support.filesystems import Clock, RestlessController, new_filesystem, noise
from tests.support.invariants import bytes_on_disk, check_memory_tier, entry_files
from tests.support.spy import Spy
from tests.support.waiting import until
from tffs.core.store import HedgePolicy
from tffs.plugin import Download, path_error, transient

names = st.sampled_from(["a", "b", "d/c"])
sizes = st.sampled_from([0, 1, 7, 8, 40, 40, 40, 41, 120])
offsets = st.sampled_from([0, 0, 1, 8, 17, 39, 100, 130])
lengths = st.sampled_from([1, 3, 8, 20, 200])


class Injected(OSError):
    pass


@dataclass
class Version:
    content: bytes | None  # None while the file is missing.
    ended: float = math.inf


@dataclass
class OpenFile:
    file: object
    name: str
    candidates: list  # The versions that fit everything read so far.
    position: int = 0
    has_read: bool = False


class CutShort:
    def __init__(self, download):
        self._download, self._left, self.close = download, 5, download.close

    def readinto(self, buffer):
        count = self._download.readinto(buffer[: self._left])
        self._left -= count
        return count


class FileSystemModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.directory = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.spy = self.cleanup.enter_context(contextlib.closing(Spy()))
        self.clock = Clock()
        self.history = {}
        self.files = []
        self.seeds = itertools.count()
        self.faults = []
        self.cuts = []
        self.delays = []
        self.hedge_clock = Clock()
        self.spy.before = self.inject_fault
        self.spy.wrap_download = self.inject_cut

    def teardown(self):
        self.cleanup.close()

    @initialize(
        budget=st.sampled_from([0, 8, 32, 100, 1000]),
        ttl=st.sampled_from([0, 5, 5]),
        age=st.sampled_from([None, None, 3]),
        disk_pages=st.sampled_from([0, 6, 100]),
    )
    def start(self, budget, ttl, age, disk_pages):
        self.ttl = ttl
        self.fs = new_filesystem(
            self.clock,
            hedging=HedgePolicy(clock=self.hedge_clock, shortest_wait=0.001, tick=0.001),
            controller=RestlessController,
            memory_cache_size=budget,
            block_size=8,
            stat_ttl=ttl,
            max_block_age=age,
            disk_cache_dir=self.directory,
            disk_cache_size=disk_pages * 4096,
        )
        self.store = self.fs._core.locate(self.spy.url).store
        self.store.plugin.may_hedge = True
        self.cleanup.callback(self.fs.close)
        self.cleanup.callback(self.settle)
        for name in ("a", "b", "d/c"):
            self.history[name] = [Version(None)]
            self.write(name, 40)

    def inject_fault(self, operation, path):
        with contextlib.suppress(IndexError):
            if operation in ("read", "stat") and self.delays.pop():
                before, ticks = self.fs.metrics()["hedges"], iter(range(50))
                until(
                    lambda: (
                        self.fs.metrics()["hedges"] > before
                        or self.hedge_clock.tick(1)
                        or next(ticks, None) is None
                    )
                )
        if operation == "read":
            with contextlib.suppress(IndexError):
                error = path_error(Injected, path)
                raise transient(error) if self.faults.pop() else error

    def inject_cut(self, download):
        with contextlib.suppress(IndexError):
            self.cuts.pop()
            return Download(download.stat, CutShort(download))
        return download

    def settle(self):
        pool = self.fs._core.tasks.pool
        until(lambda: pool._spare == pool._threads and not self.store.requests.connections._queue)

    def path(self, name):
        return f"{self.spy.url}/{name}"

    def current(self, name):
        return self.history[name][-1].content

    def record(self, name, content, *, ours):
        for version in self.history[name]:
            version.ended = -math.inf if ours else min(version.ended, self.clock())
        self.history[name].append(Version(content))
        for opened in self.files:
            if opened.name == name and not opened.has_read:
                opened.candidates.append(self.history[name][-1])

    def allowed(self, name):
        """The current version, and files that someone else replaced within the TTL."""
        *past, now = self.history[name]
        oldest = self.clock() - self.ttl if self.ttl else math.inf
        return [old for old in past if old.content is not None and old.ended >= oldest] + [now]

    def check_call(self, name, call, expect):
        try:
            result = call(self.path(name))
        except FileNotFoundError:
            assert self.current(name) is None
        except Injected:
            pass
        else:
            contents = [version.content for version in self.allowed(name)]
            assert result in [expect(content) for content in contents if content is not None]

    @rule(name=names, size=sizes)
    def write(self, name, size):
        content = noise(size, next(self.seeds))
        self.fs.write_bytes(self.path(name), content)
        self.record(name, content, ours=True)

    @rule(name=names)
    def abandon_a_write(self, name):
        with contextlib.suppress(KeyError), self.fs.open(self.path(name), "wb") as file:
            file.write(b"never published")
            raise KeyError

    @rule(name=names)
    def append(self, name):
        with contextlib.suppress(Injected):
            with self.fs.open(self.path(name), "ab") as file:
                file.write(b"more")
            self.record(name, (self.current(name) or b"") + b"more", ours=True)

    @rule(name=names, size=st.none() | sizes)
    def change_behind_our_back(self, name, size):
        content = None if size is None else noise(size, next(self.seeds))
        self.spy.delete(name) if content is None else self.spy.put(name, content)
        self.record(name, content, ours=False)

    @rule(name=names)
    def remove(self, name):
        try:
            self.fs.remove(self.path(name))
        except FileNotFoundError:
            assert self.current(name) is None
        else:
            assert self.current(name) is not None
            self.record(name, None, ours=True)

    @rule(source=names, destination=names)
    def rename(self, source, destination):
        try:
            self.fs.rename(self.path(source), self.path(destination), overwrite=True)
        except FileNotFoundError:
            assert self.current(source) is None
        except Injected:
            pass
        else:
            content = self.current(source)
            assert content is not None
            if source != destination:
                self.record(destination, content, ours=True)
                self.record(source, None, ours=True)

    @rule(seconds=st.sampled_from([1, 4, 6]))
    def tick(self, seconds):
        self.clock.tick(seconds)

    @rule(kind=st.sampled_from(["transient", "lasting", "cut"]))
    def break_a_request(self, kind):
        if len(self.faults) + len(self.cuts) < 3:
            self.cuts.append(True) if kind == "cut" else self.faults.append(kind == "transient")

    @rule()
    def delay_a_request(self):
        """It is repeated, unless too many others are late with it."""
        self.delays.append(True)

    @rule(seed=st.integers(0, 9))
    def damage_an_entry(self, seed):
        self.settle()
        if files := entry_files(self.directory):
            victim = random.Random(seed).choice(files)
            last = victim.read_bytes()[-1]
            with victim.open("r+b") as file:  # In place, which leaves its holes.
                file.seek(-1, 2)
                file.write(bytes([last ^ 0xFF]))

    @rule()
    def list_everything(self):
        found = {f"{top}/{n}" for top, _, files in self.fs.walk(self.spy.url) for n in files}
        assert found == {self.path(n) for n in self.history if self.current(n) is not None}

    @rule(name=names)
    def stat(self, name):
        self.check_call(name, lambda path: self.fs.stat(path).size, len)

    @rule(name=names, offset=offsets, length=lengths)
    def read_bytes(self, name, offset, length):
        self.check_call(
            name,
            lambda path: self.fs.read_bytes(path, offset, length),
            lambda content: content[offset : offset + length],
        )

    @rule(name=names, ranges=st.lists(st.tuples(offsets, lengths), max_size=4))
    def read_ranges(self, name, ranges):
        self.check_call(
            name,
            lambda path: self.fs.read_ranges(path, ranges),
            lambda content: [content[offset : offset + length] for offset, length in ranges],
        )

    @rule(name=names)
    def open(self, name):
        try:
            file = self.fs.open(self.path(name), "rb")
        except FileNotFoundError:
            assert self.current(name) is None
        except Injected:
            pass
        else:
            self.files = [*self.files[-2:], OpenFile(file, name, self.allowed(name))]

    @precondition(lambda self: self.files)
    @rule(which=st.integers(0, 2), offset=st.none() | offsets, length=lengths)
    def seek_and_read(self, which, offset, length):
        opened = self.files[which % len(self.files)]
        if offset is not None:
            opened.position = opened.file.seek(offset)
        latest = self.history[opened.name][-1]
        try:
            data = opened.file.read(length)
        except tffs.FileChangedError:
            assert opened.has_read and any(version is not latest for version in opened.candidates)
        except FileNotFoundError:
            assert not opened.has_read and latest.content is None
        except Injected:
            pass
        else:
            wanted = slice(opened.position, opened.position + length)
            opened.candidates = [
                version
                for version in opened.candidates
                if version.content is not None and version.content[wanted] == data
            ]
            assert opened.candidates, "the bytes read so far are of no one allowed version"
            opened.position += len(data)
            opened.has_read = True
        assert opened.file.tell() == opened.position

    @invariant()
    def the_books_balance(self):
        self.settle()
        check_memory_tier(self.fs._core.blocks)
        if disk := self.fs._core.disk:
            assert bytes_on_disk(self.directory) <= disk.usage().size <= disk.capacity


TestFileSystemModel = pytest.mark.slow(FileSystemModel.TestCase)
TestFileSystemModel.settings = settings(max_examples=100, stateful_step_count=40)
