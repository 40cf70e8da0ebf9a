"""The filesystem behind `tffs://`, completed by making and removing things."""

import contextlib
from collections import defaultdict
from typing import Any

from tffs.core import tree
from tffs.core.store import Location, Store
from tffs.errors import path_error
from tffs.integrations.fsspec import made_folders
from tffs.integrations.fsspec.options import refuse_s3_arguments
from tffs.integrations.fsspec.transfers import Transfers, require_bucket


class TffsFileSystem(Transfers):
    """Serves `tffs://s3/bucket/key`, `tffs://file/abs/path`, and so on for every backend.

    The storage options are the arguments of `tffs.FileSystem` and the common ones of s3fs.
    Instances with equal options share one FileSystem, and so one cache. With no options, it is
    the one behind `tffs.open`.
    """

    protocol: str | tuple[str, ...] = "tffs"
    _may_remove_missing = False

    def mkdir(self, path: Any, create_parents: bool = True, **kwargs: Any) -> None:
        """Not remembered: fsspec's tests demand that an empty prefix stays missing after this."""
        self._make_directory(path, parents=create_parents, exist_ok=False)

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        self._make_directory(path, exist_ok=exist_ok)
        location = self._locate(path)
        if not location.store.plugin.real_directories:
            made_folders.add(location)

    def rmdir(self, path: Any) -> None:
        self._remove_directory(self._locate(path))

    def rm_file(self, path: Any) -> None:
        location = self._locate(path)
        try:
            tree.remove_file(location)
        except FileNotFoundError:
            require_bucket(location)
            if not self._may_remove_missing:
                raise

    def rm(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any
    ) -> None:
        """Delete files, in batches. FileNotFoundError means that none of them was there."""
        refuse_s3_arguments(str(path), kwargs)
        paths = self._strip_protocol(list(path) if isinstance(path, list | tuple) else [path])
        core = self._core
        whole_trees = recursive and maxdepth is None
        try:
            names = self.expand_path(paths, recursive and not whole_trees, maxdepth)
        except FileNotFoundError:
            names = []
        kinds = self._kinds(names)
        in_use = {self._locate(name).root() for name in names if kinds[name]}
        for root in {self._locate(name).root() for name in paths} - in_use:
            require_bucket(root)
        if paths and not in_use and (recursive or not self._may_remove_missing):
            raise path_error(FileNotFoundError, self._tffs_url(paths[0]))
        if not recursive:
            for name in paths:
                if kinds.get(name) == "directory":
                    raise path_error(
                        IsADirectoryError, self._tffs_url(name), "Needs recursive=True"
                    )
        self._remove_files([self._locate(name) for name in names if kinds[name] == "file"])
        trees = [self._locate(name) for name in names if kinds[name] == "directory"]
        if whole_trees:
            if len(names) == 1 and not trees:
                trees = [self._locate(names[0])]  # A file may hide a prefix of the same name.
            for top in trees:
                with contextlib.suppress(FileNotFoundError):  # Or was inside an earlier one.
                    tree.remove_tree(core.tasks, top)
                made_folders.forget(top)
        elif recursive:
            self._remove_if_empty(trees)

    def _kinds(self, names: list[str]) -> dict[str, str | None]:
        locations = {name: self._locate(name) for name in names}
        kinds: dict[str, str | None] = {
            name: "file" for name, (store, path) in locations.items() if store.plugin.is_link(path)
        }
        others = [name for name in names if name not in kinds]
        stats = tree.find_many(self._core.tasks, [locations[name] for name in others])
        for name, stat in zip(others, stats, strict=True):
            if stat is None:
                kinds[name] = "directory" if made_folders.has(locations[name]) else None
            else:
                kinds[name] = "directory" if stat.is_dir else "file"
        return kinds

    def _remove_files(self, locations: list[Location]) -> None:
        by_store: dict[Store, list[Location]] = defaultdict(list)
        for location in locations:
            by_store[location.store].append(location)
        for group in by_store.values():
            tree.remove_files(self._core.tasks, group[0], [file.path for file in group])
