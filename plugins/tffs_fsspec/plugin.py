import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tffs.errors import UnsupportedError
from tffs.plugin import Condition, Download, Page, Plugin, Stat, Upload, hold_forks, path_error
from tffs_fsspec.backend import Backend

if TYPE_CHECKING:
    from tffs_fsspec.objects import ObjectStore
    from tffs_fsspec.web import Web


class FsspecPlugin(Plugin):
    """The options are the storage options of the scheme's fsspec backend."""

    contract_version = 1

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._scheme = scheme
        # Options can name another endpoint or user. They may be secret, so only a digest shows.
        self._id = hashlib.sha256(repr(sorted(options.items())).encode()).hexdigest()[:32]
        self._source: Backend | Web | None = None
        self._objects: ObjectStore | None = None
        self._import_error: ImportError | None = None
        try:
            with hold_forks():
                self._source = _new_source(scheme, options)
                self._objects = _new_object_store(scheme, options)
        except ImportError as error:
            self._import_error = error  # Raised by the first call, which has a path to name.
        # If a package is missing, a write should say that.
        self.read_only = self._objects is None and self._import_error is None

    @staticmethod
    def serves(scheme: str) -> bool:
        """Whether fsspec knows a backend for `scheme` that is not tffs itself."""
        try:
            return _backend_class(scheme) is not None
        except ImportError:
            return True  # So that the user learns which package to install.

    def stat(self, path: str) -> Stat:
        return (self._objects_at(path) or self._source_of(path)).stat(path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        source = self._objects_at(path) or self._source_of(path)
        return source.read(path, offset, length, version)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        if objects := self._objects_at(path):
            return objects.list(path, prefix, token, flat=False)
        return self._source_of(path).children(path)

    def list_tree(self, path: str, prefix: str, token: str | None) -> Page:
        if objects := self._objects_at(path):
            return objects.list(path, prefix, token, flat=True)
        return super().list_tree(path, prefix, token)

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return self._writable(path).write(path, condition)

    def delete(self, path: str) -> None:
        self._writable(path).delete(path)

    def make_directory(self, path: str) -> None:
        self._writable(path).make_directory(path)

    def remove_directory(self, path: str) -> None:
        self._writable(path).remove_directory(path)

    def store_id(self) -> str:
        return self._id

    def close(self) -> None:
        for source in (self._source, self._objects):
            if source is not None:
                source.close()

    def _source_of(self, path: str) -> "Backend | Web":
        if self._source is None or self._import_error is not None:
            cause = f"{self._scheme}:// needs a package that is missing ({self._import_error})"
            raise path_error(UnsupportedError, path, cause) from self._import_error
        return self._source

    def _objects_at(self, path: str) -> "ObjectStore | None":
        return self._objects if self._objects and self._objects.serves(path) else None

    def _writable(self, path: str) -> "ObjectStore":
        if objects := self._objects_at(path):
            return objects
        self._source_of(path)
        cause = "A URL that names a version, or no bucket, cannot be changed"
        if self.read_only:
            cause = f"{self._scheme}:// is read-only"
        raise path_error(UnsupportedError, path, cause)


def _new_source(scheme: str, options: Mapping[str, Any]) -> "Backend | Web":
    backend = _backend_class(scheme)
    if backend is None:
        raise ImportError("fsspec has no backend for it but tffs itself")
    if backend.__module__ == "fsspec.implementations.http":
        from tffs_fsspec.web import Web  # Needs aiohttp, as that backend does.

        return Web(backend, options)
    return Backend(backend, options)


def _new_object_store(scheme: str, options: Mapping[str, Any]) -> "ObjectStore | None":
    """For the backends that can be written to. Each import needs that backend's packages."""
    backend = _backend_class(scheme)
    if backend.__module__.partition(".")[0] not in ("adlfs", "gcsfs"):
        return None  # Another package's subclass may change what a path means, or what is read.
    names = {base.__name__ for base in backend.__mro__}
    if "AzureBlobFileSystem" in names:
        from tffs_fsspec.azure_blobs import AzureClient as client
    elif "GCSFileSystem" in names:
        from tffs_fsspec.gcs import GcsClient as client  # type: ignore[assignment]
    else:
        return None
    from tffs_fsspec.objects import ObjectStore

    return ObjectStore(backend, client, options)


def _backend_class(scheme: str) -> Any:
    from fsspec import get_filesystem_class

    if scheme == "tffs":
        return None
    try:
        backend = get_filesystem_class(scheme)
    except ValueError:
        return None
    is_ours = any(base.__module__.partition(".")[0] == "tffs" for base in backend.__mro__)
    return None if is_ours else backend
