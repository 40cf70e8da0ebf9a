"""Reading and writing through fsspec's methods."""

import codecs
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fsspec.compression import compr
from fsspec.core import get_compression

from tffs.core import open_file
from tffs.core.read import Snapshot, read_bytes, reader_of
from tffs.core.runtime import byte_view
from tffs.core.store import Location
from tffs.core.write import Writer
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec import files, made_folders
from tffs.integrations.fsspec.coroutines import Coroutines
from tffs.plugin import Condition, Stat


class Contents(Coroutines):
    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Open one of tffs's files. Arguments that tune fsspec's own buffer have no effect."""
        name = self._strip_protocol(path)
        codec = get_compression(name, compression)
        if encoding not in (None, "locale"):
            codecs.lookup(encoding)
        kwargs.setdefault("autocommit", not self._intrans)
        file = self._open(name, mode if "b" in mode else mode.replace("t", "") + "b", **kwargs)
        if isinstance(file, files.PendingWriter):
            self.transaction.files.append(file)
        if codec is not None and isinstance(file, Writer):
            file = files.CompressingWriter(file, compr[codec])
        elif codec is not None:
            file = compr[codec](file, mode="r")
        return file if "b" in mode else files.as_text(file, encoding, errors, newline)

    def _open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        autocommit: bool = True,
        **kwargs: Any,
    ) -> Any:
        if "r" in mode:
            url, attributes = self._source(path, kwargs).path, None
        else:
            url, attributes = self._tffs_url(path), self._attributes(path, kwargs)
        if "a" in mode and not autocommit and self._locate(path).store.plugin.real_directories:
            cause = "A transaction cannot append to this file, since that happens in place"
            raise path_error(UnsupportedError, url, cause)
        file = open_file(self._core, url, mode, attributes=attributes)
        return files.adopt(file, self, self._strip_protocol(path), pending=not autocommit)

    def _open_version(self, name: str, stat: Stat, version_id: str | None) -> Any:
        return self._open_at(self._locate(name), name, stat)

    def _open_at(self, location: Location, name: str, stat: Stat) -> Any:
        snapshot = self._core.snapshots.pin(location, stat=stat)
        return files.adopt(reader_of(snapshot, self._core.readers), self, name)

    def cat_file(
        self, path: Any, start: int | None = None, end: int | None = None, **kwargs: Any
    ) -> bytes:
        """The bytes that `[start:end]` takes of the file."""
        location = self._source(path, kwargs)
        if _needs_size(slice(start, end)):
            return self._read_slices(location, [slice(start, end)])[0]
        return read_bytes(self._core.snapshots, location, *_without_size(slice(start, end)))

    def cat_ranges(
        self,
        paths: Sequence[Any],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **kwargs: Any,
    ) -> list[Any]:
        """The ranges of each file are of one version, and are merged whatever `max_gap` is."""
        if isinstance(paths, str):
            raise TypeError(f"Expected a list of paths, not the single path {paths!r}")
        starts, ends = (
            list(edges) if isinstance(edges, Iterable) else [edges] * len(paths)
            for edges in (starts, ends)
        )
        if not len(paths) == len(starts) == len(ends):
            raise ValueError("paths, starts and ends must have the same length")
        positions = defaultdict(list)
        for position, path in enumerate(paths):
            positions[self._strip_protocol(path)].append(position)

        def read(name: str) -> list[bytes]:
            slices = [slice(starts[at], ends[at]) for at in positions[name]]
            return self._read_slices(self._source(name, kwargs), slices)

        results: list[Any] = [None] * len(paths)
        for name, outcome in self._attempt_each(read, positions, on_error).items():
            for index, position in enumerate(positions[name]):
                results[position] = outcome if isinstance(outcome, Exception) else outcome[index]
        return results

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **kwargs: Any
    ) -> Any:
        """One file's bytes, or for a list, a pattern or a tree, each file's by name."""
        if isinstance(path, list) and not path:
            return {}
        names = self.expand_path(path, recursive=recursive, maxdepth=kwargs.pop("maxdepth", None))
        if not isinstance(path, list) and names == [self._strip_protocol(path)]:
            return self.cat_file(names[0], **kwargs)
        named = set(self._strip_protocol(path)) if isinstance(path, list) else set()

        def read(name: str) -> bytes | None:
            try:
                return self.cat_file(name, **kwargs)
            except IsADirectoryError:
                if name in named and not recursive:
                    raise
                return None

        return {
            name: outcome
            for name, outcome in self._attempt_each(read, names, on_error).items()
            if isinstance(outcome, bytes) or (outcome is not None and on_error == "return")
        }

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **kwargs: Any) -> Any:
        self._write(path, value, mode, kwargs)

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        values = path if isinstance(path, Mapping) else {path: value}
        self._core.tasks.run_all(lambda _, item: self.pipe_file(*item, **kwargs), values.items())

    def _write(self, path: Any, value: Any, mode: str, arguments: Mapping[str, Any]) -> Stat | None:
        """Returns None in a transaction, which publishes the file later."""
        condition, view = write_condition(mode, self._attributes(path, arguments)), byte_view(value)
        if not self._intrans:
            location = self._locate(path)
            stat = self._core.uploads.write_bytes(location, view, condition)
            made_folders.note_written(location)
            return stat
        with self._open_on(path, condition) as file:
            file.write(view)
        return None

    def _open_on(self, path: Any, condition: Condition) -> Any:
        mode = "xb" if condition.must_be_absent else "wb"
        return self.open(path, mode, **(condition.attributes or {}))

    def _read_slices(self, location: Location, slices: list[slice]) -> list[bytes]:
        def read(snapshot: Snapshot) -> list[bytes]:
            spans = (part.indices(snapshot.stat.size) for part in slices)
            return snapshot.read_ranges([(start, max(end - start, 0)) for start, end, _ in spans])

        wanted = [_without_size(part) for part in slices if not _needs_size(part)]
        return self._core.snapshots.read(location, read, wanted or [(0, 1)])

    def _attempt_each(
        self, work: Callable[[str], Any], names: Iterable[str], on_error: str
    ) -> dict[str, Any]:
        """Each name's result, or unless `on_error` is "raise", its error."""

        def attempt(name: str) -> tuple[str, Any]:
            try:
                return name, work(name)
            except Exception as error:
                if on_error == "raise":
                    raise
                return name, error

        return dict(self._core.tasks.map(attempt, names))


def write_condition(mode: str, attributes: Mapping[str, Any] | None) -> Condition:
    if mode not in ("overwrite", "create"):
        raise ValueError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return Condition(must_be_absent=mode == "create", attributes=attributes)


def _needs_size(part: slice) -> bool:
    return (part.start or 0) < 0 or (part.stop or 0) < 0


def _without_size(part: slice) -> tuple[int, int]:
    """The offset and length of a slice that has no negative end."""
    start = int(part.start or 0)
    return start, sys.maxsize if part.stop is None else max(int(part.stop) - start, 0)
