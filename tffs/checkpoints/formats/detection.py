"""Tells tensor formats apart by their bytes, and names the things often found in their place."""

import re
from collections.abc import Mapping
from enum import Enum, auto

from tffs.checkpoints.formats.native.delta import MAGIC as DELTA_MAGIC
from tffs.checkpoints.formats.native.rank_index import FILE_KEY
from tffs.checkpoints.formats.native.rank_index import MAGIC as RANK_INDEX_MAGIC
from tffs.checkpoints.formats.safetensors import MAX_HEADER
from tffs.checkpoints.formats.tensorflow import sorted_table
from tffs.checkpoints.formats.torch import dcp
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged, Refused

_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# With `save_distributed=True`, torch's HuggingFaceStorageWriter records where each part starts, but
# neither the whole shape nor the number of ranks. So nothing shows whether all the parts are there.
RANK_SHARD = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.")
CONSOLIDATE = (
    "Join the files with torch's consolidate_safetensors_files, or save with "
    "HuggingFaceStorageWriter(enable_consolidation=True)"
)
_SHARDING_KEY = "DCP_SHARDING_INFO"
_HAS_OFFSET = re.compile(r'"saved_offsets":\s*\[[\s,0]*[1-9]')

# Patterns for the start of a file.
_OTHER_FORMATS = {
    rb"GGUF": "a GGUF file",
    rb"lmgg|fmgg|tjgg": "a GGML file",
    rb"\x89HDF": "an HDF5 file",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "an ONNX Runtime model",
    rb"....ET\d\d": "an ExecuTorch program",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"\x1f\x8b\x08": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"\xfd7zXZ": "compressed with xz",
    rb"BZh[1-9]1AY": "compressed with bzip2",
    rb"\x04\x22\x4d\x18": "compressed with LZ4",
    # These two have no magic. A version number and a second field; a map and its first key.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model or a similar protobuf",
    rb"(?:[\x81-\x8f]|\xde..)(?:[\xa1-\xbf]|\xd9.)[ -~]": "a msgpack file, such as Flax writes",
}


class Format(Enum):
    SAFETENSORS = auto()
    SHARD_INDEX = auto()
    RANK_INDEX = auto()
    DELTA = auto()
    ZIP = auto()
    TORCH_LEGACY = auto()
    NPY = auto()
    TF_INDEX = auto()
    TF_STATE = auto()
    DCP = auto()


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
    if head.startswith(RANK_INDEX_MAGIC):
        return Format.RANK_INDEX
    if head.startswith(DELTA_MAGIC):
        return Format.DELTA
    if head.startswith(b"\x93NUMPY"):
        return Format.NPY
    if _is_torch_legacy(head):
        return Format.TORCH_LEGACY
    if head.startswith(b"\x80") and dcp.MODULE in head[:64]:
        return Format.DCP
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
    for pattern, name in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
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


def refuse_several_saves(read: Read, size: int, used: range) -> None:
    """Raise if another zip or torch.save lies before or after the bytes `used` by the one found."""
    before = read(used.start - 22, 4) if used.start >= 22 else b""
    after = read(used.stop, 32) if used.stop < size else b""
    if before == b"PK\x05\x06" or after.startswith(b"PK\x03\x04") or _is_torch_legacy(after):
        raise Refused(
            "This is several torch.save files or zips in one, as repeated saves to an open file "
            "make, and as a .distcp file of torch.distributed.checkpoint is. Save each part by "
            "itself, or give the path of the .distcp file's folder"
        )


def refuse_rank_part(name: str, metadata: Mapping[str, str]) -> None:
    """Raise if a file is what one rank of many saved, so that its tensors may be only parts."""
    if name.endswith(dcp.SUFFIX):
        way_out = "Give the folder of this torch.distributed.checkpoint"
    elif FILE_KEY in metadata:
        way_out = "Give the path that was saved to, which is the index of the ranks' files"
    elif _SHARDING_KEY in metadata and (
        RANK_SHARD.match(name) or _HAS_OFFSET.search(metadata[_SHARDING_KEY])
    ):
        way_out = CONSOLIDATE
    else:
        return
    raise Refused(f"This is one rank's file, whose tensors may be only parts. {way_out}")


def _is_torch_legacy(head: bytes) -> bool:
    return _TORCH_MAGIC in head[:32] or head.startswith(b"L119547037146038801333356L")
