"""What a run's directory holds, for `tffs steps` and `tffs gc`: its steps, and what saves left."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest, step_of
from tffs.checkpoints.manager.step_files import Needs, StepFiles
from tffs.checkpoints.save.rank_folders import folder_in_use
from tffs.core import Components, extras, tree
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import CorruptFileError, path_error

_TEMPORARY = re.compile(r"\.tffs-[0-9a-f]{16}\.tmp")  # As a killed write leaves on a disk.
_IN_RANKS_FOLDER = re.compile(rf"rank-[0-9]{{5,}}\.(safetensors|delta)|{_TEMPORARY.pattern}")
_CHECKPOINT_FOLDER = re.compile(r"(.+)\.[0-9a-f]{16}\.ranks")  # Of `save_checkpoint(group=)`.


class StepSummary(NamedTuple):
    step: int
    size: int
    mtime_ns: int
    metrics: dict[str, float]
    problem: str | None


class Leftover(NamedTuple):
    """A file, or with `upload_id` a multipart upload that was never ended."""

    location: Location
    size: int
    upload_id: str | None = None


@dataclass(slots=True)
class _Save:
    """All that one save has written. `active_ns` is when it last wrote."""

    files: list[Leftover] = field(default_factory=list)
    uploads: list[Leftover] = field(default_factory=list)
    active_ns: int = 0


class Inventory:
    """One look at the directory. Only names that a CheckpointManager makes count."""

    def __init__(self, core: Components, directory: Location) -> None:
        self._core, self._directory = core, directory
        self._files = StepFiles(core, directory)
        self._saves: defaultdict[str, _Save] = defaultdict(_Save)  # By the name of the data file.
        self._committed: dict[int, int] = {}  # When each step's manifest was written.
        self.other_uploads = 0
        """How many unfinished uploads `leftovers` saw that are not of the run's steps."""

    def steps(self) -> Iterator[StepSummary]:
        self._add_files()
        self._refuse_mistyped_path()
        for step, manifest in self._read_manifests().items():
            if isinstance(manifest, OSError):
                yield StepSummary(step, 0, self._committed[step], {}, manifest.strerror)
            else:
                size = sum(file.size for file in self._saves[manifest.file].files)
                is_whole = size and all(self._saves[name].files for name in manifest.needs)
                problem = None if is_whole else "Its data is missing"
                yield StepSummary(step, size, self._committed[step], manifest.metrics, problem)

    def leftovers(self, idle_since_ns: int) -> tuple[list[Leftover], list[Leftover]]:
        """What no step needs: of saves that have written nothing since then, and of the others."""
        self._add_uploads()  # First, so that one that ends meanwhile is seen as a file.
        self._add_files()
        self._refuse_mistyped_path()
        # Listed again, so that a save that has just ended counts.
        listing = self._files.look()
        self._committed |= {step: stat.mtime_ns for step, stat in listing.steps.items()}
        manifests = self._read_manifests()
        sound = {step: each for step, each in manifests.items() if isinstance(each, StepManifest)}
        idle = {name for name, save in self._saves.items() if save.active_ns <= idle_since_ns}
        # A step that has just been pruned gave way to a newer one, which may be a delta of it.
        unknown = (self._committed.keys() - manifests.keys()) | listing.deltas_under_way(but=idle)
        unknown |= listing.deltas_among(manifests.keys() - sound)
        needs, in_use = Needs(sound.values(), unknown), {each.file for each in sound.values()}
        dead: list[Leftover] = []
        recent: list[Leftover] = []
        for name, save in self._saves.items():
            is_unreadable = isinstance(manifests.get(step_of(name)), OSError)
            is_needed = name in in_use or name in needs or is_unreadable
            unneeded = save.uploads if is_needed else save.files + save.uploads
            (dead if name in idle else recent).extend(unneeded)
        return sorted(dead, key=lambda each: each.location.path), recent

    def unused_folders(self) -> list[Location]:
        """Those of `save_checkpoint(group=)` that the index at their name does not use.

        They are not leftovers. A moved index may need one, and a save that woke up to find its
        folder gone would still replace the good checkpoint.
        """
        child = self._directory.child
        return [
            child(name)
            for name, stat in sorted(tree.children(self._directory), key=lambda entry: entry[0])
            if stat.is_dir and (match := _CHECKPOINT_FOLDER.fullmatch(name))
            if folder_in_use(self._core, child(match[1])) != name
        ]

    def remove(self, leftovers: list[Leftover]) -> None:
        def abort(_: object, upload: Leftover) -> None:
            with contextlib.suppress(FileNotFoundError):
                options = {"UploadId": upload.upload_id}
                extras.call("delete", upload.location, "AbortMultipartUpload", **options)

        self._core.tasks.run_all(abort, [each for each in leftovers if each.upload_id])
        files = {each for each in leftovers if not each.upload_id}
        tree.remove_files(self._core.tasks, self._directory, [each.location.path for each in files])
        for name in (name for name, save in self._saves.items() if files.intersection(save.files)):
            if self._directory.store.is_local and (folder := step_manifest.folder_of(name)):
                with contextlib.suppress(OSError):  # It may hold a file of the user's.
                    self._directory.store.remove_directory(self._directory.child(folder).path)
            # A saver checks after its commit too, so at least one detects a save that has woken up.
            if (step := step_of(name)) >= 0 and self._files.data_in_use(step) == name:
                self._files.remove_manifests([step])

    def _refuse_mistyped_path(self) -> None:
        """It must not pass for an empty run. A run's first save may have left only an upload."""
        is_empty = not (self._committed or self._saves or self.other_uploads)
        if is_empty and not self._directory.stat().is_dir:
            raise path_error(NotADirectoryError, self._directory.path)

    def _read_manifests(self) -> dict[int, StepManifest | OSError]:
        """A damaged manifest gives its error. One of a newer tffs may need any file, and raises."""

        def read(step: int) -> StepManifest | OSError:
            try:
                return self._files.read_manifest(step)
            except (FileNotFoundError, CorruptFileError) as error:
                return error

        steps = sorted(self._committed)
        found = zip(steps, self._core.tasks.map(read, steps), strict=True)
        return {step: each for step, each in found if not isinstance(each, FileNotFoundError)}

    def _add_files(self) -> None:
        core, directory = self._core, self._directory
        entries = tree.descendants(core.tasks, directory, "step-")
        if directory.store.is_local:
            entries += tree.children(directory, ".tffs-")
        for name, stat in dict(entries).items():
            if stat.is_dir:
                continue
            if match := step_manifest.NAME.fullmatch(name):
                self._committed[int(match[1])] = stat.mtime_ns
            elif owner := _save_of(name):
                save = self._saves[owner]
                save.files.append(Leftover(directory.child(name), stat.size))
                save.active_ns = max(save.active_ns, stat.mtime_ns)

    def _add_uploads(self) -> None:
        if not hasattr(self._directory.store.plugin, "extras"):
            return
        bucket = self._directory.root()
        prefix = self._directory.child("").path.removeprefix(bucket.path)
        try:
            # The whole bucket's, since MinIO takes a prefix for a whole name.
            for page in extras.pages(bucket, "ListMultipartUploads", "UploadIdMarker"):
                for upload in page.get("Uploads", ()):
                    if not (key := upload["Key"]).startswith(prefix):
                        continue
                    if not (owner := _save_of(key.removeprefix(prefix))):
                        self.other_uploads += 1
                    else:
                        with contextlib.suppress(FileNotFoundError):  # It has ended since.
                            self._add_upload(self._saves[owner], bucket.child(key), upload)
        except PermissionError as error:
            log.warning("Unfinished uploads may stay, since they cannot be listed: %s", error)

    def _add_upload(self, save: _Save, location: Location, upload: dict[str, Any]) -> None:
        parts, page = [], {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page.get("IsTruncated"):
            start = {"PartNumberMarker": page["NextPartNumberMarker"]}
            page = extras.call("list", location, "ListParts", UploadId=upload["UploadId"], **start)
            parts += page.get("Parts", ())
        latest = max([upload["Initiated"], *(part["LastModified"] for part in parts)])
        save.uploads.append(Leftover(location, sum(p["Size"] for p in parts), upload["UploadId"]))
        save.active_ns = max(save.active_ns, int(latest.timestamp() * 1e9))


def _save_of(name: str) -> str | None:
    """The data file of the save that makes this name. A temporary file stands for itself."""
    folder, slash, file = name.partition("/")
    if slash:
        is_ours = step_manifest.DATA_NAME.fullmatch(f"{folder}.json")
        return f"{folder}.json" if is_ours and _IN_RANKS_FOLDER.fullmatch(file) else None
    return name if step_manifest.DATA_NAME.fullmatch(name) or _TEMPORARY.fullmatch(name) else None
