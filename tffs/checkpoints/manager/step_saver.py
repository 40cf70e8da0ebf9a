"""Writes a step of a CheckpointManager, commits it, and prunes the steps that no rule keeps."""

import contextlib
import secrets
from collections.abc import Collection, Sequence
from functools import partial

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.native.step_manifest import StepManifest, step_of
from tffs.checkpoints.manager.retention import Retention
from tffs.checkpoints.manager.step_files import StepFiles, StepListing
from tffs.checkpoints.progress import ProgressOption, reporting
from tffs.checkpoints.save.group_save import GroupSave
from tffs.checkpoints.save.state_file import StateFile
from tffs.checkpoints.save.upload import cleaning_up
from tffs.core import Components
from tffs.core.runtime import log
from tffs.errors import FileChangedError, UnsupportedError, path_error

# Data files whose manifest this process has yet to write, with the earlier ones that each needs.
# A signal handler's save must spare them.
_unfinished: dict[str, Sequence[str]] = {}

# A run that has the data of more steps than this gets a hint, so that followers need not list it.
_FEW_STEPS = 100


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
        needs: Sequence[str] = (),
        base: str = "",
    ) -> str | None:
        """Returns the name of the data file, or on rank 0 None for a delta that was not saved.

        A delta is not saved if a file that it `needs` has gone, or if `base`, the data file of the
        step before, is not listed any more. That step's manifest is what protects those files.
        """
        token = group.token if group else secrets.token_hex(8)
        name = step_manifest.data_name(step, token, by_ranks=bool(group), is_delta=bool(needs))
        write_data = partial(self._write_data, step, name, file, group, progress)
        if self._ranks.rank:
            write_data()
            return name
        self._last_begun = name
        self._seen.add(name)
        try:
            _unfinished[name] = needs
            # These requests need none of the data, so they are made while it is on its way.
            task = self._core.tasks.pool.submit(partial(self._prepare, step, name, group))
            has_data = group is not None  # A failed write leaves nothing, but other ranks' may.
            try:
                write_data()
                has_data = True
                # `delete` unlists a step and then looks for deltas, so one of us sees the other.
                has_base = not base or self._files.data_in_use(step_of(base)) == base
                replaced, abandoned, stored = self._core.tasks.result_of(task)
            except Exception:
                if not task.cancel():
                    with contextlib.suppress(Exception):
                        task.result()
                if has_data:
                    with cleaning_up(), contextlib.suppress(FileNotFoundError):
                        self._old_files.remove_data([name])
                raise
            if not (has_base and stored.issuperset(needs)):
                with cleaning_up():
                    self._old_files.remove_data([name])
                return None
            self._files.write_manifest(step, StepManifest(name, metrics, tuple(needs)))
        finally:
            _unfinished.pop(name, None)
        self._files.remove_manifests(abandoned)  # Their data stays until the run has passed them.
        self.damaged -= {step, *abandoned}
        clash = None
        with cleaning_up():  # The step is saved, and the next save prunes again.
            clash = self._check_and_prune(step, name, replaced)
        if clash:
            raise self._second_saver(clash)
        return name

    def delete(self, steps: Collection[int], listing: StepListing) -> None:
        files = self._files
        names = {name for step in steps for name in listing.data[step]}
        deltas = listing.deltas_among(steps)
        needed = {name for each in files.manifests(listing, deltas).values() for name in each.needs}
        if listing.has_hint and steps:
            files.remove_hint()
        files.remove_manifests(steps)
        listing = files.look()  # A delta of one of them may have been begun or committed since.
        names |= {name for name in needed if step_of(name) not in listing.steps}
        needs = files.needs(listing, listing.steps, listing.deltas_under_way(but=names))
        files.remove_data([name for name in names - _spared() if name not in needs])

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

    def _prepare(
        self, step: int, name: str, group: GroupSave | None
    ) -> tuple[set[str], set[int], set[str]]:
        """Check that the step may be committed, and write a group's index and the hint.

        Returns the data file that this save replaces, if any, the damaged steps above it, and all
        the data files that there are.
        """
        try:
            listing = self._files.list()
        except (FileNotFoundError, PermissionError, UnsupportedError):
            listing = StepListing.empty()
        stored = set().union(*listing.data.values())
        if not self._has_listed:  # Files from before the first save are no sign of a second saver.
            self._seen |= stored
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
        may_exist = step in listing.steps or not listing.steps  # It may not be allowed to list.
        replaced = {self._old_files.data_in_use(step)} - {""} if may_exist else set()
        if step in listing.steps and (replaced & stored) - self._seen:
            raise self._second_saver(f"Step {step} has been saved already")
        if len(listing.data) > _FEW_STEPS:
            # Before the commit, so that the newest step is in it whenever this process dies.
            self._files.write_hint({step, max(listing.steps, default=step)})
        elif listing.has_hint:
            self._files.remove_hint()
        return replaced, later, stored - listing.missing

    def _check_and_prune(self, step: int, name: str, replaced: set[str]) -> str | None:
        """Returns what went wrong, if the save has clashed with another process's."""
        spared = _spared()
        task = self._core.tasks.pool.submit(partial(self._has_rank_files, name))
        listing = self._files.list()
        is_whole = self._core.tasks.result_of(task) and name in listing.data[step] - listing.missing
        if not is_whole and self._remove_if_broken(step):
            return f"Step {step} was pruned while it was being saved"
        is_saved_twice = bool(listing.data[step] - self._seen)
        self._seen.update(*listing.data.values())
        if is_saved_twice:
            return f"Step {step} was saved twice at once, and holds only one of the two states"
        return self._prune(step, listing, replaced, spared)

    def _prune(
        self, saved: int, listing: StepListing, unused: set[str], spared: set[str]
    ) -> str | None:
        """Other data of step `saved` or above may be a save still under way, so it stays."""
        files, retention, (steps, data, *_) = self._old_files, self._retention, listing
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
            step: names - {in_use.get(step)} - spared
            for step, names in data.items()
            if in_use.get(step) or (step < saved and step not in steps)
        }
        unused = unused.union((in_use[step] for step in old), *orphans.values()) - spared
        if unused:
            needs = files.needs(listing, steps.keys() - old, under_way=())
            unused = {name for name in unused if name not in needs}
        files.remove_manifests(sorted(old))
        files.remove_data(unused)
        # An orphan may have got its manifest since the listing, if another process was saving it.
        suspects = [step for step, names in orphans.items() if names & unused]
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


def _spared() -> set[str]:
    unfinished = _unfinished.copy()
    return set(unfinished).union(*unfinished.values())
