"""`open`: from a mode to the right file object."""

import codecs
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypedDict

from tffs.core.components import Components
from tffs.core.read import NotRegularFile, open_reader
from tffs.core.store import Location, PathLike, as_text
from tffs.core.write import TextWriter, UploadSession, Writer, check_file_target
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Condition

ReadBinary = Literal["rb", "br"]
WriteBinary = Literal["wb", "bw", "xb", "bx", "ab", "ba"]
ReadText = Literal["r", "rt", "tr"]
WriteText = Literal["w", "wt", "tw", "x", "xt", "tx", "a", "at", "ta"]


class TextOptions(TypedDict, total=False):
    encoding: str | None
    errors: str | None
    newline: str | None


if TYPE_CHECKING:  # Libraries ask for `BinaryIO`, which type checkers match only by inheritance.

    class BinaryReader(io.BufferedIOBase, BinaryIO):
        def peek(self, size: int = 0, /) -> bytes: ...

    class BinaryWriter(Writer, BinaryIO): ...


def open_file(
    core: Components,
    path: PathLike,
    mode: str,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> Any:
    name = as_text(path)
    kind, binary = _parse_mode(mode, name)
    if binary and (encoding, errors, newline) != (None, None, None):
        raise ValueError(f"A binary mode takes no encoding, errors or newline: {name!r}")
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise ValueError(f"Illegal newline value {newline!r}: {name!r}")
    if encoding not in (None, "locale"):
        codecs.lookup(encoding)  # Before anything is created.
    location = core.locate(name)
    text: io.TextIOWrapper
    if kind == "r":
        try:
            reader: Any = open_reader(core.snapshots, core.readers, location, name)
        except NotRegularFile as error:
            reader = error.as_stream()
        if binary:
            return reader
        text = io.TextIOWrapper(reader, encoding, errors, newline)
    else:
        session, size = start_upload(core, location, kind)
        writer = Writer(session, name, f"{kind}b", size)
        if binary:
            return writer
        text = TextWriter(writer, encoding, errors, newline)
    text.mode = mode  # type: ignore[misc]
    return text


def start_upload(
    core: Components, location: Location, kind: str, attributes: Mapping[str, Any] | None = None
) -> tuple[UploadSession, int]:
    """The upload behind a file of mode "w", "x" or "a", and the size that the file starts with."""
    check_file_target(location)
    if kind == "a":
        return core.copier.start_append(core.tasks, location, attributes)
    if kind == "x":
        _refuse_existing(location)
    return core.uploads.start(location, Condition(kind == "x", attributes=attributes)), 0


def _refuse_existing(location: Location) -> None:
    """Fail before the bytes are sent. The commit checks again, and it alone decides a race."""
    try:
        existing = location.find(fresh=True)
    except PermissionError:  # What S3 says of a missing key, to those who may not list.
        return
    if existing is not None:
        raise path_error(FileExistsError, location.path)


def _parse_mode(mode: str, name: str) -> tuple[str, bool]:
    """The mode's letter out of "rwxa", and whether it is binary."""
    if not isinstance(mode, str):
        raise TypeError(f"The mode must be a str, not {mode!r}: {name!r}")
    kinds = [letter for letter in mode if letter in "rwxa"]
    rest = "".join(letter for letter in mode if letter not in "rwxa")
    if len(kinds) != 1 or rest.replace("+", "", 1) not in ("", "b", "t"):
        raise ValueError(f"Invalid mode {mode!r}: {name!r}")
    if "+" in rest:
        raise path_error(UnsupportedError, name, "A file is open to read or to write, never both")
    return kinds[0], rest == "b"
