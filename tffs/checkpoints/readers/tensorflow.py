"""Opens TensorFlow checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tffs.checkpoints.formats.tensorflow import tensor_bundle
from tffs.checkpoints.formats.tensorflow.tensor_bundle import DTYPES, BundleEntry
from tffs.checkpoints.locations import sibling
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.files import OpenFiles, read_whole
from tffs.checkpoints.tensors.batch import Checksum, ReadBatch, Region, allocate
from tffs.checkpoints.tensors.chunked import ChunkedTensor
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, TensorInfo, UnreadableTensor
from tffs.checkpoints.tensors.strided import Finish
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.errors import CorruptFileError, path_error
from tffs.formats.arrays import Array, Layout, Read, Undecodable, dtype_named
from tffs.formats.crc import crc32c
from tffs.formats.errors import Refused, errors_with_path
from tffs.formats.urls import base_name


@dataclass(frozen=True, slots=True, eq=False)
class _StringTensor(Entry):
    name: str
    record: BundleEntry
    region: Region
    swapped: bool
    has_checksum = True

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("string", self.record.shape, self.record.size)

    def plan(self, batch: ReadBatch) -> Finish:
        memory = allocate(self.record.size)
        batch.want(self.region, self.record.offset, memory)

        def finish() -> Array:
            with errors_with_path(self.region.file.path):
                return tensor_bundle.decode_strings(
                    self.name, self.record, memory.tobytes(), swapped=self.swapped
                )

        return finish


def open_bundle(
    files: OpenFiles, location: Location, file: Snapshot, read: Read, names: Sequence[str] | None
) -> Checkpoint:
    """With `names`, only their shards are opened, and only they can be looked up."""
    index = tensor_bundle.parse_index(read_whole(file, read, tensor_bundle.MAX_INDEX))
    if not base_name(location.path).endswith(".index"):
        raise Refused("A TensorFlow index must be named <prefix>.index, to lead to its data")
    prefix = base_name(location.path).removesuffix(".index")
    records = index.records
    wanted = (
        records if names is None else {name: records[name] for name in names if name in records}
    )
    ends: dict[int, int] = {}
    for record in wanted.values():
        for part in [part for _, part in record.parts] if record.slices else [record]:
            ends[part.shard] = max(ends.get(part.shard, 0), part.offset + part.size)

    def open_shard(number: int) -> Snapshot:
        name = f"{prefix}.data-{number:05d}-of-{index.shard_count:05d}"
        shard = files.open_named(sibling(location, name), file.path, head=False)
        if shard.stat.size < ends[number]:
            cause = f"The shard is truncated: it needs {ends[number]} bytes, not {shard.stat.size}"
            raise path_error(CorruptFileError, shard.path, cause)
        return shard

    shards = files.open_each(location, open_shard, ends)

    def entry(name: str, record: BundleEntry) -> Entry:
        if problem := _problem(record):
            return UnreadableTensor(Undecodable(record.dtype, record.shape, record.size, problem))
        if record.slices:
            chunks = [(box, entry(name, part)) for box, part in record.parts]
            nbytes = sum(part.size for _, part in record.parts)
            return ChunkedTensor(TensorInfo(record.dtype, record.shape, nbytes), lambda _: chunks)
        region = Region(shards[record.shard])
        if record.dtype == "string":
            return _StringTensor(name, record, region, index.swapped)
        dtype = dtype_named(record.dtype)
        layout = Layout.packed(dtype, record.shape, record.offset, swapped=index.swapped)
        check = partial(tensor_bundle.check_crc, name, record.crc)
        return StoredTensor(region, layout, Checksum(crc32c, check))

    entries = {name: entry(name, record) for name, record in wanted.items()}
    return Checkpoint(file.path, entries, records.keys())


def _problem(record: BundleEntry) -> str | None:
    if record.dtype not in DTYPES and record.dtype != "string":
        return f"only TensorFlow can decode a {record.dtype}"
    if record.lacks_slices:
        return "some of its slices are not in this checkpoint"
    return None
