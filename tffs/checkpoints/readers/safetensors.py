"""Opens safetensors files, and the nested state that `save_checkpoint` puts in them."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.checkpoints.frameworks.destination import as_parameter
from tffs.checkpoints.readers.checkpoint import Archive, LeftOut, Load, names_left_out
from tffs.checkpoints.save.weight_files import contents_of
from tffs.checkpoints.tensors.batch import Region
from tffs.checkpoints.tensors.checked_region import CheckedRegion
from tffs.checkpoints.tensors.entries import Entry, Stored, entry_for
from tffs.core.read import Snapshot
from tffs.formats.arrays import Layout, Read, Undecodable
from tffs.formats.errors import Damaged, errors_with_path

_SAVED_ORDER = checksums.HEADER_KEY, state_tree.METADATA_KEY, "format", checksums.CHUNKS_KEY


def open_safetensors(file: Snapshot, read: Read, *, float4: bool) -> Archive:
    read = cache(read)  # The header is both parsed and checked.
    tensors, metadata = safetensors.parse(read, file.stat.size, float4=float4)
    region = Region(file)
    sums = _checked_sums(region, read, tensors, metadata)

    def entry(name: str, value: Layout | Undecodable) -> Entry:
        if name in sums and isinstance(value, Layout):
            return Stored(CheckedRegion(file, name, value, sums[name]), replace(value, offset=0))
        # Empty tensors at one offset of one region would be equal, and so pass for tied.
        return entry_for(region if value.nbytes else Region(file), value)

    entries = {name: entry(name, value) for name, value in tensors.items()}
    archive = Archive(file.path, entries, metadata, left_out=[])  # `parse` allows no spare byte.
    add_state(archive)
    return archive


def add_state(archive: Archive) -> None:
    """Take the saved state out of the metadata, if there is one."""
    if state_tree.METADATA_KEY in archive.metadata:
        entries = archive.known
        tree, aliases = state_tree.parse(text := archive.metadata.pop(state_tree.METADATA_KEY))
        archive.named_tree = tree if '"fields":' in text else None
        for alias, name in aliases.items():
            entries.setdefault(alias, _stored(entries, name))
        archive.load_state = partial(_load_state, archive.path, archive.left_out, tree, entries)


def _checked_sums(
    region: Region, read: Read, tensors: dict[str, Layout | Undecodable], metadata: dict[str, str]
) -> dict[str, checksums.Sums]:
    """Take them out of the metadata. Damage to one of the two keys leaves the other to show it."""
    whole = dict(metadata)
    seal = metadata.pop(checksums.HEADER_KEY, None)
    listed = metadata.pop(checksums.CHUNKS_KEY, None)
    if seal is None and listed is None:
        return {}
    length = read(0, 8)
    header = length + read(8, int.from_bytes(length, "little"))
    if not checksums.is_sealed(header, seal) and not _is_reordered(region, tensors, whole):
        raise Damaged(
            "The header fails its checksum. If another tool changed the file, it must leave "
            f"{checksums.HEADER_KEY!r} and {checksums.CHUNKS_KEY!r} out of the metadata"
        )
    return checksums.parse(listed or "", {name: value.nbytes for name, value in tensors.items()})


def _is_reordered(
    region: Region, tensors: dict[str, Layout | Undecodable], metadata: dict[str, str]
) -> bool:
    """Whether the header is the saved one in another order, as safetensors' own writer gives."""
    try:
        names = parse_object(metadata[checksums.CHUNKS_KEY], "The list of checksums")
        infos = {name: entry_for(region, tensors[name]).info for name in names}
        ours = {key: metadata[key] for key in _SAVED_ORDER if key in metadata}
        header = contents_of(infos, ours, lambda _: ()).header
    except (Damaged, KeyError, ValueError):
        return False
    return checksums.is_sealed(header, metadata.get(checksums.HEADER_KEY))


def _stored(entries: dict[str, Entry], name: str) -> Entry:
    if name not in entries or entries[name].info.problem:
        raise Damaged(f"The saved state names the tensor {name!r:.200}, which is not in the file")
    return entries[name]


def _load_state(
    path: str, left_out: list[LeftOut], tree: Any, entries: dict[str, Entry], load: Load
) -> Any:
    wanted: list[tuple[Entry, str]] = []
    parameters: dict[object, Any] = {}

    def want_tensor(node: dict[str, Any]) -> list[None]:
        saved_as = node.get("as")
        if saved_as not in ("numpy", "torch", "jax", "parameter", "bytes"):
            raise Damaged("The saved state has a tensor of an unknown kind")
        entry = _stored(entries, node["tensor"])
        wanted.append((entry, "torch" if saved_as == "parameter" else saved_as))
        return []

    with errors_with_path(path):
        state_tree.decode(tree, want_tensor)
    in_state = {id(entry) for entry, _ in wanted}
    others = (name for name, entry in entries.items() if id(entry) not in in_state)
    left_out += names_left_out(others, path, "the saved state has no place for them")
    loaded = iter(load(wanted))

    def get_tensor(node: dict[str, Any]) -> Any:
        value, learns = next(loaded), node.get("requires_grad") is True
        if node["as"] != "parameter":
            return value
        return parameters.setdefault((id(value), learns), as_parameter(value, learns))

    with errors_with_path(path):
        return state_tree.decode(tree, get_tensor)
