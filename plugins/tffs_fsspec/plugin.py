import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tffs.errors import UnsupportedError
from tffs.plugin import Condition, Download, Page, Plugin, Stat, Upload, hold_forks, path_error
from tffs_fsspec.backend import Backend

if TYPE_CHECKING:
    from tffs_fsspec.web import Web


class FsspecPlugin(Plugin):
    """The options are the storage options of the scheme's fsspec backend."""

    contract_version = 1
    read_only = True

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        self._scheme = scheme
        # Options can name another endpoint or user. They may be secret, so only a digest shows.
        self._id = hashlib.sha256(repr(sorted(options.items())).encode()).hexdigest()[:32]
        self._source: Backend | Web | None = None
        self._import_error: ImportError | None = None
        try:
            with hold_forks():
                self._source = _new_source(scheme, options)
        except ImportError as error:
            self._import_error = error  # Raised by the first call, which has a path to name.

    @staticmethod
    def serves(scheme: str) -> bool:
        """Whether fsspec knows a backend for `scheme` that is not tffs itself."""
        try:
            return _backend_class(scheme) is not None
        except ImportError:
            return True  # So that the user learns which package to install.

    def stat(self, path: str) -> Stat:
        return self._source_of(path).stat(path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        return self._source_of(path).read(path, offset, length, version)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        return self._source_of(path).children(path)

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        raise self._refusal(path)

    def delete(self, path: str) -> None:
        raise self._refusal(path)

    def store_id(self) -> str:
        return self._id

    def close(self) -> None:
        if self._source is not None:
            self._source.close()

    def _source_of(self, path: str) -> "Backend | Web":
        if self._source is None:
            cause = f"{self._scheme}:// needs a package that is missing ({self._import_error})"
            raise path_error(UnsupportedError, path, cause) from self._import_error
        return self._source

    def _refusal(self, path: str) -> UnsupportedError:
        return path_error(UnsupportedError, path, f"{self._scheme}:// is read-only")


def _new_source(scheme: str, options: Mapping[str, Any]) -> "Backend | Web":
    backend = _backend_class(scheme)
    if backend is None:
        raise ImportError("fsspec has no backend for it but tffs itself")
    if backend.__module__ == "fsspec.implementations.http":
        from tffs_fsspec.web import Web  # Needs aiohttp, as that backend does.

        return Web(backend, options)
    return Backend(backend, options)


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
