"""Datasets for training loops. None needs torch. docs/datasets.md says which to pick."""

from tffs.datasets.files import FileDataset
from tffs.datasets.formats.example import parse_example
from tffs.datasets.indexed import IndexedDataset
from tffs.datasets.kinds import LineDataset, TarDataset, TFRecordDataset
from tffs.datasets.loader import Loader
from tffs.datasets.mixture import Mixture
from tffs.datasets.tar_writer import TarWriter
from tffs.datasets.tokens import TokenDataset
from tffs.datasets.writer import TFRecordWriter

__all__ = [
    "FileDataset",
    "IndexedDataset",
    "LineDataset",
    "Loader",
    "Mixture",
    "TFRecordDataset",
    "TFRecordWriter",
    "TarDataset",
    "TarWriter",
    "TokenDataset",
    "parse_example",
]
