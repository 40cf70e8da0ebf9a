"""Writes a step of a CheckpointManager, commits it, and prunes the steps that no rule keeps."""

import contextlib
import secrets
from collections.abc import Collection
from functools import partial

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest
from tffs.checkpoints.manager.retention import Retention
from tffs.checkpoints.manager.step_files import StepFiles, StepListing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.save.group_save import GroupSave
from tffs.checkpoints.save.state_file import StateFile
from tffs.checkpoints.save.upload import cleaning_up
from tffs.core import Components
from tffs.core.runtime import log
from tffs.errors import FileChangedError, UnsupportedError, path_error

# Data files whose manifest this process has yet to write. A signal handler's save must spare them.
_unfinished: set[str] = set()


class StepSaver:
    """Every rank writes its data, and rank 0 does the rest."""

    def __init__(
        self, core: Components, files: StepFiles, retention: Retention, ranks: Ranks
    ) -> None:
        self._core = core
        self._files = files
        self._old_files = StepFiles(core, files.directory, for_pruning=True)
        self._path = files.directory.path
        self._retention = retention
        self._ranks = ranks
        self._seen: set[str] = set()  # Data files that its saves wrote or listed.
        self._has_listed = False
        self._last_begun = ""  # The data file of its latest save.
        self._has_warned_of_monitor = False
        self.damaged: set[int] = set()
        """The steps that a restore skipped. A save below them unlists them."""

    def save(
        self,
        step: int,
        file: StateFile,
        group: GroupSave | None,
        metrics: dict[str, float],
        progress: ProgressOption,
    ) -> None:
        token = group.token if group else secrets.token_hex(8)
        name = step_manifest.data_name(step, token, by_ranks=group is not None)
        write_data = partial(self._write_data, step, name, file, group, progress)
        if self._ranks.rank:
            write_data()
            return
        self._last_begun = name
        self._seen.add(name)
        try:
            _unfinished.add(name)
            # These requests need none of the data, so they are made while it is on its way.
            task = self._core.tasks.pool.submit(partial(self._prepare, step, name, group))
            has_data = group is not None  # A failed write leaves nothing, but other ranks' may.
            try:
                write_data()
                has_data = True
                replaced, abandoned = self._core.tasks.result_of(task)
            except Exception:
                if not task.cancel():
                    with contextlib.suppress(Exception):
                        task.result()
                if has_data:
                    with cleaning_up(), contextlib.suppress(FileNotFoundError):
                        self._old_files.remove_data([name])
                raise
            self._files.write_manifest(step, StepManifest(name, metrics))
        finally:
            _unfinished.discard(name)
        self._files.remove_manifests(abandoned)  # Their data stays until the run has passed them.
        self.damaged -= {step, *abandoned}
        clash = None
        with cleaning_up():  # The step is saved, and the next save prunes again.
            clash = self._check_and_prune(step, name, replaced)
        if clash:
            raise self._second_saver(clash)

    def delete(self, steps: Collection[int], listing: StepListing) -> None:
        names = {name for step in steps for name in listing.data[step]}
        self._files.remove_manifests(steps)
        self._files.remove_data(names - _unfinished)

    def _write_data(
        self,
        step: int,
        name: str,
        file: StateFile,
        group: GroupSave | None,
        progress: ProgressOption,
    ) -> None:
        core, child = self._core, self._files.directory.child
        with reporting(progress, f"step {step}", file.nbytes) as report:
            if group is None:
                file.write(core, child(name), report)
            else:
                group.write(core, file, child(name.removesuffix(".json")), report)

    def _prepare(self, step: int, name: str, group: GroupSave | None) -> tuple[set[str], set[int]]:
        """Check that the step may be committed, and write a group's index.

        Returns the data file that this save replaces, if any, and the damaged steps above it.
        """
        try:
            listing = self._files.list()
        except (FileNotFoundError, PermissionError, UnsupportedError):
            listing = StepListing.empty()
        if not self._has_listed:  # Files from before the first save are no sign of a second saver.
            self._seen.update(*listing.data.values())
            self._has_listed = True
        is_latest = self._last_begun == name  # Or else a signal handler has saved since.
        later = {each for each in listing.steps if each > step and is_latest}
        if sound := later - self.damaged:
            cause = (
                f"Cannot save step {step} below step {max(sound)}, which restore() and pruning "
                "would take for the newest. To go on from an earlier step, first call rewind() "
                "with it, which deletes the later ones. Give a new run its own directory"
            )
            raise path_error(FileExistsError, self._path, cause)
        if group is not None:
            child = self._files.directory.child
            group.write_index(self._core, child(name), child(name.removesuffix(".json")))
        replaced = {self._old_files.data_in_use(step)} - {""}
        if step in listing.steps and replaced - self._seen:
            raise self._second_saver(f"Step {step} has been saved already")
        return replaced, later

    def _check_and_prune(self, step: int, name: str, replaced: set[str]) -> str | None:
        """Returns what went wrong, if the save has clashed with another process's."""
        spared = _unfinished.copy()
        task = self._core.tasks.pool.submit(partial(self._has_rank_files, name))
        listing = self._files.list()
        is_whole = self._core.tasks.result_of(task) and name in listing.data[step] - listing.missing
        if not is_whole and self._remove_if_broken(step):
            return f"Step {step} was pruned while it was being saved"
        is_saved_twice = bool(listing.data[step] - self._seen)
        self._seen.update(*listing.data.values())
        if is_saved_twice:
            return f"Step {step} was saved twice at once, and holds only one of the two states"
        for names in listing.data.values():
            names -= spared
        return self._prune(step, listing, replaced)

    def _prune(self, saved: int, listing: StepListing, unused: set[str]) -> str | None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        files, retention, (steps, data, _) = self._old_files, self._retention, listing
        metrics = files.all_metrics(listing) if retention.keep_best else {}
        if len(metrics) > 1 and not retention.ranked(metrics) and not self._has_warned_of_monitor:
            self._has_warned_of_monitor = True
            message = "No step of %s is pruned until one has a number for %r. Step %d has %s"
            log.warning(message, self._path, retention.monitor, saved, metrics.get(saved))
        old = retention.unwanted(steps, metrics) - {saved}
        to_read = old | {step for step in steps if step < saved and len(data.get(step, ())) > 1}
        in_use = dict(zip(to_read, self._core.tasks.map(files.data_in_use, to_read), strict=True))
        old = {step for step in old if in_use[step]}  # Never one whose manifest is unreadable.
        orphans = {
            step: names - {in_use.get(step)}
            for step, names in data.items()
            if in_use.get(step) or (step < saved and step not in steps)
        }
        files.remove_manifests(sorted(old))
        files.remove_data(unused.union((in_use[step] for step in old), *orphans.values()))
        # An orphan may have got its manifest since the listing, if another process was saving it.
        suspects = [step for step, names in orphans.items() if names]
        if any(list(self._core.tasks.map(self._remove_if_broken, suspects))):
            return f"Step {saved} is saved, but an earlier step was pruned while it was being saved"
        return None

    def _second_saver(self, what: str) -> OSError:
        advice = "Another process saves to this directory too. Pass group=, or give each its own"
        return path_error(FileChangedError, self._path, f"{what}. {advice}")

    def _remove_if_broken(self, step: int) -> bool:
        """Unlist a step whose data is gone.

        A saver and a pruner both call this after writing, so at least one detects their race.
        """
        name = self._files.data_in_use(step)
        if not name or (
            self._files.directory.child(name).find(fresh=True) and self._has_rank_files(name)
        ):
            return False
        self._files.remove_manifests([step])
        return True

    def _has_rank_files(self, name: str) -> bool:
        """Only the saver knows how many to expect. Others look for one, as pruning leaves none."""
        return self._files.has_rank_files(name, self._ranks.size if name == self._last_begun else 1)
