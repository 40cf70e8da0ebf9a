"""Opens .npy and .npz files."""

import zlib
from collections.abc import Iterable
from functools import partial

from tffs.checkpoints.formats.zips import Member
from tffs.checkpoints.readers.checkpoint import Archive, bytes_left_out, names_left_out
from tffs.checkpoints.tensors.batch import Checksum, Region
from tffs.checkpoints.tensors.entries import Entry, Stored, Unreadable, entry_for
from tffs.checkpoints.tensors.zip_regions import check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats import npy
from tffs.formats.arrays import Layout, Read
from tffs.formats.errors import Damaged, Refused, errors_with_path

_USUAL_HEADER = 128


def open_npy(file: Snapshot, read: Read) -> Archive:
    head = read(0, max(npy.data_offset(read(0, 12)), 12))
    size = file.stat.size
    array = npy.parse(head, size)
    spare = size - array.offset - array.nbytes if isinstance(array, Layout) else 0
    entries = {"": entry_for(Region(file), array)}
    return Archive(file.path, entries, left_out=bytes_left_out(spare, file.path))


class Npz(Archive):
    """Each array has a header of its own, which is read when the array is first named."""

    def __init__(
        self, tasks: TaskGroup, file: Snapshot, members: dict[str, Member], used: range
    ) -> None:
        others = (name for name in members if not name.endswith(".npy"))
        left_out = names_left_out(others, file.path, "only .npy members are read")
        left_out += bytes_left_out(file.stat.size - len(used), file.path)
        super().__init__(file.path, {}, left_out=left_out)
        self._tasks = tasks
        self._file = file
        self._members = {
            name.removesuffix(".npy"): member
            for name, member in members.items()
            if name.endswith(".npy")
        }
        if members and not self._members:
            raise Refused("This zip file is neither from torch.save nor an .npz")
        self.names = self._members.keys()

    def look_up(self, names: Iterable[str]) -> dict[str, Entry]:
        names = list(names)
        new = {name: self._members[name] for name in names if name not in self.known}
        regions = {name: region_of(self._file, member) for name, member in new.items()}

        def read_heads(lengths: dict[str, int]) -> dict[str, bytes]:
            wanted = [(regions[name], min(n, new[name].size)) for name, n in lengths.items()]
            return dict(zip(lengths, read_starts(self._tasks, wanted), strict=True))

        with errors_with_path(self.path):
            heads = read_heads(dict.fromkeys(new, _USUAL_HEADER))
            lengths = {name: npy.data_offset(head) for name, head in heads.items()}
            heads |= read_heads({name: n for name, n in lengths.items() if n > _USUAL_HEADER})
            for name, member in new.items():
                self.known[name] = _entry(regions[name], member, heads[name])
        return super().look_up(names)


def _entry(region: Region, member: Member, head: bytes) -> Entry:
    layout = npy.parse(head, member.size)
    if not isinstance(layout, Layout):
        return Unreadable(layout)
    if layout.offset + layout.nbytes != member.size:
        raise Damaged(f"Member {member.name!r:.200} is larger than its array")
    if member.is_deflated:  # Inflating checks the CRC.
        return Stored(region, layout)
    header_crc = zlib.crc32(head[: layout.offset])
    return Stored(region, layout, Checksum(zlib.crc32, partial(check_crc, member), header_crc))
