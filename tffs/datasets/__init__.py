"""Datasets for training loops. None needs torch, and each goes straight into a DataLoader."""

from tffs.datasets.files import FileDataset
from tffs.datasets.kinds import LineDataset, TarDataset, TFRecordDataset
from tffs.datasets.tar_writer import TarWriter
from tffs.datasets.writer import TFRecordWriter
from tffs.formats.example import parse_example

__all__ = [
    "FileDataset",
    "LineDataset",
    "TFRecordDataset",
    "TFRecordWriter",
    "TarDataset",
    "TarWriter",
    "parse_example",
]
