"""Where the other files of a checkpoint lie."""

from tffs.core.store import Location
from tffs.formats.urls import spelled_for, split_query


def sibling(location: Location, name: str) -> Location:
    """The path with `name` in place of its last part. A URL keeps its query."""
    path, query = split_query(location.path)
    folder, slash, _ = path.rpartition("/")
    return Location(location.store, folder + slash + name + query)


def named_by(index: Location, name: str) -> Location:
    """The file that an index names, by a plain path from its own folder."""
    return sibling(index, spelled_for(index.path, name))
