"""Local files: paths with no scheme, and file://."""

from tffs_local.plugin import LocalPlugin

__all__ = ["LocalPlugin"]
