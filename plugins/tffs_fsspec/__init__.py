"""Every scheme that has no plugin of its own, through fsspec. Only GCS and Azure are writable."""

from tffs_fsspec.plugin import FsspecPlugin

__all__ = ["FsspecPlugin"]
