"""`open`: from a mode to the right file object."""

import codecs
import io
import os
from typing import Any

from tffs.core.engine import Engine, NotRegularFile
from tffs.core.reader import open_reader
from tffs.core.stores import PathLike, as_text
from tffs.core.writer import TextWriter, open_writer
from tffs.errors import UnsupportedError, path_error


def open_file(
    engine: Engine,
    path: PathLike,
    mode: str,
    encoding: str | None,
    errors: str | None,
    newline: str | None,
) -> Any:
    name = as_text(path)
    kind, binary = _parse_mode(mode, name)
    if binary and (encoding, errors, newline) != (None, None, None):
        raise ValueError(f"A binary mode takes no encoding, errors or newline: {name!r}")
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise ValueError(f"Illegal newline value {newline!r}: {name!r}")
    if encoding not in (None, "locale"):
        codecs.lookup(encoding)  # Before anything is created.
    location = engine.locate(name)
    text: io.TextIOWrapper
    if kind == "r":
        try:
            reader: Any = open_reader(engine, location, name)
        except NotRegularFile as error:
            reader = open_pipe(error)
        if binary:
            return reader
        text = io.TextIOWrapper(reader, encoding, errors, newline)
    else:
        writer = open_writer(engine, location, name, kind)
        if binary:
            return writer
        text = TextWriter(writer, encoding, errors, newline)
    text.mode = mode  # type: ignore[misc]
    return text


def open_pipe(refusal: NotRegularFile) -> io.BufferedReader:
    """Read a pipe or device as built-in `open` does. Opening it again could lose its bytes."""
    with refusal.source as source:
        raw = io.FileIO(os.dup(source.descriptor))
        raw.name = source.path
        return io.BufferedReader(raw)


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
