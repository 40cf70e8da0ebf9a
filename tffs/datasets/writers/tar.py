"""Writes tar shards that WebDataset reads."""

import contextlib
import io
import json
import os
import tarfile
from collections.abc import Mapping
from itertools import count, takewhile
from numbers import Integral
from typing import Any

import numpy as np

from tffs.core import FileSystem, components_of, filesystem_or_default, parse_size
from tffs.core.runtime import byte_view
from tffs.core.store import PathLike
from tffs.core.write import Writer
from tffs.datasets.formats.tar import MAX_FILES_IN_SAMPLE, key_and_extension
from tffs.datasets.writers.base import SampleWriter
from tffs.errors import path_error
from tffs.formats.chunks import MAX_SAMPLE
from tffs.plugin import Stat

_END = bytes(2 * tarfile.BLOCKSIZE)
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4")

# Keys of a sample that are not stored. WebDataset adds the last two when it reads one.
_NOT_FILES = ("__key__", "__url__", "__local_path__")

# Fixed, so that the same samples make the same bytes. This is 1980, since GNU tar warns of 1970.
_MTIME = 315_532_800


class TarWriter(SampleWriter):
    """Writes samples to shards that are numbered from 0, as in "train/{:05}.tar".

    A shard is published whole when it is full, and the last by `close()` or a clean exit from
    `with`. Only a shard of one sample can exceed `max_size`. Use it from one thread at a time.

    The first shard replaces all of an earlier run's, so that a failure leaves no mix of the two.
    If another writer publishes to the same pattern meanwhile, this one raises FileExistsError.
    """

    def __init__(
        self, pattern: PathLike, *, max_size: int | str = "256MiB", fs: FileSystem | None = None
    ) -> None:
        super().__init__(_check_pattern(os.fsdecode(pattern)))
        self._max_size = parse_size(max_size, "max_size")
        self._fs = filesystem_or_default(fs)
        self._shards = 0
        self._last_key = ""
        self._expected: str | None = None

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add `{"__key__": name, extension: value, ...}`. A refused sample changes nothing.

        Bytes are stored as they are, text as UTF-8 and an integer as digits. Under a `json` or
        `npy` extension, any other value goes through `json.dumps` or `numpy.save`. A key has no dot
        in its base name, and differs from the key before it.
        """
        self._check_open()
        try:
            data = _encode_sample(sample, self._last_key)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"Cannot write a sample to {self._name!r}: {error}") from None
        try:
            if self._file and self._file.tell() + len(data) + len(_END) > self._max_size:
                self._publish()
            if self._file is None:
                self._file = self._open_shard()
            self._file.write(data)
        except BaseException as error:
            # The shard's samples are lost, so going on would leave a gap that nobody sees.
            self.__exit__(type(error), error, None)
            raise
        self._last_key = sample["__key__"]

    def _finish(self) -> None:
        self._publish()
        if not self._shards and (stale := self._stale_shards()):
            cause = "No sample was written, so an earlier run's shards are still there"
            raise path_error(FileExistsError, stale[0], cause)

    def _remove_stale_shards(self) -> None:
        stale = self._stale_shards()
        for path in reversed(stale):  # If this is cut short, the next run finds the rest.
            try:
                self._fs.remove(path)
            except PermissionError as error:
                error.add_note(f"Delete the earlier run's shards from {stale[0]!r} on.")
                raise

    def _stale_shards(self) -> list[str]:
        stale: list[str] = []
        with contextlib.suppress(PermissionError):  # Some keys may only write.
            stale += map(self._name.format, takewhile(self._find, count(self._shards)))
        return stale

    def _find(self, shard: int) -> Stat | None:
        return components_of(self._fs).locate(self._name.format(shard)).find(fresh=True)

    def _first_version(self) -> str | None:
        """None if there is no first shard. Every writer replaces it, so it shows another writer."""
        try:
            return stat.version if (stat := self._find(0)) else None
        except PermissionError:
            return ""

    def _open_shard(self) -> Writer:
        if not self._shards:
            self._expected = self._first_version()
        # Ranks in step publish at the same moment, and only the store can tell them apart.
        is_new = not self._shards and self._expected is None
        return self._fs.open(self._name.format(self._shards), "xb" if is_new else "wb")

    def _publish(self) -> None:
        if not self._file:
            return
        try:
            with self._file as file:
                if self._first_version() != self._expected:
                    raise FileExistsError
                file.write(_END)
        except FileExistsError:
            cause = (
                "Another writer has published this shard, and the two would overwrite each "
                "other's samples. Give each process its own pattern, as with its rank"
            )
            raise path_error(FileExistsError, self._name.format(0), cause) from None
        self._file = None
        self._shards += 1
        if self._shards == 1:
            self._expected = self._first_version()
            self._remove_stale_shards()


def _check_pattern(pattern: str) -> str:
    if pattern.lower().endswith(_COMPRESSED):
        raise ValueError(f"Shards are not compressed, so end the pattern in .tar: {pattern!r}")
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        if pattern.format(0) != pattern.format(1):
            return pattern
    raise ValueError(f"The pattern needs one field for a number, such as {{:05}}: {pattern!r}")


def _encode_sample(sample: Mapping[str, Any], last_key: str) -> bytes:
    """The sample's tar members. Raises for whatever would not be read back as this one sample."""
    if not isinstance(sample, Mapping) or not isinstance(key := sample.get("__key__"), str):
        raise TypeError(f"it must be a dict with text as its '__key__', not {sample!r:.200}")
    files: dict[str, memoryview] = {}
    for extension, value in sample.items():
        if extension in _NOT_FILES:
            continue
        name = f"{key}.{extension}"
        if "\0" in name or key_and_extension(name) != (key, lowered := str(extension).lower()):
            raise ValueError(
                f"{name!r:.200} would not be read back under the key {key!r:.200}. A key has no "
                "dot in its base name and is not like `__name__/a`, and an extension has no slash"
            )
        if lowered in files:
            raise ValueError(f"{key!r} has {lowered!r} twice, since extensions ignore case")
        files[lowered] = byte_view(_encode_value(name, value))
    if not files:
        raise ValueError(f"{key!r} has no files")
    if key == last_key:
        raise ValueError(f"{key!r} is also the key of the sample before, so the two would merge")
    size = sum(len(extension) + len(data) for extension, data in files.items())
    if size > MAX_SAMPLE or len(files) > MAX_FILES_IN_SAMPLE:
        limits = f"{MAX_SAMPLE} bytes or {MAX_FILES_IN_SAMPLE} files"
        raise ValueError(f"{key!r} is over the limit of {limits}")

    pieces: list[bytes | memoryview] = []
    for extension, data in files.items():
        member = tarfile.TarInfo(f"{key}.{extension}")
        member.size, member.mtime = len(data), _MTIME
        pieces += [member.tobuf(encoding="utf-8"), data, bytes(-len(data) % tarfile.BLOCKSIZE)]
    return b"".join(pieces)


def _encode_value(name: str, value: Any) -> bytes | bytearray | memoryview:
    """The bytes that WebDataset's decoders expect for this value."""
    if isinstance(value, bytes | bytearray | memoryview):
        return value
    if isinstance(value, str):
        return value.encode()
    if name.lower().endswith(".npy"):
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return file.getvalue()
    if name.lower().endswith(".json"):
        return json.dumps(value).encode()
    if isinstance(value, Integral):
        return b"%d" % int(value)
    raise TypeError(
        f"{name!r} is a {type(value).__name__}. Pass bytes, text or an integer, "
        "or use the extension json or npy"
    )
