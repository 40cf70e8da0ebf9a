from tests.support.object_store import objects
from tests.support.places import local, memory, place, s3

__all__ = ["local", "memory", "objects", "place", "s3"]
