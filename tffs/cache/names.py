"""What the caches know a file by, and which directories have cached files."""

Name = tuple[str, str]
"""(store, path)"""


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
