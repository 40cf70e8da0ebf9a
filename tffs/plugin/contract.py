"""The operations that a backend implements."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from tffs.errors import UnsupportedError, path_error
from tffs.plugin.attempts import current_attempt
from tffs.plugin.transfers import Condition, Download, SentRead, Upload
from tffs.plugin.values import FileChecksum, Page, Stat

CONTRACT_VERSION = 1


class Plugin(ABC):
    """A store of files. Five operations are required, and the others have defaults.

    Paths are whole URLs (`s3://bucket/key`), taken literally; a directory's may end in `/`.
    Every method may be called from many threads at once. An instance stays in the process that
    made it: a forked child gets a new one.

    Errors are built-in `OSError`s or those of `tffs`, and name the path. Denied access is
    a PermissionError, never FileNotFoundError. A plugin does not cache or retry: it marks an
    error with `transient`, and the core tries again.

    A later contract may add public names to this class and to those that it returns, so a plugin's
    own names start with an underscore.
    """

    contract_version: ClassVar[int]
    """The `CONTRACT_VERSION` that the plugin was written for, as a literal number."""

    real_directories: ClassVar[bool] = False
    """True if directories exist by themselves, as on a disk, and not only through their files."""

    read_only: bool = False
    """True if nothing can be written or deleted, so that such calls are refused before any work."""

    may_hedge: bool = False
    """True if a late `stat`, `read` or listing may be repeated while it is still running.

    The plugin then tells `current_attempt().on_interrupt` how to end each wait, and its downloads
    implement `interrupt`.
    """

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        """Take the user's `options[scheme]`, and raise ValueError for any that is unknown."""
        if options:
            raise ValueError(f"{scheme}:// takes no options, but got {sorted(options)}")

    # Required.

    @abstractmethod
    def stat(self, path: str) -> Stat:
        """Describe the file at `path`, or else the directory. A path that ends in `/` is no file.

        Raises FileNotFoundError, or NotADirectoryError if a file is in the way.
        """

    @abstractmethod
    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        """Start to read `length` bytes, at least 1, at `offset`.

        A range past the end is cut short, or empty.
        The download's stat describes the version that is served. If `version` is given and the
        file has another, the plugin may raise FileChangedError; the core compares them as well.
        Raises FileNotFoundError, or IsADirectoryError.
        """

    @abstractmethod
    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        """Start to write the file at `path`, creating missing parents.

        `size` is the final size, if known. `condition` must hold atomically at the commit.
        """

    @abstractmethod
    def list(self, path: str, prefix: str, token: str | None) -> Page:
        """List the names directly inside the directory `path`, in any order.

        Only names that start with `prefix` are wanted, but others may be returned. `token` is None
        or an earlier page's `next_token`. A name that is a file and a directory appears as both.
        If `path` is no directory, return an empty page, or raise FileNotFoundError or
        NotADirectoryError.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete one file. If it is missing, do nothing or raise FileNotFoundError."""

    # Optional, with a default here.

    def make_directory(self, path: str) -> None:
        """Make `path` a directory, with its parents.

        The default writes the empty file `path/`, which `list` must not show as its own child.
        """
        self.write(as_directory(path), Condition(), 0).put(memoryview(b""))

    def remove_directory(self, path: str) -> None:
        """Remove a directory that the core found empty. The default deletes the file `path/`."""
        with contextlib.suppress(FileNotFoundError):
            self.delete(as_directory(path))

    def store_id(self) -> str:
        """Tell this store from others with the same URLs, as an endpoint does. Holds no secret.

        It is part of every cache key, on disk too, and is asked for on every call: keep it quick.
        """
        return ""

    def real_path(self, path: str) -> str:
        """The one spelling of `path` that all of its aliases share. Raises nothing."""
        return path

    def is_link(self, path: str) -> bool:
        """Whether `path` is a symbolic link, which walks and deletes must not follow."""
        return False

    def checksum(self, stat: Stat) -> FileChecksum | None:
        """The checksum that one of this plugin's stats carries, if any. Makes no request.

        `sync` skips a file whose checksum matches, so different bytes must never share one. A
        checksum that matches nothing, as an encrypted object's may, only costs a copy.
        """
        return None

    def may_share(self, path: str, stat: Stat) -> bool:
        """Whether a shared cache may keep this version of a file, and serve it to this user.

        False if it is encrypted with a key of its owner's. Raises as `read` does if this user may
        not read it. `stat` may come from a listing, so the default starts a read to find out.
        """
        current_attempt().requests += 1
        with contextlib.closing(self.read(path, 0, 1, stat.version)) as download:
            return download.stat.version == stat.version

    def describe(self, path: str) -> Mapping[str, str]:
        """How `path` is reached, by heading, for `tffs doctor` to show. Holds no secret."""
        return {}

    def close(self) -> None:  # noqa: B027 (optional)
        """Release connections. No call follows, though running ones may still finish."""

    # Optional shortcuts. After UnsupportedError, the core does the work with the operations above.

    def send_read(self, path: str, length: int) -> SentRead | None:
        """Ask for the first `length` bytes of a file, without waiting for the network.

        This lets one thread read many small files. Returns None if it would have to wait, as for
        a new connection. After that or any error, the core calls `read` instead.
        """
        raise path_error(UnsupportedError, path)

    def list_tree(self, path: str, prefix: str, token: str | None) -> Page:
        """Like `list`, at every depth, with names such as `a/b/c`.

        Directories need appear only if they hold no file. `path` itself does not appear.
        """
        raise path_error(UnsupportedError, path)

    def delete_many(self, paths: Sequence[str]) -> None:
        """Delete 1 to 1,000 files, ignoring missing ones. An error names one that was refused."""
        raise path_error(UnsupportedError, paths[0])

    def copy(
        self, source: str, stat: Stat, target: str, condition: Condition
    ) -> tuple[Upload, Sequence[Callable[[], None]]]:
        """Plan a copy inside the store, of the version of `source` that `stat` describes.

        Returns an upload and the steps that fill it. The core runs the steps in parallel, with
        retries, and then commits. A changed source is a FileChangedError.
        """
        raise path_error(UnsupportedError, source)

    def rename(self, source: str, target: str, condition: Condition) -> None:
        """Move a file or a whole directory in one step, creating the target's parents."""
        raise path_error(UnsupportedError, source)

    def append(self, path: str) -> tuple[Upload, int]:
        """Open `path` to add bytes in place, creating it if missing. Also returns its size."""
        raise path_error(UnsupportedError, path)

    def extend(self, path: str, stat: Stat) -> tuple[Upload, Sequence[Callable[[], None]]]:
        """Plan an append that keeps the old bytes in the store, on condition of their version.

        Returns an upload, and steps that each fill one of its first parts with the file's bytes.
        The core runs them as it does a copy's, and then writes the other parts: first the old
        bytes that are left over, and then the new ones. `stat.attributes` describes the new file,
        as a `Condition`'s does.
        """
        raise path_error(UnsupportedError, path)

    # For stores that the kernel caches already.

    uses_descriptors: bool = False
    """True to skip both caches, and read through `open_descriptor` instead of `read`."""

    def open_descriptor(self, path: str) -> tuple[int, Stat]:
        """Open `path` for reading. The core closes the descriptor. Raises as `read` does."""
        raise path_error(UnsupportedError, path)


def as_directory(path: str) -> str:
    """`path` as the prefix that its children's names are added to."""
    return path if path.endswith("/") else path + "/"
