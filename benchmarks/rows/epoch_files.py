"""A DataLoader with two workers over small files. No contender's listing is timed."""

import functools
from operator import itemgetter
from typing import Any

from benchmarks import clients
from benchmarks.row import Row, Work
from benchmarks.rows import _epochs, small_files
from benchmarks.rows.small_files import NAMES
from benchmarks.targets import Faster
from benchmarks.venue import Venue

row = Row(
    title="An epoch over 2,000 files of 32 KiB, with two workers",
    prepare=small_files.row.prepare,
    check=lambda result, venue: (
        result == sorted(_epochs.checksums(map(small_files.content, NAMES)))
    ),
    targets=[Faster(3, ["s3fs"]), *_epochs.NO_REQUEST_LATER],
)


def tffs_dataset(venue: Venue, filesystem: Any) -> Any:
    from tffs.datasets import FileDataset

    return FileDataset(venue.url("small/*.bin"), fs=filesystem)


_epochs.add_tffs(row, tffs_dataset, itemgetter(1))


class S3fsFiles:
    """Each worker makes its own client, since s3fs's event loop does not survive a fork."""

    def __init__(self, venue: Venue) -> None:
        import s3fs  # noqa: F401 (before the fork, so that no worker pays for it)

        self.venue = venue
        self.paths = [venue.path(name) for name in NAMES]

    @functools.cached_property
    def filesystem(self) -> Any:
        # With no parallel parts to plan, it need not ask for each file's size first.
        return clients.s3fs_filesystem(self.venue, max_concurrency=1)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.filesystem.cat_file(self.paths[index])


class S3fsBatches(S3fsFiles):
    def __getitems__(self, indices: list[int]) -> Any:
        return self.filesystem.cat([self.paths[index] for index in indices]).values()


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    return _epochs.epoch(S3fsFiles(venue), bytes)


@row.contender("s3fs-batched")
def with_s3fs_a_batch_at_once(venue: Venue) -> Work:
    return _epochs.epoch(S3fsBatches(venue), bytes)
