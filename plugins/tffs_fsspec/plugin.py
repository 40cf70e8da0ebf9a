"""Chooses the backend for a scheme, and for each path."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tffs.errors import UnsupportedError
from tffs.plugin import Condition, Download, Page, Plugin, Stat, Upload, hold_forks, path_error
from tffs_fsspec.common.identity import store_identity, without_secrets
from tffs_fsspec.generic.backend import GenericBackend

if TYPE_CHECKING:  # These need packages that may be missing.
    from tffs_fsspec.cloud.backend import CloudBackend
    from tffs_fsspec.web.backend import WebBackend


class FsspecPlugin(Plugin):
    """The options are the storage options of the scheme's fsspec filesystem."""

    contract_version = 1

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._scheme = scheme
        self._reader: GenericBackend | WebBackend | None = None
        self._cloud: CloudBackend | None = None
        self._import_error: ImportError | None = None
        try:
            with hold_forks():
                if (filesystem_class := _filesystem_class(scheme)) is None:
                    raise ImportError("fsspec has no backend for it but tffs itself")
                self._reader = _new_reader(filesystem_class, options)
                self._cloud = _new_cloud_backend(filesystem_class, options)
        except ImportError as error:
            self._import_error = error  # Raised by the first call, which has a path to name.
        # If a package is missing, a write should say that.
        self.read_only = self._cloud is None and self._import_error is None
        is_generic = self._cloud is None and isinstance(self._reader, GenericBackend)
        self._id = store_identity(options, objects_hold_files=is_generic)

    @staticmethod
    def serves(scheme: str) -> bool:
        """Whether fsspec knows a filesystem for `scheme` that is not tffs itself."""
        try:
            return _filesystem_class(scheme) is not None
        except ImportError:
            return True  # So that the user learns which package to install.

    def stat(self, path: str) -> Stat:
        return self._backend(path).stat(path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        return self._backend(path).read(path, offset, length, version)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        return self._backend(path).list(path, prefix, token)

    def list_tree(self, path: str, prefix: str, token: str | None) -> Page:
        if self._cloud and self._cloud.serves(path):
            return self._cloud.list(path, prefix, token, flat=True)
        return super().list_tree(path, prefix, token)

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return self._writable(path).write(path, condition)

    def delete(self, path: str) -> None:
        self._writable(path).delete(path)

    def make_directory(self, path: str) -> None:
        self._writable(path).make_directory(path)

    def remove_directory(self, path: str) -> None:
        self._writable(path).remove_directory(path)

    def may_share(self, path: str, stat: Stat) -> bool:
        if self._cloud is None:
            return super().may_share(path, stat)
        return self._cloud.serves(path) and self._cloud.may_share(path, stat)

    def store_id(self) -> str:
        return self._id

    def real_path(self, path: str) -> str:
        return without_secrets(self._cloud.real_path(path) if self._cloud else path)

    def close(self) -> None:
        for backend in (self._reader, self._cloud):
            if backend is not None:
                backend.close()

    def _backend(self, path: str) -> "CloudBackend | GenericBackend | WebBackend":
        if self._reader is None or self._import_error is not None:
            cause = f"{self._scheme}:// needs a package that is missing ({self._import_error})"
            raise path_error(UnsupportedError, path, cause) from self._import_error
        return self._cloud if self._cloud and self._cloud.serves(path) else self._reader

    def _writable(self, path: str) -> "CloudBackend":
        if self._backend(path) is self._cloud:
            return self._cloud
        cause = "A URL that names a version, or no bucket, cannot be changed"
        if self.read_only:
            cause = f"{self._scheme}:// is read-only"
        raise path_error(UnsupportedError, path, cause)


def _new_reader(filesystem_class: Any, options: Mapping[str, Any]) -> "GenericBackend | WebBackend":
    if filesystem_class.__module__ == "fsspec.implementations.http":
        from tffs_fsspec.web.backend import WebBackend

        return WebBackend(filesystem_class, options)
    return GenericBackend(filesystem_class, options)


def _new_cloud_backend(filesystem_class: Any, options: Mapping[str, Any]) -> "CloudBackend | None":
    if filesystem_class.__module__.partition(".")[0] not in ("adlfs", "gcsfs"):
        return None  # Another package's subclass may change what a path means, or what is read.
    names = {base.__name__ for base in filesystem_class.__mro__}
    if "AzureBlobFileSystem" in names:
        from tffs_fsspec.cloud.azure import AzureClient as client
    elif "GCSFileSystem" in names:
        from tffs_fsspec.cloud.gcs import GcsClient as client  # type: ignore[assignment]
    else:
        return None
    from tffs_fsspec.cloud.backend import CloudBackend

    return CloudBackend(filesystem_class, client, options)


def _filesystem_class(scheme: str) -> Any:
    from fsspec import get_filesystem_class

    if scheme == "tffs":
        return None
    try:
        found = get_filesystem_class(scheme)
    except ValueError:
        return None
    is_ours = any(base.__module__.partition(".")[0] == "tffs" for base in found.__mro__)
    return None if is_ours else found
