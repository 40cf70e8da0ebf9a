"""The requests that each cloud supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import aiohttp

from tffs.plugin import Condition, Page, Stat
from tffs_fsspec.common.errors import causes_of
from tffs_fsspec.common.event_loops import aiohttp_error
from tffs_fsspec.common.versions import as_nanoseconds, file_stat

MARK = "tffs_write"
"""Metadata by which a writer whose reply was lost knows its own object."""


class ObjectAddress(NamedTuple):
    url: str
    bucket: str
    key: str


class PartUploader(ABC):
    """The requests of one upload. A condition that fails is a FileChangedError."""

    parallel: bool
    held_back = 0  # Bytes of the last part that only `publish` sends.

    def __init__(self, address: ObjectAddress, condition: Condition, mark: str) -> None:
        self._address = address
        self._condition = condition
        self._mark = mark

    @abstractmethod
    def size(self, index: int) -> int: ...

    @abstractmethod
    async def inherit(self, client: Any, source: ObjectAddress) -> None:
        """Have the new object keep the headers, metadata, tags and encryption key of `source`."""

    @abstractmethod
    async def send(self, client: Any, index: int, data: bytes) -> None: ...

    @abstractmethod
    async def publish(self, client: Any, whole: bytes | None) -> Stat:
        """Publish the parts, or else the `whole` file."""

    @abstractmethod
    async def discard(self, client: Any) -> None: ...


class CloudClient(ABC):
    """Single requests, through the credentials and the connections of an fsspec filesystem.

    Its own file operations cannot serve: its files publish whatever they hold when they are
    closed or collected, and its paths are not literal.
    """

    uploader_class: type[PartUploader]

    @abstractmethod
    def __init__(self, fs: Any, options: Mapping[str, Any]) -> None: ...

    @abstractmethod
    async def open(self) -> None:
        """Start the connection pool."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def head(self, address: ObjectAddress) -> tuple[Stat, str | None]:
        """An object's stat and its `MARK`."""

    @abstractmethod
    async def encryption(self, address: ObjectAddress) -> tuple[Stat, bool]:
        """An object's stat, and whether it is encrypted with a key of its owner's."""

    @abstractmethod
    async def get(self, address: ObjectAddress, start: int, end: int, version: str) -> bytes:
        """A range that lies within `version`. Any other version is a FileChangedError."""

    @abstractmethod
    async def buckets(self) -> Sequence[str]: ...

    @abstractmethod
    async def list(
        self, start: ObjectAddress, token: str | None, *, flat: bool, limit: int
    ) -> Page:
        """The whole keys that begin with `start.key`."""

    @abstractmethod
    async def delete(self, address: ObjectAddress) -> None: ...

    @abstractmethod
    async def make_directory(self, address: ObjectAddress) -> None:
        """The key has no last slash, here and in `remove_directory`."""

    @abstractmethod
    async def remove_directory(self, address: ObjectAddress) -> None: ...

    @staticmethod
    @abstractmethod
    def path_speller(options: Mapping[str, Any]) -> Callable[[str], str]:
        """A function that gives every URL of an object the same spelling."""

    @staticmethod
    @abstractmethod
    def translate(path: str, error: Exception) -> OSError:
        """The contract's error for one of the library's."""


def object_stat(size: int, changed: object, mark: str) -> Stat:
    return file_stat(size, as_nanoseconds(changed), mark.strip('"'))


def network_error(path: str, error: Exception) -> OSError:
    """For a failure that is no refusal by the store. A library may have wrapped aiohttp's error."""
    causes = (cause for cause in causes_of(error) if isinstance(cause, aiohttp.ClientError))
    return aiohttp_error(path, next(causes, error))
