"""Opens the current version of a checkpoint for a load.

The load starts again if a file is replaced meanwhile, or if a cache may have damaged one.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.dispatch import open_checkpoint
from tffs.checkpoints.readers.files import Access, OpenFiles, with_fresh_stats
from tffs.checkpoints.readers.mapped_files import MappedFiles
from tffs.core import Components
from tffs.core.read import restart_on_change
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error

Result = TypeVar("Result")


def use_checkpoint(
    core: Components,
    location: Location,
    use: Callable[[Checkpoint, OpenFiles], Result],
    access: Access,
    names: Sequence[str] | None = None,
    float4: bool = False,
    ranks: Ranks | None = None,
) -> Result:
    """Call `use` on the open checkpoint, and return its result.

    With `names`, files that hold none of those tensors may stay unopened. All of `ranks` get the
    same version, and start again together.
    """
    tries: list[OpenFiles] = []
    discarded: set[str] = set()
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
                checkpoint = open_checkpoint(files, with_fresh_stats(location), names, float4)
                if ranks.size > 1:
                    ranks.decide(files.versions(), _check_same_versions)
                result = use(checkpoint, files)
            except Exception:
                files.confirm_guesses()  # An error that an old version caused must not show.
                raise
            files.confirm_guesses()
            if access is Access.LAZY:
                closing.pop_all()
            return result

    def may_recover(error: OSError) -> bool:
        if not isinstance(error, CorruptFileError):
            return isinstance(error, FileChangedError)
        # An index that has since been replaced names shards that are gone, or do not match it.
        files = tries[-1]
        is_replaced = files.has_index and files.any_changed()
        return ranks.decide(is_replaced or files.discard_once(error, discarded), any)

    return restart_on_change(attempt, may_recover)


def _check_same_versions(opened: list[dict[str, object]]) -> None:
    first: dict[str, object] = {}
    for versions in opened:
        for path, version in versions.items():
            if first.setdefault(path, version) != version:
                raise path_error(FileChangedError, path, "The ranks see different versions of it")
