"""Opens .npy and .npz files."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from zlib_ng.zlib_ng import crc32

from tffs.checkpoints.formats.torch.pickled_numpy import object_array
from tffs.checkpoints.formats.torch.torch_save import MAX_PICKLE
from tffs.checkpoints.formats.zips import ZipMember
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.tensors.batch import Checksum, ReadBatch, Region
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, TensorInfo, UnreadableTensor
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats import npy
from tffs.formats.arrays import Array, Layout, Read, Undecodable, dtype_named
from tffs.formats.errors import Damaged, Refused, errors_with_path

_USUAL_HEADER = 128


@dataclass(frozen=True, slots=True, eq=False)
class _ObjectArray(Entry):
    """NumPy stores an array of objects as a pickle. No code from it runs."""

    pickle: StoredTensor
    info: TensorInfo = field()

    @property
    def has_checksum(self) -> bool:
        return self.pickle.region.checked_whole is not None

    def plan(self, batch: ReadBatch) -> Finish:
        read = self.pickle.plan(batch)

        def finish() -> Array:
            with errors_with_path(self.pickle.region.file.path):
                return object_array(read().tobytes(), self.info.shape)

        return finish


def open_npy(file: Snapshot, read: Read) -> Checkpoint:
    head = read(0, max(npy.data_offset(read(0, 12)), 12))
    array = npy.parse(head, file.stat.size)
    end = array.offset + array.nbytes if isinstance(array, Layout) else file.stat.size
    if end < file.stat.size and read(end, len(npy.MAGIC)) == npy.MAGIC:
        raise Refused(
            "This is several .npy files in one, as repeated saves to an open file make. "
            "Call numpy.load on the result of tffs.open once for each"
        )
    entries = {"": _entry(Region(file), array, head, None)}
    return Checkpoint(file.path, entries, entries.keys())


def open_npz(tasks: TaskGroup, file: Snapshot, members: dict[str, ZipMember]) -> Checkpoint:
    arrays = {name[:-4]: member for name, member in members.items() if name.endswith(".npy")}
    if members and not arrays:
        raise Refused("This zip file is neither from torch.save nor an .npz")
    entries = _NpzEntries(tasks, file, arrays)
    return Checkpoint(file.path, entries, arrays.keys(), read_headers=entries.read)


class _NpzEntries(Mapping[str, Entry]):
    """Each array has a header of its own, which is read when the array is first asked for."""

    def __init__(self, tasks: TaskGroup, file: Snapshot, members: dict[str, ZipMember]) -> None:
        self._tasks = tasks
        self._file = file
        self._members = members
        self._known: dict[str, Entry] = {}

    def __getitem__(self, name: str) -> Entry:
        if name not in self._known:
            # Reading ever more headers saves a round trip for each, if all are asked for in turn.
            unknown = (other for other in self._members if other not in self._known)
            self.read([name, *itertools.islice(unknown, len(self._known))])
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def read(self, names: Iterable[str]) -> None:
        new = {name: self._members[name] for name in names if name not in self._known}
        regions = {name: region_of(self._file, member) for name, member in new.items()}

        def read_heads(lengths: dict[str, int]) -> dict[str, bytes]:
            wanted = [(regions[name], min(n, new[name].size)) for name, n in lengths.items()]
            return dict(zip(lengths, read_starts(self._tasks, wanted), strict=True))

        with errors_with_path(self._file.path):
            heads = read_heads(dict.fromkeys(new, _USUAL_HEADER))
            lengths = {name: npy.data_offset(head) for name, head in heads.items()}
            heads |= read_heads({name: n for name, n in lengths.items() if n > _USUAL_HEADER})
            for name, member in new.items():
                self._known[name] = _member_entry(regions[name], member, heads[name])


def _member_entry(region: Region, member: ZipMember, head: bytes) -> Entry:
    array = npy.parse(head, member.size)
    if isinstance(array, Layout) and array.offset + array.nbytes != member.size:
        raise Damaged(f"Member {member.name!r:.200} is larger than its array")
    checksum = Checksum(crc32, partial(check_crc, member), crc32(head[: npy.data_offset(head)]))
    return _entry(
        region, array, head, None if member.is_deflated else checksum
    )  # It checks itself.


def _entry(
    region: Region, array: Layout | Undecodable, head: bytes, checksum: Checksum | None
) -> Entry:
    if isinstance(array, Layout):
        return StoredTensor(region, array, checksum)
    if array.dtype != "object" or array.nbytes > MAX_PICKLE:
        return UnreadableTensor(array)
    layout = Layout.packed(dtype_named("uint8"), (array.nbytes,), npy.data_offset(head))
    info = TensorInfo(array.dtype, array.shape, array.nbytes)
    return _ObjectArray(StoredTensor(region, layout, checksum), info)
