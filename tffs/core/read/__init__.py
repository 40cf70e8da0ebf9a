"""Reading: from a path to a snapshot of one version, and from a snapshot to bytes."""

from tffs.core.read.disk_tier import DiskTier
from tffs.core.read.guessing import Guess, Guesses
from tffs.core.read.local import LocalSnapshot, NotRegularFile
from tffs.core.read.many import read_many
from tffs.core.read.memory_tier import MemoryTier
from tffs.core.read.pinning import Snapshots, restart_on_change
from tffs.core.read.pipeline import Fetched, Pipeline
from tffs.core.read.planner import Piece
from tffs.core.read.prefetching import Prefetcher
from tffs.core.read.ranges import read_bytes, read_into, read_ranges
from tffs.core.read.readahead import ReadAhead, SequentialReaders
from tffs.core.read.reader import LocalReader, Reader, RemoteReader, open_reader, reader_of
from tffs.core.read.remote import RemoteSnapshot
from tffs.core.read.snapshot import Snapshot
from tffs.core.read.tiers import (
    Allocate,
    BlocksOfPieces,
    CacheTier,
    Deliver,
    LowerTier,
    RemoteFile,
    StoreTier,
    Tier,
    size_of,
    streaming,
)
