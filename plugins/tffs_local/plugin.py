import contextlib
import errno
import io
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from stat import S_ISREG
from typing import Any

from tffs.errors import FileChangedError, UnsupportedError
from tffs.plugin import Condition, Download, Page, Plugin, Stat, Upload, path_error
from tffs_local.files import describe, errors_name, make_parents
from tffs_local.publishing import publish
from tffs_local.uploads import AtomicUpload, DirectUpload

# These stand for something that is open already, so renaming over their target would miss it.
_KERNEL_PATHS = ("/dev/fd/", "/dev/std", "/proc/", "/sys/")

# A copy reports progress and can be stopped after each step.
_COPY_STEP = 32 << 20
_COPY_BUFFER = 1 << 20


class LocalPlugin(Plugin):
    """Paths arrive without a scheme. The option `cache` turns the caches on, for network mounts."""

    contract_version = 1
    real_directories = True

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        cache = options.get("cache", False)
        if set(options) - {"cache"} or not isinstance(cache, bool):
            raise ValueError(f"The only option for local files is cache=True|False, not {options}")
        self.uses_descriptors = not cache

    def stat(self, path: str) -> Stat:
        return describe(os.stat(path))

    def open_descriptor(self, path: str) -> tuple[int, Stat]:
        descriptor = os.open(path, os.O_RDONLY)
        stat = describe(os.fstat(descriptor))
        if stat.is_dir:
            os.close(descriptor)
            raise path_error(IsADirectoryError, path)
        return descriptor, stat

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        descriptor, stat = self.open_descriptor(path)
        file = io.FileIO(descriptor)
        if not stat.version:
            file.close()
            raise path_error(UnsupportedError, path, "Only regular files can be cached")
        file.seek(min(offset, stat.size))
        return Download(stat, _UnchangedRange(path, file, stat, length))

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return _start_upload(path, condition, 0o666)

    def copy(
        self, source: str, stat: Stat, target: str, condition: Condition
    ) -> tuple[Upload, Sequence[Callable[[], None]]]:
        """Unlike a read and a write, this gives a new file its source's permissions."""
        if _is_kernel_path(source):
            raise path_error(UnsupportedError, source)
        upload = _start_upload(target, condition, os.stat(source).st_mode & 0o777)

        def copy_range(offset: int) -> None:
            buffer = memoryview(bytearray(min(_COPY_BUFFER, stat.size)))
            with contextlib.closing(self.read(source, offset, _COPY_STEP, None)) as download:
                if download.stat.version != stat.version:
                    raise path_error(FileChangedError, source, "The file changed during the copy")
                while count := download.readinto(buffer):
                    upload.write(0, buffer[:count])

        return upload, [partial(copy_range, at) for at in range(0, stat.size or 1, _COPY_STEP)]

    def append(self, path: str) -> tuple[Upload, int]:
        with errors_name(path):
            make_parents(path)
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            return DirectUpload(path, descriptor), os.fstat(descriptor).st_size

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        # From a descriptor, each stat looks up one name and not the whole path.
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with errors_name(path):
                names = [name for name in os.listdir(directory) if name.startswith(prefix)]
                entries = [
                    (name, stat) for name in names if (stat := _describe_in(directory, name))
                ]
        finally:
            os.close(directory)
        return Page(entries)

    def delete(self, path: str) -> None:
        os.unlink(path)

    def rename(self, source: str, target: str, condition: Condition) -> None:
        make_parents(target.rstrip("/"))
        try:
            publish(source, target, condition)
        except OSError as error:
            if error.errno == errno.EXDEV:
                raise path_error(UnsupportedError, source, "On another device") from error
            raise

    def make_directory(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def remove_directory(self, path: str) -> None:
        os.rmdir(path)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path.rstrip("/"))


def _start_upload(path: str, condition: Condition, mode: int) -> Upload:
    with errors_name(path):
        if condition.must_be_absent and os.path.lexists(path):
            raise path_error(FileExistsError, path)
        try:
            existing = os.stat(path)
        except FileNotFoundError:
            if os.path.basename(path) in ("", ".", ".."):
                raise
            condition.check(path, None)
            return AtomicUpload(path, condition, None, mode)
        condition.check(path, describe(existing))
        if S_ISREG(existing.st_mode) and not _is_kernel_path(path):
            return AtomicUpload(path, condition, existing, 0o600)
        return DirectUpload(path, os.open(path, os.O_WRONLY | os.O_TRUNC))


def _is_kernel_path(path: str) -> bool:
    return os.path.abspath(path).startswith(_KERNEL_PATHS)


def _describe_in(directory: int, name: str) -> Stat | None:
    try:
        return describe(os.stat(name, dir_fd=directory))
    except OSError:
        try:
            return describe(os.lstat(name, dir_fd=directory))  # A link that leads nowhere.
        except FileNotFoundError:
            return None  # Deleted since the directory was read.


class _UnchangedRange:
    """Part of a file that another program may be rewriting in place."""

    def __init__(self, path: str, file: io.FileIO, stat: Stat, length: int) -> None:
        self._path = path
        self._file = file
        self._stat = stat
        self._left = length

    def readinto(self, buffer: memoryview) -> int:
        with errors_name(self._path):
            count = self._file.readinto(buffer[: self._left]) or 0
            if describe(os.fstat(self._file.fileno())) != self._stat:
                raise path_error(FileChangedError, self._path, "The file changed during the read")
        self._left -= count
        return count

    def close(self) -> None:
        self._file.close()
