"""The disk tier: blocks and local copies that all of a user's processes share, with no daemon.

Its folder (roots.py) holds:

    <hex digit>/<key>.block   an entry: up to eight neighbouring blocks (entries.py)
    index.sqlite              sizes and the order of eviction, rebuilt if it is lost (index.py)
    recent                    the version last seen of some large files, as a hint (recent.py)
    locks, copy-locks         record locks and heartbeats (locks.py, heartbeats.py)
    holds-<number>            record locks of the copies that are in use (holds.py)
    files, copies, unsynced   local copies (copy_files.py)
"""

from tffs.cache.disk.entries import Entries
from tffs.cache.disk.tier import DiskCache

__all__ = ["DiskCache", "Entries"]
