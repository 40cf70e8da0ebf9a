"""Making buckets, and removing those that this process made."""

from tffs.cache.names import Name
from tffs.core import extras
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import UnsupportedError, path_error
from tffs.integrations.fsspec.namespace import directories, made_folders

_made: set[Name] = set()


def make_if_missing(bucket: Location, region: str | None, acl: str | None) -> None:
    try:
        if bucket.find() is not None:
            return
    except PermissionError:  # Writing needs no right to list.
        return
    extras.send("write", bucket, "make_bucket", region, acl)
    _made.add(bucket.name)
    log.warning("Made the bucket %s", bucket.path)


def remove_if_made(bucket: Location) -> None:
    """Remove an empty bucket if this process made it, and otherwise raise.

    Tools prune the empty parents of a file, and must not take a bucket and its settings along.
    """
    if bucket.name in _made:
        extras.send("delete", bucket, "remove_bucket")
        _made.discard(bucket.name)
        made_folders.forget(bucket)
    else:
        directories.remove(bucket)  # Raises if the bucket is missing or not empty.
        cause = "rmdir removes only a bucket that this process made. Use `aws s3 rb`"
        raise path_error(UnsupportedError, bucket.path, cause)
