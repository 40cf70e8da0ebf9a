"""Read-only access to every scheme that has no plugin of its own, through fsspec."""

from tffs_fsspec.plugin import FsspecPlugin

__all__ = ["FsspecPlugin"]
