"""Opens safetensors files, and the nested state that `save_checkpoint` puts in them."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import checksums, state_json
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree
from tffs.checkpoints.tensors.batch import Region
from tffs.checkpoints.tensors.checked_region import CheckedRegion
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, entry_for
from tffs.core.read import Snapshot
from tffs.formats.arrays import Layout, Read, Undecodable
from tffs.formats.errors import Damaged, Refused, errors_with_path

_SAVED_ORDER = (
    checksums.HEADER_KEY,
    state_json.METADATA_KEY,
    "format",
    checksums.CHUNKS_KEY,
    checksums.DIGESTS_KEY,
)


def open_safetensors(file: Snapshot, read: Read, *, float4: bool) -> Checkpoint:
    read = cache(read)  # The header is both parsed and checked.
    tensors, metadata = safetensors.parse(read, file.stat.size, float4=float4)
    region = Region(file)
    sums = _checked_sums(region, read, tensors, metadata)

    def entry(name: str, value: Layout | Undecodable) -> Entry:
        if name in sums and isinstance(value, Layout):
            return StoredTensor(
                CheckedRegion(file, name, value, sums[name]), replace(value, offset=0)
            )
        # Empty tensors at one offset of one region would be equal, and so pass for tied.
        return entry_for(region if value.nbytes else Region(file), value)

    entries = {name: entry(name, value) for name, value in tensors.items()}
    return with_saved_state(file.path, entries, metadata)


def with_saved_state(path: str, entries: dict[str, Entry], metadata: dict[str, str]) -> Checkpoint:
    """A checkpoint whose tree, if it has one, is in its metadata."""
    if state_json.METADATA_KEY not in metadata:
        return Checkpoint(path, entries, entries.keys(), metadata)
    document, aliases = state_json.parse(metadata[state_json.METADATA_KEY])
    entries = dict(entries)
    for alias, name in aliases.items():
        entries.setdefault(alias, _stored(entries, name))
    others = {key: text for key, text in metadata.items() if key != state_json.METADATA_KEY}
    build_tree = partial(_build_tree, path, document, entries)
    return Checkpoint(path, entries, entries.keys(), others, build_tree=build_tree)


def _build_tree(path: str, document: Any, entries: dict[str, Entry]) -> Tree:
    with errors_with_path(path):
        root, referenced = state_json.decode(document)
        in_state = {id(_stored(entries, name)) for name in referenced}
        if others := [f"{name!r:.200}" for name, e in entries.items() if id(e) not in in_state]:
            raise Refused(f"The saved state has no place for {first_few(others)}. Use load_tensors")
    return Tree(root, entries)


def _checked_sums(
    region: Region, read: Read, tensors: dict[str, Layout | Undecodable], metadata: dict[str, str]
) -> dict[str, checksums.ChunkSums]:
    """Take the checksums out of the metadata. If either key is damaged, the other shows it."""
    whole = dict(metadata)
    seal = metadata.pop(checksums.HEADER_KEY, None)
    if seal is None and checksums.CHUNKS_KEY not in metadata:
        return {}
    length = read(0, 8)
    header = length + read(8, int.from_bytes(length, "little"))
    if not checksums.is_sealed(header, seal) and not _is_reordered(region, tensors, whole):
        raise Damaged(
            "The header fails its checksum. If another tool changed the file, it must leave "
            f"{checksums.HEADER_KEY!r} and {checksums.CHUNKS_KEY!r} out of the metadata"
        )
    return checksums.take(metadata, {name: value.nbytes for name, value in tensors.items()})


def _is_reordered(
    region: Region, tensors: dict[str, Layout | Undecodable], metadata: dict[str, str]
) -> bool:
    """Whether the header is the saved one in another order, as safetensors' own writer gives."""
    try:
        names = parse_object(metadata[checksums.CHUNKS_KEY], "The list of checksums")
        infos = {name: entry_for(region, tensors[name]).info for name in names}
        ours = {key: metadata[key] for key in _SAVED_ORDER if key in metadata}
        order = safetensors.in_file_order({name: info.dtype for name, info in infos.items()})
        header = safetensors.build_header(
            ((n, infos[n].dtype, infos[n].shape) for n in order), ours
        )
    except (Damaged, KeyError, ValueError):
        return False
    return checksums.is_sealed(header, metadata.get(checksums.HEADER_KEY))


def _stored(entries: dict[str, Entry], name: str) -> Entry:
    if name not in entries or entries[name].problem:
        raise Damaged(f"The saved state names the tensor {name!r:.200}, which is not in the file")
    return entries[name]
