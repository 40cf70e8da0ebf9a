"""Every scheme that has no plugin of its own, through fsspec.

`plugin` hands each path to a backend: `cloud` for Azure and GCS, which alone can be written to,
`web` for HTTP, and `generic` for the rest. Each module says what its store cannot do.
"""

from tffs_fsspec.plugin import FsspecPlugin

__all__ = ["FsspecPlugin"]
