"""Regions that are members of a zip file."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial

from zlib_ng.zlib_ng import crc32

from tffs.checkpoints.formats.zips import LOCAL_HEADER, ZipMember
from tffs.checkpoints.tensors.batch import Checksum, ReadBatch, Region, allocate, view_of
from tffs.core.read import Piece, Snapshot
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.errors import Damaged, errors_with_path

_FETCH_BYTES = 4 << 20
_INFLATE_BYTES = 256 << 10

# To check a torch storage, a read takes along as many other bytes as it wants, or else this many.
_SPARE_BYTES = 1 << 20


class StoredMember(Region):
    """Only a member's own header says where its data starts.

    To save a round trip, the header and the data at its likely place are asked for together, and
    the data is read again if the guess was wrong.
    """

    def __init__(self, file: Snapshot, member: ZipMember, *, may_share: bool = False) -> None:
        super().__init__(file, member.likely_start, may_share=may_share)
        self.member = member
        self._is_confirmed = False
        if member.crc:  # torch can be told to write none.
            self.checked_whole = member.size, Checksum(crc32, partial(check_crc, member))

    def request(self, pieces: list[Piece], batch: ReadBatch) -> None:
        is_confirmed, start = self._is_confirmed, self.start
        wanted = batch.file_pieces[self.file]
        wanted += [(start + offset, view) for offset, view in pieces]
        if not is_confirmed:
            header = memoryview(bytearray(LOCAL_HEADER))
            wanted.append((self.member.header_offset, header))
            batch.checks.append(partial(self._confirm, header, start, pieces, batch))

    def _confirm(
        self, header: memoryview, guess: int, pieces: list[Piece], batch: ReadBatch
    ) -> None:
        with errors_with_path(self.file.path):
            self.start = self.member.start(bytes(header))
        self._is_confirmed = True
        if self.start != guess:
            StoredMember.request(self, pieces, batch)


class SplitStorage(StoredMember):
    """A torch storage of which tensors are parts. A batch that wants most of it checks its CRC."""

    checks_batches = True

    def __init__(self, file: Snapshot, member: ZipMember) -> None:
        super().__init__(file, member, may_share=True)
        self.checked_whole = member.size, None
        self._spare = _SPARE_BYTES

    def request(self, pieces: list[Piece], batch: ReadBatch) -> None:
        if pieces and _is_most(sum(len(view) for _, view in pieces), self.member, self._spare):
            in_order, gaps, end = [], [], 0
            last = self.member.size, memoryview(b"")
            for offset, view in [*sorted(pieces, key=lambda piece: piece[0]), last]:
                if end < offset:
                    gaps.append((end, view_of(allocate(offset - end))))
                    in_order.append(gaps[-1][1])
                in_order.append(view[max(end - offset, 0) :])
                end = max(end, offset + len(view))
            pieces = pieces + gaps
            batch.follow_ups.append(partial(self.check, in_order))
        super().request(pieces, batch)

    def check(self, parts: Sequence[memoryview]) -> None:
        running = 0
        for part in parts:
            running = crc32(part, running)
        with errors_with_path(self.file.path):
            check_crc(self.member, running)
        self._spare = 0  # Or else each of many small views would fetch all of it.


class DeflatedMember(Region):
    """A member that is inflated from its start for every read, straight into the pieces.

    `ZipFile.open` reads all members under one lock, so their requests cannot overlap: 64 members
    of 0.5 MB took 7 s against 0.8 s, at 25 ms a request. It is level only behind read-ahead,
    which fetches members that were not asked for.
    """

    is_seekable = False

    def __init__(self, file: Snapshot, member: ZipMember, *, may_share: bool = False) -> None:
        super().__init__(file, may_share=may_share)
        self.member = member
        self.checked_whole = member.size, None

    def request(self, pieces: list[Piece], batch: ReadBatch) -> None:
        if pieces:
            batch.follow_ups.append(partial(self._fill, pieces, batch.tasks, batch.progress))

    def _fill(self, pieces: list[Piece], tasks: TaskGroup, progress: Progress | None) -> None:
        end = max(offset + len(view) for offset, view in pieces)
        if self.may_share and _is_most(end, self.member):
            end = self.member.size
        waiting = sorted(pieces, key=lambda piece: piece[0], reverse=True)
        active: list[Piece] = []
        position = 0
        with errors_with_path(self.file.path):
            for inflated in self._inflate(tasks, end):
                data = memoryview(inflated)
                stop = position + len(data)
                while waiting and waiting[-1][0] < stop:
                    active.append(waiting.pop())
                for offset, view in active:
                    first, last = max(offset, position), min(offset + len(view), stop)
                    view[first - offset : last - offset] = data[first - position : last - position]
                    if progress is not None:
                        progress(last - first)
                active = [piece for piece in active if piece[0] + len(piece[1]) > stop]
                position = stop

    def _inflate(self, tasks: TaskGroup, end: int) -> Iterator[bytes]:
        """The first `end` bytes or more. If that is all of them, their size and CRC are checked."""
        member = self.member
        what = f"Member {member.name!r:.200}"
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        done = checksum = 0
        for chunk in self._stored_chunks(tasks, end):
            for start in range(0, len(chunk), _INFLATE_BYTES):
                data: bytes | memoryview = chunk[start : start + _INFLATE_BYTES]
                while not inflater.eof:
                    try:
                        inflated = inflater.decompress(data, min(end, _INFLATE_BYTES))
                    except zlib.error as error:
                        raise Damaged(f"{what} cannot be inflated: {error}") from None
                    if not inflated:
                        break
                    done += len(inflated)
                    if done > member.size:
                        raise Damaged(f"A zip bomb: {what} inflates past its stated size")
                    checksum = crc32(inflated, checksum)
                    yield inflated
                    if end <= done and end < member.size:
                        return
                    data = inflater.unconsumed_tail
        if done < member.size:
            raise Damaged(f"{what} is truncated: it inflates to {done} of {member.size} bytes")
        check_crc(member, checksum)

    def _stored_chunks(self, tasks: TaskGroup, end: int) -> Iterator[memoryview]:
        member = self.member
        stored = StoredMember(self.file, member)

        def fetch(span: tuple[int, int]) -> memoryview:
            memory, batch = allocate(span[1] - span[0]), ReadBatch(tasks)
            batch.want(stored, span[0], memory)
            batch.run()
            return view_of(memory)

        first = min(end + 1024, _FETCH_BYTES, member.stored_size)  # Enough for a header alone.
        yield fetch((0, first))
        starts = range(first, member.stored_size, _FETCH_BYTES)
        spans = ((start, min(start + _FETCH_BYTES, member.stored_size)) for start in starts)
        yield from tasks.map(fetch, spans, ahead=2)


def region_of(file: Snapshot, member: ZipMember, *, may_share: bool = False) -> Region:
    kind = DeflatedMember if member.is_deflated else StoredMember
    return kind(file, member, may_share=may_share)


def read_starts(tasks: TaskGroup, wanted: Sequence[tuple[Region, int]]) -> list[bytes]:
    """The first so many bytes of each region, all at once."""
    batch = ReadBatch(tasks)
    buffers = [allocate(length) for _, length in wanted]
    for (region, _), memory in zip(wanted, buffers, strict=True):
        batch.want(region, 0, memory)
    batch.run()
    return [memory.tobytes() for memory in buffers]


def check_crc(member: ZipMember, actual: int) -> None:
    if actual != member.crc:
        raise Damaged(f"Member {member.name!r:.200} fails its CRC check")


def _is_most(wanted: int, member: ZipMember, spare: int = _SPARE_BYTES) -> bool:
    return member.size - wanted <= max(wanted, spare)
