"""Tells tensor formats apart by their bytes, and names the things often found in their place."""

from enum import Enum, auto

from tffs.formats import sorted_table
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged, Refused
from tffs.formats.safetensors import MAX_HEADER

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_OTHER_FORMATS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


class Format(Enum):
    SAFETENSORS = auto()
    SHARD_INDEX = auto()
    ZIP = auto()
    TORCH_LEGACY = auto()
    NPY = auto()
    TF_INDEX = auto()
    TF_STATE = auto()


def detect(read: Read, size: int, *, otherwise: Format | None = None) -> Format:
    """`otherwise` is what the name suggests, whose parser can best say what is wrong."""
    head = read(0, 256)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    header_length = int.from_bytes(head[:8], "little")
    opens_json = head[8:].lstrip().startswith(b"{")
    if opens_json and header_length <= MAX_HEADER:
        return Format.SAFETENSORS
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return Format.ZIP
    if head.startswith(b"\x93NUMPY"):
        return Format.NPY
    if _TORCH_MAGIC in head[:32] or head.startswith(b"L119547037146038801333356L"):
        return Format.TORCH_LEGACY
    if text.startswith(b"{") and b"\0" not in head:
        return Format.SHARD_INDEX
    if text.startswith((b"model_checkpoint_path", b"all_model_checkpoint_")):
        return Format.TF_STATE
    if text.startswith(b"version https://git-lfs"):
        raise Damaged("This is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`")
    if text.lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<error")):
        raise Damaged("This is an HTML or XML page, not tensors. A download may have failed")
    if size >= 48 and read(size - 8, 8) == sorted_table.MAGIC:
        return Format.TF_INDEX
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise Refused(f"This is {name}, which tffs does not read as tensors")
    if read(257, 5) == b"ustar":
        raise Refused("This is a tar file, which tffs does not read as tensors")
    if otherwise is not None:
        return otherwise
    if opens_json or (size > 8 and 0 < header_length <= size - 8):
        return Format.SAFETENSORS  # Its parser can say what is wrong.
    if size <= 8:
        raise Damaged(
            f"The file is truncated: it has only {size} bytes" if size else "The file is empty"
        )
    if head[0] == 0x80 and 2 <= head[1] <= 5:
        raise Damaged("This is a plain or truncated pickle, not a whole torch.save file")
    raise Damaged(
        "This is not a whole safetensors, torch.save, TensorFlow or NumPy file: "
        f"it starts with {head[:16]!r}"
    )
