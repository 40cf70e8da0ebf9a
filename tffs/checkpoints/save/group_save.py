"""A save by many ranks: each writes a file, and rank 0 writes the index of them all."""

from dataclasses import dataclass, replace
from functools import partial

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.save_plan import SavePlan
from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.native import rank_index, state_json
from tffs.checkpoints.locations import sibling
from tffs.checkpoints.save.rank_folders import folder_in_use, remove_rank_files, remove_replaced
from tffs.checkpoints.save.state_file import StateFile
from tffs.checkpoints.save.upload import (
    check_shared,
    cleaning_up,
    refuse_folder,
    write_small_file,
)
from tffs.core import Components
from tffs.core.runtime import Progress
from tffs.core.store import Location
from tffs.core.write import check_file_target
from tffs.formats.urls import base_name


@dataclass(frozen=True, slots=True)
class GroupSave:
    """A save that the ranks have agreed on. Only rank 0 has the `plan`."""

    ranks: Ranks
    token: str
    plan: SavePlan | None
    metadata: dict[str, str]
    is_delta: bool = False

    def file_name(self, folder: str, rank: int) -> str:
        return rank_index.file_name(folder, rank, self.is_delta)

    def write(
        self, core: Components, file: StateFile, folder: Location, progress: Progress | None
    ) -> None:
        """Returns once every rank's file is in the store."""
        ranks = self.ranks
        name = self.file_name(base_name(folder.path), ranks.rank)
        file = replace(file, metadata={rank_index.FILE_KEY: name})
        with ranks.together():
            # A rank waits out an outage only for a store that is known to exist.
            if ranks.decide(folder.store.has_answered(folder.path), any):
                folder.store.mark_answered(folder.path)
            file.write(core, sibling(folder, name), progress)
            if folder.store.is_local:
                names = map(partial(self.file_name, base_name(folder.path)), range(ranks.size))
                ranks.from_first(lambda: check_shared(folder, names))

    def write_index(self, core: Components, location: Location, folder: Location) -> None:
        assert self.plan is not None
        metadata = {state_json.METADATA_KEY: self.plan.state, **self.metadata}
        name, plan, size = base_name(folder.path), self.plan, self.ranks.size
        index = rank_index.RankIndex(
            name, size, plan.tensors, metadata, plan.ranks_differ, self.is_delta
        )
        write_small_file(core.uploads, location, rank_index.build(index))

    def replace_file(
        self, core: Components, file: StateFile, location: Location, progress: Progress | None
    ) -> None:
        """Write the files and the index at `location`, and delete the files of its old index."""
        name = base_name(location.path)
        folder = sibling(location, f"{name}.{self.token}.ranks")

        def check_path() -> None:
            check_file_target(location)
            refuse_folder(location)
            if not shard_index.stays_inside(base_name(folder.path)):
                raise ValueError(f"An index cannot name the ranks' files of {name!r}")

        def commit() -> None:
            old = folder_in_use(core, location)
            stat = location.find() if old else None
            self.write_index(core, location, folder)
            if old and stat:
                with cleaning_up():
                    remove_replaced(core, location, old, stat.size)

        self.ranks.from_first(check_path)
        try:
            self.write(core, file, folder, progress)
        except Exception:
            if not self.ranks.rank:  # Only it knows that no index will be written.
                with cleaning_up():
                    remove_rank_files(core, folder)
            raise
        self.ranks.from_first(commit)
        location.invalidate()
