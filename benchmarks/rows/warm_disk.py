"""A new process loads GPT-2 from a disk tier that an earlier one filled, or from a local file."""

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.row import Row, Work
from benchmarks.rows import load
from benchmarks.rows.shared_disk import load_through_disk_tier
from benchmarks.targets import Within
from benchmarks.venue import Venue


def prepare(venue: Venue) -> None:
    fixtures.put_gpt2(venue)
    with clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / "disk-tier") as filesystem:
        filesystem.prefetch([venue.url(GPT2)])


row = Row(
    title="GPT-2 from the disk tier, in a later process",
    prepare=prepare,
    check=load.check,
    targets=[Within(1.5, ["tffs-local-file"])],
)

row.contender("tffs")(load_through_disk_tier)


@row.contender("tffs-local-file")
def with_a_local_file(venue: Venue) -> Work:
    import tffs

    tffs.load_tensors(venue.scratch / GPT2)  # Imports, and puts the file in the kernel's cache.
    return lambda: tffs.load_tensors(venue.scratch / GPT2)
