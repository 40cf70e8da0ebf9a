"""Tells an image that does not decode from a bug in the code that decodes it.

Neither Pillow nor torchvision has an error class for damage, so the place of the error counts too.
"""

import re
import traceback

_PILLOW_DECODERS = re.compile(r"PIL\.(Image\.open|(ImageFile|\w+ImagePlugin)\.(load|verify|seek))")
_TORCHVISION_DECODERS = re.compile(r"torchvision\.io\.image\.decode_\w+")

# How torchvision words a wrong argument, a missing file, or a decoder that it was built without.
_TORCHVISION_MISUSE = re.compile(
    r"Expected|[Ii]nput (tensor|list)|provided mode|Errno|compiled|linked|CUDA|Couldn't load"
)


def is_damaged_image(error: Exception) -> bool:
    places = [
        f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if any(map(_TORCHVISION_DECODERS.fullmatch, places)):
        return type(error) is RuntimeError and not _TORCHVISION_MISUSE.search(str(error))
    if not (places[-1].startswith("PIL.") and any(map(_PILLOW_DECODERS.fullmatch, places))):
        return False
    if isinstance(error, OSError):
        return error.errno is None  # One with a number comes from the file system.
    if isinstance(error, ValueError):
        return "ImagePlugin." in places[-1]  # Elsewhere it is about an argument.
    return isinstance(error, SyntaxError) or type(error).__name__ == "DecompressionBombError"
