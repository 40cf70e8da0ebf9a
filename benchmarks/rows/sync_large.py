"""`tffs sync`, s5cmd and rclone on a directory with one large file."""

from benchmarks import fixtures
from benchmarks.rows import _sync, write
from benchmarks.venue import Venue

NAME = f"{_sync.ORIGINAL}/large.bin"


def prepare(venue: Venue) -> None:
    (venue.scratch / _sync.ORIGINAL).mkdir()
    fixtures.write_random_file(venue, NAME, write.FILE_BYTES)
    fixtures.put_file(venue, NAME)


row = _sync.copying_row("Syncing one file of 512 MiB", prepare)
