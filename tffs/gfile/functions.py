"""The functions of `tf.io.gfile`, on the FileSystem behind `tffs.open`."""

import errno
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tffs.core import components_of
from tffs.core import filesystem_or_default as _fs
from tffs.core.tree import has_magic
from tffs.gfile.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    new_error,
    translate,
    translating,
)
from tffs.gfile.file import GFile, as_bytes
from tffs.gfile.paths import Path, as_core_pattern
from tffs.plugin import Plugin, schemes

_PIECE_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class FileStatistics:
    """What `stat` returns."""

    length: int
    mtime_nsec: int
    is_directory: bool


def exists(path: Path) -> bool:
    """Whether a file or directory is there."""
    with translating:
        return _fs().exists(os.fsdecode(path))


def isdir(path: Path) -> bool:
    """Whether a directory is there. Denied access or an unreachable store raises."""
    with translating:
        return _fs().isdir(os.fsdecode(path))


def stat(path: Path) -> FileStatistics:
    """Describe a file or directory."""
    with translating:
        found = _fs().stat(os.fsdecode(path))
    return FileStatistics(found.size, found.mtime_ns, found.is_dir)


def listdir(path: Path) -> list[str]:
    """The names in a directory, sorted. Raises NotFoundError if it is not one."""
    with translating:
        try:
            return _fs().listdir(os.fsdecode(path))
        except NotADirectoryError as error:
            raise _as_listing_error(error) from None


def glob(pattern: Path | Iterable[Path]) -> list[str]:
    """The paths that match a pattern, or each of several. `**` means no more than `*`."""
    if not isinstance(pattern, str | bytes | os.PathLike):
        return [path for one in pattern for path in glob(one)]
    text = os.fsdecode(pattern)
    if not (has_magic(text) or "\\" in text):
        return [text] if exists(text) or (text.endswith("/") and exists(text[:-1])) else []
    text = as_core_pattern(text)
    if has_magic(text.partition("/")[0]):
        text = "./" + text  # How TensorFlow spells these matches.
    with translating:
        return _fs().glob(text, recursive=False, include_hidden=True)


def walk(
    top: Path, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield (directory, subdirectories, files), following links. A missing `top` yields nothing."""
    report = None if onerror is None else lambda error: onerror(_as_listing_error(error))
    with translating:
        yield from _fs().walk(os.fsdecode(top), topdown=topdown, onerror=report, followlinks=True)


def mkdir(path: Path) -> None:
    """Make a directory whose parent exists. It may exist already."""
    name = _directory(path)
    with translating:
        try:
            _fs().mkdir(name)
        except FileExistsError:
            if not isdir(name):
                raise


def makedirs(path: Path) -> None:
    """Make a directory and its missing parents. It may exist already."""
    with translating:
        try:
            _fs().makedirs(_directory(path), exist_ok=True)
        except FileExistsError as error:
            raise translate(error, FailedPreconditionError) from None


def remove(path: Path) -> None:
    """Delete a file."""
    with translating:
        _fs().remove(os.fsdecode(path))


def rmtree(path: Path) -> None:
    """Delete a tree or a single file. A symbolic link goes, and what it leads to stays."""
    name = os.fsdecode(path)
    with translating:
        try:
            _fs().rmtree(name)
        except NotADirectoryError as error:
            try:
                _fs().remove(name)
            except NotADirectoryError:
                raise translate(error, NotFoundError) from None


def copy(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Copy one file. Raises AlreadyExistsError if `dst` exists, unless `overwrite` is true."""
    source, target = os.fsdecode(src), os.fsdecode(dst)

    def copy_file() -> None:
        if _fs().isdir(source):
            raise new_error(InvalidArgumentError, source, "Is a directory", also=IsADirectoryError)
        _fs().copy(source, target, overwrite=overwrite)

    _transfer(copy_file, target, overwrite)


def rename(src: Path, dst: Path, overwrite: bool = False) -> None:
    """Move a file or tree. Raises AlreadyExistsError if `dst` exists, without `overwrite`."""
    source, target = os.fsdecode(src), os.fsdecode(dst)
    _transfer(lambda: _fs().rename(source, target, overwrite=overwrite), target, overwrite)


def join(path: Path, *paths: Path) -> str:
    """Join the parts of a path or URL."""
    return os.path.join(os.fsdecode(path), *map(os.fsdecode, paths))


def get_registered_schemes() -> list[str]:
    """The schemes that have a plugin of their own, and "" for plain paths."""
    return ["", *schemes()]


def read_file_to_string(filename: Path, binary_mode: bool = False) -> str | bytes:
    """A whole file, as UTF-8 text or as bytes."""
    with translating:
        data = _fs().read_bytes(os.fsdecode(filename))
    return data if binary_mode else data.decode()


def write_string_to_file(filename: Path, file_content: str | bytes) -> None:
    """Write a whole file, all or nothing."""
    atomic_write_string_to_file(filename, file_content)


def atomic_write_string_to_file(
    filename: Path, contents: str | bytes, overwrite: bool = True
) -> None:
    """Write a whole file, all or nothing, on any store."""
    with translating:
        _fs().write_bytes(os.fsdecode(filename), as_bytes(contents), overwrite=overwrite)


def has_atomic_move(path: Path) -> bool:
    """Whether the store of `path` renames in one step."""
    with translating:
        plugin = components_of(None).locate(os.fsdecode(path)).store.plugin
    return type(plugin).rename is not Plugin.rename


def filecmp(filename_a: Path, filename_b: Path) -> bool:
    """Whether two files hold the same bytes."""
    with GFile(filename_a, "rb") as first, GFile(filename_b, "rb") as second:
        while (piece := first.read(_PIECE_BYTES)) == second.read(_PIECE_BYTES):
            if not piece:
                return True
    return False


def file_crc32(filename: Path, block_size: int = _PIECE_BYTES) -> str:
    """A file's CRC-32 as text such as "0x352441c2". A `block_size` of -1 reads it in one piece."""
    if not block_size:
        raise new_error(InvalidArgumentError, os.fsdecode(filename), "block_size must not be 0")
    checksum = 0
    with GFile(filename, "rb") as file:
        while piece := file.read(block_size):
            checksum = zlib.crc32(piece, checksum)
    return hex(checksum)


def _directory(path: Path) -> str:
    return os.fsdecode(path) or "."  # Programs pass on the "" that is a bare file name's directory.


def _as_listing_error(error: OSError) -> OpError:
    return translate(error, NotFoundError if isinstance(error, NotADirectoryError) else None)


def _transfer(operation: Callable[[], None], target: str, overwrite: bool) -> None:
    """Run a copy or rename, and raise the error that TensorFlow would."""
    with translating:
        try:
            operation()
        except FileExistsError as error:
            if overwrite:  # The target is a directory with something in it.
                raise translate(error, FailedPreconditionError) from None
            raise
        except OSError as error:
            # TensorFlow looks at the target first, so that is the fault it reports.
            about_paths = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL)
            if about_paths and not overwrite and exists(target):
                raise new_error(AlreadyExistsError, target) from None
            raise
