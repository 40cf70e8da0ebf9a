"""The files in a CheckpointManager's directory. docs/stored-formats.md defines the layout."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest
from tffs.checkpoints.manager.retention import Metrics
from tffs.checkpoints.save.rank_folders import remove_rank_files
from tffs.checkpoints.save.upload import write_small_file
from tffs.core import Components, tree
from tffs.core.read import read_bytes
from tffs.core.store import Location
from tffs.errors import CorruptFileError, UnsupportedError, path_error
from tffs.formats.errors import errors_with_path
from tffs.plugin import Stat

_UNREADABLE = FileNotFoundError, PermissionError, CorruptFileError, UnsupportedError


class StepListing(NamedTuple):
    steps: dict[int, Stat]
    """The manifest of each step that has one."""
    data: defaultdict[int, set[str]]
    """The data files of each step, committed or not. A ranks' folder counts as its index."""
    missing: set[str]
    """Rank indexes whose folder exists but whose file does not."""

    @classmethod
    def empty(cls) -> "StepListing":
        return cls({}, defaultdict(set), set())


class StepFiles:
    """With `for_pruning`, a manifest that the store fails to serve soon counts as unreadable."""

    def __init__(self, core: Components, directory: Location, *, for_pruning: bool = False) -> None:
        self.directory = directory.with_few_tries() if for_pruning else directory
        self._unreadable = (OSError,) if for_pruning else _UNREADABLE
        self._core = core
        self._manifests: dict[int, StepManifest] = {}  # As `all_metrics` last read them.

    def look(self) -> StepListing:
        """Like `list`, for a directory that may not exist yet, or that another is saving to."""
        try:
            listing = self.list()
        except FileNotFoundError as error:
            self.check_store_exists(error)
            return StepListing.empty()
        if not listing.steps and self.directory.store.plugin.real_directories:
            return self.list()  # A disk's listing can miss both a new step and the pruned one.
        return listing

    def list(self) -> StepListing:
        steps, data, files = {}, defaultdict(set), set()
        for name, stat in tree.children(self.directory, "step-"):
            if stat.is_dir:
                if match := step_manifest.DATA_NAME.fullmatch(f"{name}.json"):
                    data[int(match[1])].add(match[0])
            elif match := step_manifest.NAME.fullmatch(name):
                steps[int(match[1])] = stat
            elif match := step_manifest.DATA_NAME.fullmatch(name):
                data[int(match[1])].add(name)
                files.add(name)
        return StepListing(steps, data, set().union(*data.values()) - files)

    def check_store_exists(self, error: FileNotFoundError) -> None:
        """A mistyped bucket must not pass for a run that has yet to start."""
        top = self.directory
        while (parent := top.parent()) is not None:
            top = parent
        if not top.store.plugin.real_directories and top.find(fresh=True) is None:
            raise path_error(OSError, self.directory.path, error.strerror) from error

    def has_rank_files(self, name: str, count: int) -> bool:
        """Whether a rank index has at least `count` ranks' files. True for other data files."""
        if not (folder := step_manifest.folder_of(name)):
            return True
        with contextlib.suppress(FileNotFoundError):
            return sum(1 for _ in tree.children(self.directory.child(folder), "rank-")) >= count
        return False

    def manifest(self, step: int) -> Location:
        return self.directory.child(f"step-{step}.tffs.json")

    def write_manifest(self, step: int, manifest: StepManifest) -> None:
        data = step_manifest.build(step, manifest)
        write_small_file(self._core.uploads, self.manifest(step), data)

    def read_manifest(self, step: int) -> StepManifest:
        location = self.manifest(step)
        location.invalidate()
        data = read_bytes(self._core.snapshots, location, 0, step_manifest.MAX_SIZE)
        with errors_with_path(location.path):
            return step_manifest.parse(data, step)

    def data_in_use(self, step: int) -> str:
        """The data file that the step's manifest names, or "" if there is no readable one."""
        return manifest.file if (manifest := self._try_manifest(step)) else ""

    def all_metrics(self, listing: StepListing) -> Metrics:
        """A manifest is read again only if its step's data has changed."""

        def read(step: int) -> StepManifest | None:
            known = self._manifests.get(step)
            is_current = known and listing.data.get(step) == {known.file}
            return known if is_current else self._try_manifest(step)

        found = zip(listing.steps, self._core.tasks.map(read, listing.steps), strict=True)
        self._manifests = manifests = {step: manifest for step, manifest in found if manifest}
        return {step: manifest.metrics for step, manifest in manifests.items()}

    def remove_manifests(self, steps: Iterable[int]) -> None:
        self._remove(map(self.manifest, steps))

    def remove_data(self, names: Collection[str]) -> None:
        self._remove(map(self.directory.child, names))
        folders = map(self.directory.child, filter(None, map(step_manifest.folder_of, names)))
        self._core.tasks.run_all(lambda _, folder: remove_rank_files(self._core, folder), folders)

    def _remove(self, files: Iterable[Location]) -> None:
        tree.remove_files(self._core.tasks, self.directory, [file.path for file in files])

    def _try_manifest(self, step: int) -> StepManifest | None:
        """None if the step has no manifest that this process can read and understand."""
        with contextlib.suppress(*self._unreadable):
            return self.read_manifest(step)
        return None
