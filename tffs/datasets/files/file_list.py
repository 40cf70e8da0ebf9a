"""A list of files that stays small with millions of them, and which forked workers never copy."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from tffs.errors import quotable

FileRow = tuple[str, int, str]
"""A file's path, size and version."""


class PackedStrings(Sequence[str]):
    """Strings in one buffer. Reading one changes no reference count, and so copies no page."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._ends = array("q", [0])

    def append(self, string: str) -> None:
        self._data += string.encode(errors="surrogatepass")
        self._ends.append(len(self._data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> str:
        if index < 0:
            index = range(len(self))[index]
        data = self._data[self._ends[index] : self._ends[index + 1]]
        return quotable(data.decode(errors="surrogatepass"))

    def __iter__(self) -> Iterator[str]:
        packed = (self._data[a:b] for a, b in pairwise(self._ends))
        return (quotable(data.decode(errors="surrogatepass")) for data in packed)


class FileList:
    def __init__(self, rows: Iterable[FileRow]) -> None:
        self.paths, self.sizes, self.versions = PackedStrings(), array("q"), PackedStrings()
        for path, size, version in rows:
            self.paths.append(path)
            self.sizes.append(size)
            self.versions.append(version)

    def __iter__(self) -> Iterator[FileRow]:
        return zip(self.paths, self.sizes, self.versions, strict=True)

    def sorted(self, *, by_number: bool = False) -> "FileList":
        """The files sorted by path, with each path once. `by_number` puts 2 before 10."""
        if not by_number and all(a < b for a, b in pairwise(self.paths)):  # As S3 lists them.
            return self
        path_of = self.paths.__getitem__
        order = sorted(range(len(self.paths)), key=path_of)
        if by_number:
            order.sort(key=lambda index: re.sub(r"\d+", lambda n: n[0].zfill(20), path_of(index)))
        groups = groupby(order, path_of)
        firsts = ((path, next(indices)) for path, indices in groups)
        return FileList((path, self.sizes[index], self.versions[index]) for path, index in firsts)
