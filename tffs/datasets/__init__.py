"""Datasets for training loops. None needs torch. docs/datasets.md says which to pick.

A Loader's epoch runs down the folders: `loader` asks `order` for a plan, and `sources` for the
plan's samples, which `index` locates, `files` reads and `formats` parses. `streams` reads files
from start to end with no index, and `writers` makes them.
"""

from tffs.datasets.formats.example import parse_example
from tffs.datasets.loader.loader import Loader
from tffs.datasets.sources.indexed import IndexedDataset
from tffs.datasets.sources.mixture import Mixture
from tffs.datasets.sources.tokens import TokenDataset
from tffs.datasets.sources.whole_files import FileDataset
from tffs.datasets.streams.datasets import LineDataset, TarDataset, TFRecordDataset
from tffs.datasets.writers.tar import TarWriter
from tffs.datasets.writers.tfrecord import TFRecordWriter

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
