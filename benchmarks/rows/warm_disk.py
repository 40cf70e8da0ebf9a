"""A new process loads GPT-2 from a disk tier that an earlier one filled, or from a local file."""

import atexit
import os
import shutil
import tempfile

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.row import Row, Work
from benchmarks.rows import load
from benchmarks.rows.shared_disk import load_through_disk_tier
from benchmarks.targets import Within
from benchmarks.venue import Venue

# The tier and the file share one filesystem, since the kernel reads some faster than others.
ON_DISK = "on-disk"
TIER = f"{ON_DISK}/tier"
LOCAL_FILE = f"{ON_DISK}/model.safetensors"


def make_folder_on_disk(venue: Venue) -> None:
    folder = tempfile.mkdtemp(prefix="tffs-bench-")
    atexit.register(shutil.rmtree, folder)
    (venue.scratch / ON_DISK).symlink_to(folder)


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    make_folder_on_disk(venue)
    shutil.copyfile(venue.scratch / GPT2, venue.scratch / LOCAL_FILE)
    with clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / TIER) as filesystem:
        filesystem.prefetch([venue.url(GPT2)])
    os.sync()  # Or the kernel would write them out during a run.


row = Row(
    title="GPT-2 from the disk tier, in a later process",
    prepare=prepare,
    check=load.check,
    targets=[Within(1.5, ["tffs-local-file"])],
)


@row.contender("tffs")
def with_the_disk_tier(venue: Venue) -> Work:
    return load_through_disk_tier(venue, TIER)


@row.contender("tffs-local-file")
def with_a_local_file(venue: Venue) -> Work:
    import tffs

    tffs.load_tensors(venue.scratch / LOCAL_FILE)  # Imports NumPy and the format.
    return lambda: tffs.load_tensors(venue.scratch / LOCAL_FILE)
