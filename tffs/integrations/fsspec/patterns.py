"""Patterns as in fsspec, except that a name which exists is never taken for one."""

import glob
import re
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import stringify_path

from tffs.core.runtime import log

Info = dict[str, Any]

# A part of a path that may well be a real name. `*` is too common in patterns to ask the store.
_AMBIGUOUS_PART = re.compile(r"[?[][^/]*")


class Patterns(AbstractFileSystem):  # type: ignore[misc]
    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        detail = kwargs.pop("detail", False)
        name, slash = self._strip_protocol(path), "/" * stringify_path(path).endswith("/")
        ends = (part.end() for part in reversed(list(_AMBIGUOUS_PART.finditer(name))))
        literal = next((name[:end] for end in ends if self._is_literal(name[:end])), "")
        if literal == name:
            found = {name: self.info(name)}
        else:
            pattern = glob.escape(literal) + name[len(literal) :] + slash
            found = super().glob(pattern, maxdepth, detail=True, **kwargs)
            if name in found and len(found) > 1:
                log.warning("%r exists, so it is not taken for a pattern", name)
                found = {name: found[name]}
        return found if detail else list(found)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> list[str]:
        return list(self._expand(path, recursive, maxdepth))

    def _expand(self, path: Any, recursive: bool, maxdepth: int | None) -> dict[str, Info | None]:
        """The sorted names that paths and patterns stand for, with what listings said of them."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        paths = path if isinstance(path, list | tuple | set) else [path]
        given = [self._strip_protocol(each) for each in paths]
        found: dict[str, Info | None] = {}
        for name in given:
            matches = (
                self.glob(name, maxdepth, detail=True) if glob.has_magic(name) else {name: None}
            )
            # A pattern has used up one level.
            depth = maxdepth if maxdepth is None or name in matches else maxdepth - 1
            for match, info in matches.items():
                if recursive and depth != 0:
                    found |= self.find(match, depth, withdirs=True, detail=True)
                if match not in found and (info or not recursive or self.exists(match)):
                    found[match] = info
        if not found:
            raise FileNotFoundError(given)
        return dict(sorted(found.items()))

    def _is_stored_directory(self, path: str) -> bool:
        return bool(self.isdir(path))

    def _is_literal(self, name: str) -> bool:
        try:
            return bool(self.exists(name))
        except (PermissionError, ValueError):  # No name that this user may use.
            return False


class LocalPatterns(Patterns, LocalFileSystem):  # type: ignore[misc]
    """The other side of a `get` or `put`."""
