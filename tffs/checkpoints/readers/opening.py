"""Opens one version of a checkpoint for a load, and starts again if it is replaced meanwhile."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.messages import LeftOut
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.dispatch import open_checkpoint
from tffs.checkpoints.readers.files import Access, OpenFiles
from tffs.checkpoints.readers.mapped_files import MappedFiles
from tffs.core import Components
from tffs.core.read import restart_on_change
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error

Result = TypeVar("Result")


def use_checkpoint(
    core: Components,
    location: Location,
    use: Callable[[Checkpoint, OpenFiles], tuple[Result, Sequence[LeftOut]]],
    access: Access,
    names: Sequence[str] | None = None,
    float4: bool = False,
    ranks: Ranks | None = None,
) -> Result:
    """Call `use`, which returns its result and what that leaves out, and warn of the latter.

    With `names`, files that hold none of those tensors may stay unopened. All of `ranks` get the
    same version, and start again together.
    """
    tries: list[OpenFiles] = []
    ranks = ranks or Ranks()

    def attempt() -> Result:
        if access is Access.MAPPED:
            files: OpenFiles = MappedFiles(core)
        else:
            files = OpenFiles(core, Access.PLAIN if tries and access is Access.GUESSING else access)
        tries.append(files)
        with ranks.together(), contextlib.ExitStack() as closing:
            closing.callback(files.close)
            closing.enter_context(files.tasks)
            try:
                checkpoint = open_checkpoint(files, location, names, float4)
                if ranks.size > 1:
                    ranks.decide(files.versions(), _check_same_versions)
                result, left_out = use(checkpoint, files)
            except Exception:
                files.confirm_guesses()  # An error that an old version caused must not show.
                raise
            files.confirm_guesses()
            for each in left_out:
                log.warning("Left out %s of %s: %s", *each)
            if access is Access.LAZY:
                closing.pop_all()
            return result

    return restart_on_change(attempt, lambda error: _is_due_to_change(error, tries[-1], ranks))


def _check_same_versions(opened: list[dict[str, object]]) -> None:
    first: dict[str, object] = {}
    for versions in opened:
        for path, version in versions.items():
            if first.setdefault(path, version) != version:
                raise path_error(FileChangedError, path, "The ranks see different versions of it")


def _is_due_to_change(error: OSError, files: OpenFiles, ranks: Ranks) -> bool:
    if isinstance(error, FileChangedError):
        files.any_changed()  # Refreshes the stats of the other files, which may be new too.
        return True
    # An index that has since been replaced names shards that are gone, or do not match it.
    return isinstance(error, CorruptFileError) and ranks.decide(
        files.has_index and files.any_changed(), any
    )
