"""A second sync of 2,000 files, with nothing changed, beside `tffs ls -r` of the same objects."""

from benchmarks import clients
from benchmarks.row import Contender, Row, Work
from benchmarks.rows import _sync, small_files
from benchmarks.targets import AtMost, Within
from benchmarks.venue import Venue


def prepare(venue: Venue) -> None:
    _sync.put_small_files(venue)
    _sync.command("tffs", venue, venue.scratch / _sync.ORIGINAL, venue.url(_sync.ORIGINAL))()


def check(result: object, venue: Venue) -> bool:
    listed = clients.obstore_store(venue.direct()).list(venue.key(_sync.ORIGINAL)).collect()
    return [item["path"] for item in listed] == list(map(venue.key, small_files.NAMES))


row = Row(
    title="Syncing 2,000 files that have not changed",
    prepare=prepare,
    check=check,
    targets=[Within(1.2, ["tffs-ls"]), AtMost("requests", 2, "one request a page of the listing")],
    link_targets={"tls": [Within(1.2, ["tffs-ls"])]},
)


def syncing(program: str) -> Contender:
    original = _sync.ORIGINAL
    return lambda venue: _sync.command(
        program, venue, venue.scratch / original, venue.url(original)
    )


for name in ("tffs", *_sync.PEERS):
    row.contender(name)(syncing(name))


@row.contender("tffs-ls")
def listing(venue: Venue) -> Work:
    _sync.run([_sync.tffs_program(), "--help"])()
    return _sync.run([_sync.tffs_program(), "ls", "-r", venue.url(_sync.ORIGINAL)])
