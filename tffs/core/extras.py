"""Requests for what S3 can do beyond the plugin contract. The S3 plugin's `extras` sends them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tffs.core.store import Location, Request
from tffs.errors import UnsupportedError, path_error


def require(location: Location) -> Any:
    """The `extras` of the plugin that serves this location."""
    extras = getattr(location.store.plugin, "extras", None)
    if extras is None:
        cause = "This needs tffs's own S3 plugin, and another is registered"
        raise path_error(UnsupportedError, location.path, cause)
    return extras


def send(kind: str, location: Location, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call one of the extras with the usual retries. `kind` is what `metrics()` counts it as."""
    attempt = partial(getattr(require(location), method), location.path, *args, **kwargs)
    return location.store.requests.send(Request(kind, location.path, count=0), attempt)


def call(kind: str, location: Location, operation: str, **parameters: Any) -> Any:
    """The reply to one of boto3's operations on a bucket or an object."""
    return send(kind, location, "call", operation, **parameters)


def pages(
    bucket: Location, operation: str, marker: str, **parameters: Any
) -> Iterator[Mapping[str, Any]]:
    """The pages of a listing that continues from a `KeyMarker` and a second `marker`."""
    start: dict[str, str] = {}
    while True:
        page = call("list", bucket, operation, **parameters, **start)
        yield page
        if not page.get("IsTruncated"):
            return
        following = {name: page.get(f"Next{name}") for name in ("KeyMarker", marker)}
        last, start = start, {name: value for name, value in following.items() if value}
        if start in (last, {}):
            raise path_error(OSError, bucket.path, "The store's listing repeats a page")
