"""Local writes: atomic for regular files, direct for appends, pipes and devices."""

import contextlib
import errno
import functools
import os
import sys
import time
from stat import S_IMODE, S_ISREG

from tffs.plugin import Condition, Stat, Upload, path_error
from tffs_local.files import describe, errors_name, make_parents
from tffs_local.publishing import publish

_OWN_DESCRIPTORS = "/proc/self/fd"
_ACCESS_LIST = "system.posix_acl_access"

# How a mount says that it has nothing to sync. Any other error means that bytes may be lost.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


class DirectUpload(Upload):
    """Each write reaches the descriptor at once, so there is nothing to take back."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    def part_size(self, index: int) -> int:
        return 0

    def write(self, index: int, data: memoryview) -> None:
        with errors_name(self._path):
            while data:
                data = data[os.write(self._descriptor, data) :]

    def commit(self) -> Stat:
        with errors_name(self._path):
            status = os.fstat(self._descriptor)
            if S_ISREG(status.st_mode):
                _sync(self._descriptor)
            self._close()
        return describe(status)

    def abort(self) -> None:
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class AtomicUpload(DirectUpload):
    """Writes a temporary file beside the target, syncs it, and links or renames it into place.

    The file keeps its mode, owner and ACL. Other hard links keep the old content, and a
    bind-mounted file cannot be replaced. Without O_TMPFILE, a killed writer leaves `.tffs-*.tmp`.
    """

    def __init__(
        self, path: str, condition: Condition, existing: os.stat_result | None, mode: int
    ) -> None:
        if existing is not None and not os.access(path, os.W_OK):
            raise path_error(PermissionError, path)
        self._condition = condition
        self._existing = existing
        self._mode = mode
        self._target = os.path.realpath(path)  # Replace what a link leads to, not the link.
        self._directory = os.path.dirname(self._target)
        if (descriptor := _open_unnamed(self._directory, mode)) is None:
            make_parents(self._target)  # Not first: each system call hands the GIL over.
            descriptor = _open_unnamed(self._directory, mode)
        self._temporary = ""  # Until the file has such a name.
        super().__init__(path, self._open_named() if descriptor is None else descriptor)

    def part_size(self, index: int) -> int:
        return 256 << 10

    def commit(self) -> Stat:
        with errors_name(self._path):
            stat = self._finish()
            # A link never replaces a file, so it meets the condition of a write that found none.
            if not self._temporary and self._existing is None and self._link(self._target):
                self._close()
            else:
                if not self._temporary and not self._link(self._new_name()):
                    self._copy_to_named()
                    stat = self._finish()
                self._close()
                publish(self._temporary, self._target, self._condition)
        with contextlib.suppress(OSError):  # The file is published, so this is no failure.
            directory = os.open(self._directory, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)
        return stat

    def abort(self) -> None:
        try:
            self._close()
        finally:
            if self._temporary:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._temporary)

    def _new_name(self) -> str:
        self._temporary = os.path.join(self._directory, f".tffs-{os.urandom(8).hex()}.tmp")
        return self._temporary

    def _open_named(self) -> int:
        return os.open(self._new_name(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, self._mode)

    def _finish(self) -> Stat:
        if self._existing is not None:
            _copy_access(self._target, self._existing, self._descriptor)
        # The kernel's file clock is coarse and inodes are reused, which could repeat a version.
        with contextlib.suppress(OSError):
            now = time.time_ns()
            os.utime(self._descriptor, ns=(now, now))
        _sync(self._descriptor)
        return describe(os.fstat(self._descriptor))

    def _link(self, name: str) -> bool:
        try:
            # Naming a directory descriptor makes Python use the call that follows the link.
            source = f"{_OWN_DESCRIPTORS}/{self._descriptor}"
            os.link(source, name, src_dir_fd=self._descriptor)
        except OSError:
            return False
        return True

    def _copy_to_named(self) -> None:
        """Some sandboxes make nameless files, and then refuse to name them."""
        unnamed, self._descriptor = self._descriptor, self._open_named()
        with open(unnamed, "rb") as source:
            source.seek(0)
            while data := source.read(1 << 20):
                self.write(0, memoryview(data))


@functools.cache
def _has_own_descriptors() -> bool:
    return os.path.isdir(_OWN_DESCRIPTORS)


def _open_unnamed(directory: str, mode: int) -> int | None:
    """A file with no name yet, so that a killed process leaves nothing behind. Linux only."""
    flag = getattr(os, "O_TMPFILE", None)
    if flag is None or not _has_own_descriptors():
        return None
    try:
        return os.open(directory, os.O_RDWR | flag, mode)
    except OSError:
        return None


def _copy_access(path: str, existing: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and some mounts have no owners or modes.
    for owner, group in ((-1, existing.st_gid), (existing.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, S_IMODE(existing.st_mode))
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
