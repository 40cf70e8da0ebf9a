"""Deletes the ranks' files of a replaced index, unless a copy of that index still names them."""

import contextlib
import re
from collections.abc import Mapping

from tffs.checkpoints.formats.native import rank_index
from tffs.checkpoints.locations import sibling
from tffs.checkpoints.save.upload import write_small_file
from tffs.core import Components, tree
from tffs.core.read import read_bytes
from tffs.core.store import Location
from tffs.formats.urls import base_name
from tffs.plugin import Stat

# In a folder that stayed for a copy, this file holds the size of the index. It tells a later save
# that the folder belongs to no save that is still under way, and which files could be copies.
_MARKER = "index-size"


def folder_in_use(core: Components, index: Location) -> str | None:
    """The folder that the file names, if it is an index of ranks."""
    return rank_index.folder_in(_read_head(core, index))


def remove_replaced(core: Components, index: Location, old: str, old_size: int) -> None:
    """`old` is the folder of the index that has just been replaced, which had `old_size` bytes."""
    # A copy of an index, under another name, does not own the files that it names.
    owned = re.compile(rf"{re.escape(base_name(index.path))}\.[0-9a-f]{{16}}\.ranks").fullmatch
    if not owned(old):
        return
    listed = dict(tree.children(index.parent() or sibling(index, ".")))
    markers = {name: sibling(index, f"{name}/{_MARKER}") for name in filter(owned, listed)}
    others = [name for name in markers if name != old]
    texts = core.tasks.map(lambda name: _read_head(core, markers[name]), others)
    sizes = {name: int(text) for name, text in zip(others, texts, strict=True) if text.isdigit()}
    sizes[old] = old_size
    named = _named_by_copies(core, index, listed, set(sizes.values()))
    for name, size in sizes.items():
        if name not in named:
            remove_rank_files(core, sibling(index, name))
        elif name == old and name in markers:
            write_small_file(core.uploads, markers[name], str(size).encode())


def remove_rank_files(core: Components, folder: Location) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        tree.remove_tree(core.tasks, folder)


def _named_by_copies(
    core: Components, index: Location, listed: Mapping[str, Stat], sizes: set[int]
) -> set[str | None]:
    alike = [name for name, stat in listed.items() if not stat.is_dir and stat.size in sizes]
    return set(core.tasks.map(lambda name: folder_in_use(core, sibling(index, name)), alike))


def _read_head(core: Components, file: Location) -> bytes:
    file.invalidate()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return read_bytes(core.snapshots, file, 0, rank_index.HEAD_SIZE)
    return b""
