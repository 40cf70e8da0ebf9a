"""Tensors and training state."""

from tffs.checkpoints.formats.per_rank import PerRank
from tffs.checkpoints.manager import CheckpointManager
from tffs.checkpoints.reading import load_checkpoint, load_tensors, open_tensors
from tffs.checkpoints.verifying import verify
from tffs.checkpoints.writing import save_checkpoint, save_tensors

__all__ = [
    "CheckpointManager",
    "PerRank",
    "load_checkpoint",
    "load_tensors",
    "open_tensors",
    "save_checkpoint",
    "save_tensors",
    "verify",
]
