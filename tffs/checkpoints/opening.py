"""From a user's path to an open checkpoint."""

from collections.abc import Sequence

from tffs.checkpoints.archive import Archive, Files
from tffs.checkpoints.batch import Region, blaming
from tffs.checkpoints.entries import entry_for
from tffs.core.stores import Location
from tffs.formats import safetensors
from tffs.formats.detection import Format, detect
from tffs.formats.errors import Refused


def open_archive(files: Files, location: Location, names: Sequence[str] | None) -> Archive:
    file = files.open(location)
    with blaming(file.path):
        if detect(file.read, file.stat.size) is not Format.SAFETENSORS:
            raise Refused("Only safetensors files can be read")
        tensors, metadata = safetensors.parse(file.read, file.stat.size)
    region = Region(file)
    entries = {name: entry_for(region, value) for name, value in tensors.items()}
    return Archive(file.path, entries, metadata)
