"""Opens a file that stores only what changed since the earlier steps of its run."""

from collections.abc import Mapping
from functools import partial

from tffs.checkpoints.formats import safetensors
from tffs.checkpoints.formats.native import checksums, delta
from tffs.checkpoints.formats.native.delta import DeltaHeader, DeltaTensor, EarlierFile
from tffs.checkpoints.locations import named_by
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.files import OpenFiles, header_reader
from tffs.checkpoints.readers.safetensors import with_saved_state
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, dtype_name
from tffs.checkpoints.tensors.patched_file import PatchedFile, PatchedRegion, StoredPart
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.formats.arrays import Layout, Read, dtype_named
from tffs.formats.errors import errors_with_path


def open_delta(files: OpenFiles, beside: Location, file: Snapshot, read: Read) -> Checkpoint:
    """`beside` is a file in the run's directory."""
    header, start = delta.parse(read, file.stat.size)
    metadata = dict(header.metadata)
    sums = checksums.take(metadata, {name: each.nbytes for name, each in header.tensors.items()})
    open_earlier = partial(_open_earlier, files, beside, file.path)
    whole = PatchedFile(files.tasks, file, header, _parts(file, header, start), open_earlier)

    def entry(name: str, tensor: DeltaTensor) -> Entry:
        dtype, shape = dtype_named(tensor.dtype), tensor.shape
        place = Layout.packed(dtype, shape, whole.offsets[name])
        return StoredTensor(
            PatchedRegion(whole, name, place, sums[name]), Layout.packed(dtype, shape)
        )

    entries = {name: entry(name, tensor) for name, tensor in header.tensors.items()}
    return with_saved_state(file.path, entries, metadata)


def _open_earlier(
    files: OpenFiles, beside: Location, path: str, earlier: EarlierFile
) -> Mapping[str, StoredPart]:
    file = files.open_named(named_by(beside, earlier.name), path)
    read = header_reader(file)
    with errors_with_path(file.path):
        if read(0, len(delta.MAGIC)) == delta.MAGIC:
            return _parts(file, *delta.parse(read, file.stat.size))
        return {
            name: StoredPart(file, each.offset, DeltaTensor(dtype_name(each.dtype), each.shape))
            for name, each in safetensors.parse(read, file.stat.size)[0].items()
            if isinstance(each, Layout)
        }


def _parts(file: Snapshot, header: DeltaHeader, offset: int) -> dict[str, StoredPart]:
    parts = {}
    for name, tensor in header.tensors.items():
        parts[name] = StoredPart(file, offset, tensor)
        offset += tensor.stored_bytes
    return parts
