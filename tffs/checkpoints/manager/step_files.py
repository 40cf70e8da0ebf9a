"""The files in a CheckpointManager's directory. docs/stored-formats.md defines the layout."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest, names_delta
from tffs.checkpoints.manager.retention import Metrics
from tffs.checkpoints.save.rank_folders import remove_rank_files
from tffs.checkpoints.save.upload import write_small_file
from tffs.core import Components, tree
from tffs.core.read import read_bytes
from tffs.core.store import Location
from tffs.errors import CorruptFileError, UnsupportedError, path_error
from tffs.formats.errors import Damaged, errors_with_path
from tffs.plugin import Stat

_UNREADABLE = FileNotFoundError, PermissionError, CorruptFileError, UnsupportedError


class StepListing(NamedTuple):
    steps: dict[int, Stat]
    """The manifest of each step that has one."""
    data: defaultdict[int, set[str]]
    """The data files of each step, committed or not. A ranks' folder counts as its index."""
    missing: set[str]
    """Rank indexes whose folder exists but whose file does not."""
    has_hint: bool = False

    @classmethod
    def empty(cls) -> "StepListing":
        return cls({}, defaultdict(set), set())

    def deltas_among(self, steps: Iterable[int], but: Collection[str] = ()) -> set[int]:
        """Those of the steps that have a delta's data file, other than the ones in `but`."""
        names = ((step, name) for step in steps for name in self.data.get(step, ()))
        return {step for step, name in names if names_delta(name) and name not in but}

    def deltas_under_way(self, but: Collection[str]) -> set[int]:
        """The steps of the deltas that have no manifest, and that a saver may yet commit."""
        top = max(self.steps, default=-1)
        return self.deltas_among((step for step in self.data if step > top), but)


class Needs:
    """The data files that deltas need. One of a step in `unknown` may need any up to its own."""

    def __init__(self, manifests: Iterable[StepManifest], unknown: Iterable[int]) -> None:
        self._names = {name for manifest in manifests for name in manifest.needs}
        self._unknown = max(unknown, default=-1)

    def __contains__(self, name: str) -> bool:
        return name in self._names or 0 <= step_manifest.step_of(name) <= self._unknown


class StepFiles:
    """With `for_pruning`, a manifest that the store fails to serve soon counts as unreadable."""

    def __init__(self, core: Components, directory: Location, *, for_pruning: bool = False) -> None:
        self.directory = directory.with_few_tries() if for_pruning else directory
        self._unreadable = (OSError,) if for_pruning else _UNREADABLE
        self._core = core
        self._hint = self.directory.child(step_manifest.HINT_NAME)
        self._manifests: dict[int, StepManifest] = {}  # As `manifests` last read them.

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
        steps, data, files, has_hint = {}, defaultdict(set), set(), False
        for name, stat in tree.children(self.directory, "step-"):
            if stat.is_dir:
                if match := step_manifest.DATA_NAME.fullmatch(f"{name}.json"):
                    data[int(match[1])].add(match[0])
            elif match := step_manifest.NAME.fullmatch(name):
                steps[int(match[1])] = stat
            elif match := step_manifest.DATA_NAME.fullmatch(name):
                data[int(match[1])].add(name)
                files.add(name)
            elif name == step_manifest.HINT_NAME:
                has_hint = True
        return StepListing(steps, data, set().union(*data.values()) - files, has_hint)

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
        return {n: each.metrics for n, each in self.manifests(listing, listing.steps).items()}

    def manifests(self, listing: StepListing, steps: Collection[int]) -> Mapping[int, StepManifest]:
        """Those that can be read. One is read again only if its step's data has changed."""
        known = {n: m for n, m in self._manifests.items() if listing.data.get(n) == {m.file}}
        missing = [step for step in steps if step not in known]
        found = zip(missing, self._core.tasks.map(self._try_manifest, missing), strict=True)
        self._manifests = known = known | {step: each for step, each in found if each}
        return {step: known[step] for step in steps if step in known}

    def needs(self, listing: StepListing, kept: Iterable[int], under_way: Iterable[int]) -> Needs:
        deltas = listing.deltas_among(kept)
        manifests = self.manifests(listing, deltas)
        return Needs(manifests.values(), deltas.difference(manifests).union(under_way))

    def write_hint(self, steps: Iterable[int]) -> None:
        write_small_file(self._core.uploads, self._hint, step_manifest.build_hint(steps))

    def read_hint(self) -> Collection[int]:
        """Empty if there is none that can be read."""
        self._hint.invalidate()
        with contextlib.suppress(FileNotFoundError, PermissionError, Damaged):
            data = read_bytes(self._core.snapshots, self._hint, 0, step_manifest.MAX_SIZE)
            return step_manifest.parse_hint(data)
        return ()

    def remove_hint(self) -> None:
        self._remove([self._hint])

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
