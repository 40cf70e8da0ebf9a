"""A cold `cached_path` of GPT-2, beside a load of it into memory."""

import os
import shutil
from pathlib import Path
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.row import Row, Work
from benchmarks.rows import load, warm_disk
from benchmarks.targets import Within
from benchmarks.venue import Venue


def check(result: Any, venue: Venue) -> bool:
    return load.check([Path(result).read_bytes()] if isinstance(result, str) else result, venue)


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    warm_disk.make_folder_on_disk(venue)


row = Row(
    title="A local copy of GPT-2 (548 MB), from an empty cache",
    prepare=prepare,
    check=check,
    targets=[Within(1.2, ["tffs-bulk-load"])],
)


@row.contender("tffs")
def with_cached_path(venue: Venue) -> Work:
    shutil.rmtree(venue.scratch / warm_disk.TIER, ignore_errors=True)
    os.sync()
    filesystem = clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / warm_disk.TIER)
    filesystem.cached_path(venue.url(clients.WARM_UP))
    return lambda: filesystem.cached_path(venue.url(GPT2))


@row.contender("tffs-bulk-load")
def with_a_bulk_load(venue: Venue) -> Work:
    os.sync()
    return load.with_tffs(venue)
