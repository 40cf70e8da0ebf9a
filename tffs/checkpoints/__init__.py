"""Tensors and training state."""

from tffs.checkpoints.api.load import load_checkpoint, load_tensors, open_tensors
from tffs.checkpoints.api.save import save_checkpoint, save_tensors
from tffs.checkpoints.api.verify import verify
from tffs.checkpoints.manager.manager import CheckpointManager
from tffs.checkpoints.state.per_rank import PerRank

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
