"""What the caches know a file by, and which directories have cached files."""

import zlib
from typing import NamedTuple

Name = tuple[str, str]
"""(store, path)"""


class FileKey(NamedTuple):
    """One version of one file."""

    name: Name
    version: str
    size: int


Part = int | tuple[int, int]
"""A block's index, or the offset and length of a piece."""


def hash_of(file: FileKey, part: Part) -> int:
    """The same in every process, unlike the hash of a string, so that a replay is repeatable."""
    text = file.name[1] + file.version
    return hash((zlib.crc32(text.encode(errors="surrogatepass")), part))


class Directories:
    """The directories above a changing set of paths, each spelled with a last slash.

    It lets a cache see that nothing lies below a path without going through all its entries.
    """

    def __init__(self) -> None:
        self._children: dict[str, int] = {}

    def __contains__(self, directory: str) -> bool:
        return directory in self._children

    def add(self, path: str) -> None:
        while path := path[: path.rfind("/", 0, -1) + 1]:
            count = self._children[path] = self._children.get(path, 0) + 1
            if count > 1:
                return

    def remove(self, path: str) -> None:
        while path := path[: path.rfind("/", 0, -1) + 1]:
            if (count := self._children[path]) > 1:
                self._children[path] = count - 1
                return
            del self._children[path]
