"""`get`, `put`, `copy` and `mv`: many files at a time, each all or nothing."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import isfilelike, stringify_path

from tffs.core import tree
from tffs.core.read import reader_of
from tffs.core.runtime import Progress, TaskGroup, no_progress
from tffs.core.store import Location
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec import made_folders
from tffs.integrations.fsspec.contents import Contents, write_condition
from tffs.integrations.fsspec.names import find_stat, stat_of
from tffs.integrations.fsspec.options import refuse_s3_arguments
from tffs.integrations.fsspec.patterns import LocalPatterns
from tffs.integrations.fsspec.planning import Pair, plan
from tffs.plugin import Condition, Stat, as_directory

_STREAM_BYTES = 4 << 20


class Transfers(Contents):
    def get_file(
        self,
        rpath: Any,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        source = self._source(rpath, kwargs)
        stat = source.stat()
        if outfile is not None or isfilelike(lpath):
            file = lpath if outfile is None else outfile
            self._stream(self._core.tasks, source, file, _progress(callback, stat))
        else:
            self._download(self._core.tasks, source, stat, lpath, _progress(callback, stat))

    def put_file(
        self,
        lpath: Any,
        rpath: Any,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        condition = write_condition(mode, self._attributes(rpath, kwargs))
        source = self._locate_local(lpath)
        stat = source.stat()
        self._upload(self._core.tasks, source, stat, rpath, _progress(callback, stat), condition)

    def cp_file(self, path1: Any, path2: Any, **kwargs: Any) -> None:
        source = self._source(path1, {"version_id": kwargs.pop("version_id", None)})
        condition = Condition(attributes=self._attributes(path2, kwargs))
        self._send(self._core.tasks, source, source.stat(fresh=True), path2, no_progress, condition)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        pairs = plan(self, rpath, LocalPatterns(), lpath, recursive=recursive, maxdepth=maxdepth)
        self._refuse_escapes(pairs, lpath, self._locate_local)
        self._run(pairs, partial(self._source, arguments=kwargs), self._download, callback)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        mode: str = "overwrite",
        **kwargs: Any,
    ) -> None:
        condition = write_condition(mode, self._attributes(rpath, kwargs))
        send = partial(self._upload, condition=condition)
        pairs = plan(LocalPatterns(), lpath, self, rpath, recursive=recursive, maxdepth=maxdepth)
        self._run(pairs, self._locate_local, send, callback)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        locate = partial(self._source, arguments={"version_id": kwargs.pop("version_id", None)})
        send = partial(self._send, condition=Condition(attributes=self._attributes(path2, kwargs)))
        pairs = self._plan_copy(path1, path2, recursive, maxdepth)
        missing_ok = recursive if on_error is None else on_error != "raise"
        self._run(pairs, locate, send, callback, missing_ok=missing_ok)

    def mv(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Unlike fsspec's own, this deletes only what it has copied."""
        refuse_s3_arguments(str(path2), kwargs)
        core = self._core
        is_one = not isinstance(path1, list | tuple) and not isinstance(path2, list | tuple)
        if is_one and (not tree.has_magic(stringify_path(path1)) or self._is_literal(path1)):
            source, target = self._locate(path1), self._locate(path2)
            if source.name == target.name:
                return
            into = stringify_path(path2).endswith("/") or self._is_directory(target)
            if source.store.plugin.is_link(source.path):
                name = source.path.rpartition("/")[2]
                tree.rename(
                    core.tasks,
                    core.copier,
                    source,
                    target.child(name) if into else target,
                    overwrite=True,
                )
                return
            if self._is_directory(source):
                if not recursive:
                    raise path_error(IsADirectoryError, source.path, "Needs recursive=True")
                if maxdepth is None and not into:
                    tree.rename(core.tasks, core.copier, source, target, overwrite=False)
                    for name, _ in made_folders.below(source, None):
                        made_folders.add(target.child(name))
                    made_folders.forget(source)
                    return
        self._move_each(self._plan_copy(path1, path2, recursive, maxdepth))

    def _plan_copy(
        self, source: Any, target: Any, recursive: bool, maxdepth: int | None
    ) -> list[Pair]:
        pairs = plan(self, source, self, target, recursive=recursive, maxdepth=maxdepth)
        self._refuse_escapes(pairs, target, self._locate)
        return pairs

    def _refuse_escapes(
        self, pairs: list[Pair], destination: Any, locate: Callable[[str], Location]
    ) -> None:
        """A key may hold `..`, which a disk would follow."""
        if isinstance(destination, list | tuple):
            return  # The caller has named each target.
        store, path = locate(destination)
        if store.plugin.real_directories:
            top = os.path.abspath(path)
            for source, target in pairs:
                if os.path.commonpath([top, os.path.abspath(locate(target).path)]) != top:
                    cause = "The name would lead outside the target directory"
                    raise path_error(UnsupportedError, self._tffs_url(source), cause)

    def _move_each(self, pairs: list[Pair]) -> None:
        core = self._core
        places = [(self._locate(source), self._locate(target)) for source, target in pairs]
        moving = [(source, target) for source, target in places if source.name != target.name]
        taken = {source.name for source, _ in places}
        for source, target in moving:
            if target.name in taken or target.path.startswith(as_directory(source.path)):
                cause = "The target is inside the source, or is needed for another file"
                raise OSError(errno.EINVAL, cause, source.path, None, target.path)
            taken.add(target.name)
        emptied = []

        def move(
            tasks: TaskGroup, source: Location, stat: Stat, target: str, progress: Progress
        ) -> None:
            if stat.is_dir and not source.store.plugin.is_link(source.path):
                self._make_directory(target)
                if made_folders.has(source):
                    self.makedirs(target, exist_ok=True)
                emptied.append(source)
            else:
                location = self._locate(target)
                tree.rename(tasks, core.copier, source, location, overwrite=True, progress=progress)
                made_folders.note_written(location)

        chosen = set(moving)
        self._run(
            [pair for pair, place in zip(pairs, places, strict=True) if place in chosen],
            self._locate,
            move,
            None,
        )
        core.tasks.run_all(lambda _, folder: tree.refuse_bytes_in_markers(folder), emptied)
        self._remove_if_empty(emptied)

    def _remove_if_empty(self, locations: list[Location]) -> None:
        for location in sorted(locations, key=lambda location: location.path, reverse=True):
            try:
                self._remove_directory(location)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise

    def _remove_directory(self, location: Location) -> None:
        if made_folders.has_inside(location):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), location.path)
        try:
            tree.remove_directory(location)
        except FileNotFoundError:
            if not made_folders.has(location):
                raise
        made_folders.forget(location)

    def _run(
        self,
        pairs: list[Pair],
        locate: Callable[[str], Location],
        transfer: Callable[[TaskGroup, Location, Stat, str, Progress], None],
        callback: Any,
        *,
        missing_ok: bool = False,
    ) -> None:
        """`callback` counts files, and each of its branches the bytes of one."""
        core, lock = self._core, threading.Lock()
        callback = callback or DEFAULT_CALLBACK
        sources = {target: source for source, target in pairs}  # As if in order: the last wins.
        look = find_stat if missing_ok else stat_of
        found = core.tasks.map(lambda source: look(locate(source)), sources.values())
        stats = {target: stat for target, stat in zip(sources, found, strict=True) if stat}
        callback.set_size(len(stats))

        def transfer_one(tasks: TaskGroup, target: str) -> None:
            with lock:
                branch = callback.branched(sources[target], target)
            source, stat = locate(sources[target]), stats[target]
            try:
                with branch:
                    transfer(tasks, source, stat, target, _progress(branch, stat))
            except FileNotFoundError as error:
                if not missing_ok or error.filename != source.path:
                    raise
            with lock:
                callback.relative_update(1)

        sizes = [(target, stat.size) for target, stat in stats.items()]
        core.copier.run_by_size(core.tasks, transfer_one, sizes)

    def _download(
        self, tasks: TaskGroup, source: Location, stat: Stat, lpath: Any, progress: Progress
    ) -> None:
        target = self._locate_local(lpath)
        if stat.is_dir:
            os.makedirs(target.path, exist_ok=True)
        else:
            self._core.copier.copy_file(
                tasks, tree.FileTransfer(source, stat, target, Condition()), progress
            )

    def _upload(
        self,
        tasks: TaskGroup,
        source: Location,
        stat: Stat,
        path: Any,
        progress: Progress,
        condition: Condition,
    ) -> None:
        self._send(tasks, source, stat, path, progress, self._for_upload(source, condition))

    def _for_upload(self, source: Location, condition: Condition) -> Condition:
        return condition

    def _send(
        self,
        tasks: TaskGroup,
        source: Location,
        stat: Stat,
        path: Any,
        progress: Progress,
        condition: Condition,
    ) -> None:
        target = self._locate(path)
        if stat.is_dir:
            self._make_directory(path)
        elif self._intrans:
            with self._open_on(path, condition) as file:
                self._stream(tasks, source, file, progress)
        elif source.name == target.name and not condition.attributes:
            condition.check(target.path, stat)
        else:
            self._core.copier.copy_file(
                tasks, tree.FileTransfer(source, stat, target, condition), progress
            )
            made_folders.note_written(target)

    def _make_directory(self, path: Any, *, parents: bool = True, exist_ok: bool = True) -> None:
        """On an object store this writes nothing, makes no bucket and remembers nothing."""
        location = self._locate(path)
        if location.store.plugin.real_directories:
            tree.make_directory(location, parents=parents, exist_ok=exist_ok)
        elif location.parent() is None:
            require_bucket(location)

    def _stream(self, tasks: TaskGroup, source: Location, file: Any, progress: Progress) -> None:
        with reader_of(self._core.snapshots.pin(source), self._core.readers, eager=True) as reader:
            while data := reader.read(_STREAM_BYTES):
                tasks.check()
                file.write(data)
                progress(len(data))

    def _locate_local(self, path: Any) -> Location:
        return self._core.locate(LocalFileSystem._strip_protocol(path))


def require_bucket(location: Location) -> None:
    if location.store.scheme == "s3":
        with contextlib.suppress(PermissionError):  # Other calls do not need the right to list.
            if location.root().find() is None:
                raise path_error(FileNotFoundError, location.path, "The bucket does not exist")


def _progress(callback: Any, stat: Stat) -> Progress:
    """fsspec's callbacks are not made for several threads."""
    callback, lock = callback or DEFAULT_CALLBACK, threading.Lock()
    callback.set_size(stat.size)

    def advance(count: int) -> None:
        with lock:
            callback.relative_update(count)

    return advance
