"""Reading a file from start to end, for rows that must not keep what they read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.fixtures import equals_file
from benchmarks.row import Work
from benchmarks.venue import Venue

# A prime, so that the sampled bytes do not line up with any block size.
_SAMPLE_STRIDE = 16_381


@dataclass(frozen=True)
class Scan:
    open_file: Callable[[], Any]
    piece_bytes: int
    fingerprints: list[tuple[int, bytes]]

    def is_right(self, venue: Venue, name: str) -> bool:
        """Checks samples of every timed piece, then every byte of a second, untimed scan.

        Keeping the timed pieces would swamp the memory figure, and hashing them the time.
        """
        original = _pieces(lambda: (venue.scratch / name).open("rb"), self.piece_bytes)
        if self.fingerprints != list(map(_fingerprint, original)):
            return False
        return equals_file(_pieces(self.open_file, self.piece_bytes), venue, name)


def scan(open_file: Callable[[], Any], piece_bytes: int) -> Work:
    """The work of opening a file, reading it in pieces and closing it. Its result is a Scan."""

    def work() -> Scan:
        fingerprints = list(map(_fingerprint, _pieces(open_file, piece_bytes)))
        return Scan(open_file, piece_bytes, fingerprints)

    return work


def _pieces(open_file: Callable[[], Any], piece_bytes: int) -> Iterator[bytes]:
    file = open_file()
    while piece := file.read(piece_bytes):
        yield piece
    file.close()


def _fingerprint(piece: bytes) -> tuple[int, bytes]:
    return len(piece), memoryview(piece)[::_SAMPLE_STRIDE].tobytes()
