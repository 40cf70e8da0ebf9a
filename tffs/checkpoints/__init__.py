"""Tensors and training state."""

from tffs.checkpoints.reading import load_checkpoint, load_tensors, open_tensors

__all__ = ["load_checkpoint", "load_tensors", "open_tensors"]
