"""Opens .npy and .npz files."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from tffs.checkpoints.formats.zips import ZipMember
from tffs.checkpoints.messages import bytes_left_out, names_left_out
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.tensors.batch import Checksum, Region
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, UnreadableTensor, entry_for
from tffs.checkpoints.tensors.zip_regions import check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats import npy
from tffs.formats.arrays import Layout, Read
from tffs.formats.errors import Damaged, Refused, errors_with_path

_USUAL_HEADER = 128


def open_npy(file: Snapshot, read: Read) -> Checkpoint:
    head = read(0, max(npy.data_offset(read(0, 12)), 12))
    size = file.stat.size
    array = npy.parse(head, size)
    spare = size - array.offset - array.nbytes if isinstance(array, Layout) else 0
    entries = {"": entry_for(Region(file), array)}
    return Checkpoint(file.path, entries, entries.keys(), bytes_left_out(spare, file.path))


def open_npz(
    tasks: TaskGroup, file: Snapshot, members: dict[str, ZipMember], used: range
) -> Checkpoint:
    arrays = {name[:-4]: member for name, member in members.items() if name.endswith(".npy")}
    if members and not arrays:
        raise Refused("This zip file is neither from torch.save nor an .npz")
    others = (name for name in members if not name.endswith(".npy"))
    left_out = names_left_out(others, file.path, "only .npy members are read")
    left_out += bytes_left_out(file.stat.size - len(used), file.path)
    entries = _NpzEntries(tasks, file, arrays)
    return Checkpoint(file.path, entries, arrays.keys(), left_out, read_headers=entries.read)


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
                self._known[name] = _entry(regions[name], member, heads[name])


def _entry(region: Region, member: ZipMember, head: bytes) -> Entry:
    layout = npy.parse(head, member.size)
    if not isinstance(layout, Layout):
        return UnreadableTensor(layout)
    if layout.offset + layout.nbytes != member.size:
        raise Damaged(f"Member {member.name!r:.200} is larger than its array")
    if member.is_deflated:  # Inflating checks the CRC.
        return StoredTensor(region, layout)
    header_crc = zlib.crc32(head[: layout.offset])
    return StoredTensor(
        region, layout, Checksum(zlib.crc32, partial(check_crc, member), header_crc)
    )
