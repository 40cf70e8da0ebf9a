"""tffs as an fsspec filesystem, for pandas, pyarrow, zarr, Dask and others. See docs/fsspec.md.

The two filesystem classes turn fsspec's names and arguments into Locations. The folders beside
them hold the plain functions that do the work.
"""

from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.s3_filesystem import register_fsspec

__all__ = ["TffsFileSystem", "register_fsspec"]
