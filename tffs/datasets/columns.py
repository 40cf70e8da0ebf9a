"""A list of files that stays small with millions of them, and which forked workers never copy."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

Row = tuple[str, int, str]
"""A file's path, size and version."""


class Strings(Sequence[str]):
    """Packed into one object. Pickles of datasets name this class."""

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
        return self._data[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self._data[a:b].decode(errors="surrogatepass") for a, b in pairwise(self._ends))


class Columns:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.paths, self.sizes, self.versions = Strings(), array("q"), Strings()
        for path, size, version in rows:
            self.paths.append(path)
            self.sizes.append(size)
            self.versions.append(version)

    def __iter__(self) -> Iterator[Row]:
        return zip(self.paths, self.sizes, self.versions, strict=True)

    def sorted(self) -> "Columns":
        """By path, and each path once."""
        if all(before < after for before, after in pairwise(self.paths)):  # As S3 lists them.
            return self
        path_of = self.paths.__getitem__
        groups = groupby(sorted(range(len(self.paths)), key=path_of), path_of)
        firsts = ((path, next(indices)) for path, indices in groups)
        return Columns((path, self.sizes[index], self.versions[index]) for path, index in firsts)
