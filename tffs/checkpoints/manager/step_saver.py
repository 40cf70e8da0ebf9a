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

_ONE_SAVER = "Another process saves to this directory too. Pass group=, or give each its own"

# Data files whose manifest this process has yet to write. A signal handler's save must spare them.
_unfinished: set[str] = set()


class StepSaver:
    """Every rank writes its data, and rank 0 does the rest."""

    def __init__(
        self, core: Components, files: StepFiles, retention: Retention, ranks: Ranks
    ) -> None:
        self._core = core
        self._files = files
        self._path = files.directory.path
        self._retention = retention
        self._ranks = ranks
        self._seen: set[str] = set()  # Data files that its saves wrote or listed.
        self._has_listed = False
        self._last_begun = ""  # The data file of its latest save.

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
            try:
                write_data()
            except Exception:
                if not task.cancel():
                    with contextlib.suppress(Exception):
                        task.result()
                if group is not None:
                    with cleaning_up(), contextlib.suppress(FileNotFoundError):
                        self._files.remove_data([name])
                raise
            replaced = self._core.tasks.result_of(task)
            self._files.write_manifest(step, StepManifest(name, metrics))
        finally:
            _unfinished.discard(name)
        is_lost = False
        with cleaning_up():  # The step is saved, and the next save prunes again.
            is_lost = not self._check_and_prune(step, name, replaced)
        if is_lost:
            cause = f"Step {step} was pruned while it was being saved. {_ONE_SAVER}"
            raise path_error(FileChangedError, self._path, cause)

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

    def _prepare(self, step: int, name: str, group: GroupSave | None) -> set[str]:
        """Write a group's index. Returns the data file that this save replaces, if any."""
        if not self._has_listed:  # Files from before the first save are no sign of a second saver.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnsupportedError):
                self._seen.update(*self._files.list().data.values())
            self._has_listed = True
        if group is not None:
            child = self._files.directory.child
            group.write_index(self._core, child(name), child(name.removesuffix(".json")))
        return {self._files.data_in_use(step)} - {""}

    def _check_and_prune(self, step: int, name: str, replaced: set[str]) -> bool:
        """False if another process has pruned the step's data."""
        spared = _unfinished.copy()
        task = self._core.tasks.pool.submit(partial(self._has_rank_files, name))
        listing = self._files.list()
        is_whole = self._core.tasks.result_of(task) and name in listing.data[step] - listing.missing
        if not is_whole and self._remove_if_broken(step):
            return False
        if (listing.data[step] | replaced) - self._seen:
            log.warning("Step %d of %s was saved twice. %s", step, self._path, _ONE_SAVER)
        if self._last_begun == name:  # Or else a signal handler has saved since.
            self._warn_of_later_steps(step, listing.steps)
        self._seen.update(*listing.data.values())
        for names in listing.data.values():
            names -= spared
        self._prune(step, listing, replaced)
        return True

    def _warn_of_later_steps(self, step: int, steps: Collection[int]) -> None:
        if (highest := max(steps, default=step)) > step:
            log.warning(
                "Step %d of %s was saved below step %d, which restore() and pruning take for the "
                "newest. To go on from an earlier step, first call rewind() with it",
                step,
                self._path,
                highest,
            )

    def _prune(self, saved: int, listing: StepListing, unused: set[str]) -> None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        files, retention, (steps, data, _) = self._files, self._retention, listing
        metrics = files.all_metrics(listing) if retention.keep_best else {}
        old = retention.unwanted(steps, metrics) - {saved}
        if old and metrics.get(saved) and not retention.ranked(metrics):
            log.warning(
                "keep_best keeps no step of %s: none has a number for %r. Step %d has %s",
                self._path,
                retention.monitor,
                saved,
                metrics[saved],
            )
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
            log.warning("A step of %s was pruned as it was saved. %s", self._path, _ONE_SAVER)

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
