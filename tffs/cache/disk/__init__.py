"""The disk tier: blocks and local copies that all of a user's processes share, with no daemon."""

from tffs.cache.disk.entries import Entries
from tffs.cache.disk.tier import DiskCache

__all__ = ["DiskCache", "Entries"]
