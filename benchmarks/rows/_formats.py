"""GPT-2's weights as torch and TensorFlow themselves save them."""

import multiprocessing
from pathlib import Path

from benchmarks.fixtures import GPT2
from benchmarks.venue import Venue

TORCH = "gpt2/pytorch_model.bin"
TENSORFLOW = "gpt2/tf/ckpt"
FILES = [TORCH, f"{TENSORFLOW}.index", f"{TENSORFLOW}.data-00000-of-00001"]


def convert(venue: Venue) -> None:
    """Writes FILES in the scratch directory, from a process that takes the frameworks with it."""
    if not (venue.scratch / FILES[-1]).exists():
        process = multiprocessing.get_context("spawn").Process(target=_save, args=(venue.scratch,))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError("Could not save GPT-2 with torch and TensorFlow")


def _save(scratch: Path) -> None:
    import tensorflow as tf
    import torch
    from safetensors.numpy import load_file

    arrays = load_file(scratch / GPT2)
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, scratch / TORCH)
    tf.raw_ops.SaveV2(
        prefix=str(scratch / TENSORFLOW),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=list(arrays.values()),
    )
