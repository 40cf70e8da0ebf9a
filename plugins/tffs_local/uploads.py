"""Local writes: atomic for regular files, direct for appends, pipes and devices."""

import contextlib
import os
import time
from stat import S_IMODE, S_ISREG

from tffs.plugin import Condition, Stat, Upload, path_error
from tffs_local.files import describe, errors_name, make_parents
from tffs_local.publishing import publish

_OWN_DESCRIPTORS = "/proc/self/fd"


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
                _sync_if_possible(self._descriptor)
            self._close()
        return describe(status)

    def abort(self) -> None:
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class AtomicUpload(DirectUpload):
    """Writes a temporary file beside the target, syncs it, and renames it into place."""

    def __init__(self, path: str, condition: Condition, existing: os.stat_result | None) -> None:
        if not path:
            raise path_error(FileNotFoundError, path)
        if existing is not None and not condition.must_be_absent and not os.access(path, os.W_OK):
            raise path_error(PermissionError, path)
        self._condition = condition
        self._target = os.path.realpath(path)  # Replace what a link leads to, not the link.
        self._directory = os.path.dirname(self._target)
        self._temporary = os.path.join(self._directory, f".tffs-{os.urandom(8).hex()}.tmp")
        make_parents(self._target)
        mode = 0o666 if existing is None else 0o600
        descriptor = _open_unnamed(self._directory, mode)
        self._named = descriptor is None
        if descriptor is None:
            descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        super().__init__(path, descriptor)
        if existing is not None:
            _copy_access(existing, descriptor)

    def part_size(self, index: int) -> int:
        return 256 << 10

    def commit(self) -> Stat:
        with errors_name(self._path):
            # The kernel's file clock is coarse and inodes are reused, which could repeat a version.
            with contextlib.suppress(OSError):
                now = time.time_ns()
                os.utime(self._descriptor, ns=(now, now))
            os.fsync(self._descriptor)
            stat = describe(os.fstat(self._descriptor))
            if not self._named:
                self._named = True
                # Naming a directory descriptor makes Python use the call that follows the link.
                source = f"{_OWN_DESCRIPTORS}/{self._descriptor}"
                os.link(source, self._temporary, src_dir_fd=self._descriptor)
            self._close()
            publish(self._temporary, self._target, self._condition)
        with contextlib.suppress(OSError):
            directory = os.open(self._directory, os.O_RDONLY)
            _sync_if_possible(directory)
            os.close(directory)
        return stat

    def abort(self) -> None:
        try:
            self._close()
        finally:
            if self._named:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._temporary)


def _open_unnamed(directory: str, mode: int) -> int | None:
    """A file with no name yet, so that a killed process leaves nothing behind. Linux only."""
    flag = getattr(os, "O_TMPFILE", None)
    if flag is None or not os.path.isdir(_OWN_DESCRIPTORS):
        return None
    try:
        return os.open(directory, os.O_WRONLY | flag, mode)
    except OSError:
        return None


def _copy_access(existing: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and some mounts have no owners or modes.
    for owner, group in ((-1, existing.st_gid), (existing.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, S_IMODE(existing.st_mode))


def _sync_if_possible(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.fsync(descriptor)
