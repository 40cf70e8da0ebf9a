"""Files that would pass for text or tokens, and what their first bytes show them to be."""

import re

from tffs.formats.errors import Refused

POINTER_SIZES = range(20, 1024)

_POINTER = re.compile(
    rb"version https://git-lfs\S+\r?\n(ext-.*\n)*oid sha256:"
    rb"|(/|(\.\./)*\.git/)annex/objects/\S+\s*\Z"
)

# Each is long enough that no text, and no run of tokens, starts so by chance.
_SIGNATURES = {
    "a zip archive, as torch.save and numpy.savez write": rb"PK\x03\x04.\x00",
    "a pickle, as of torch.save": rb"\x80.\x8a\x0a\x6c\xfc\x9c\x46|\x80[\x04\x05]\x95...\x00{5}",
    "safetensors": rb'....\x00{4}\{\s*"[ -~]{2}',
    "Parquet": rb"PAR1\x15",
    "Arrow": rb"ARROW1\x00\x00|\xff{4}...\x00\x10\x00{5}\x0a\x00",
    "HDF5": rb"\x89HDF\r\n\x1a\n",
    "a NumPy array": rb"\x93NUMPY",
    "Megatron's index": rb"MMIDIDX\x00",
    "a tar archive": rb".{257}ustar(\x0000|  \x00)|.{148}[0-7]{6}\x00 ",
}

# One token can be gzip's own short signature, so this takes in the fields after it.
_COMPRESSED = re.compile(
    rb"\x1f\x8b\x08[\x00-\x1f]....[\x00\x02\x04][\x00-\x0d\xff]"
    rb"|\x28\xb5\x2f\xfd|\xfd7zXZ\x00|BZh[1-9]1AY&SY|\x04\x22\x4d\x18[\x40-\x7f]",
    re.DOTALL,
)


def refuse_pointer(head: bytes | memoryview) -> None:
    if _POINTER.match(head):
        raise Refused(
            "The file is only a Git LFS or git-annex pointer. Fetch the data with `git lfs pull` "
            "or `git annex get`"
        )


def binary_format(head: bytes) -> str | None:
    found = (name for name, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL))
    return next(found, None)


def is_surely_compressed(head: bytes) -> bool:
    return bool(_COMPRESSED.match(head))
