"""tffs as an fsspec filesystem, for pandas, pyarrow, zarr, Dask and others. See docs/fsspec.md."""

from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.s3 import register_fsspec

__all__ = ["TffsFileSystem", "register_fsspec"]
