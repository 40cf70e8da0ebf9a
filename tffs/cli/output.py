"""What the commands show: names, sizes, tables and errors."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence

import click

from tffs.cli.progress import clear_bars
from tffs.errors import escaped, hide_secrets

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# What the library calls an S3 option, and what it is called here, in errors too.
S3_FLAGS = {
    "anonymous": "--no-sign-request",
    "region_name": "--region",
    "profile_name": "--profile",
    "endpoint_url": "--endpoint-url",
}


def shown(name: str) -> str:
    """A name for standard output, without a URL's secrets. It is escaped only for a terminal."""
    name = hide_secrets(name)
    return escaped(name) if sys.stdout.isatty() else name


def format_size(size: int) -> str:
    amount = float(size)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if amount < 1023.95 or unit == "PiB":
            break
        amount /= 1024
    return f"{size} B" if unit == "B" else f"{amount:.1f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding
    for line in lines:
        try:
            data = line.encode(encoding, "surrogateescape")
        except UnicodeEncodeError:
            data = line.encode(encoding, "backslashreplace")
        sys.stdout.buffer.write(data + b"\n")
    sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    print_lines([json.dumps(value, indent=2 if sys.stdout.isatty() else None)])


def print_table(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """`alignments` has a "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if widths and alignments[-1] == "<":
        widths[-1] = 0
    print_lines(
        "  ".join(
            f"{cell:{alignment}{width or ''}}"
            for cell, alignment, width in zip(row, alignments, widths, strict=True)
        )
        for row in rows
    )


def with_flags(message: str) -> str:
    for name, flag in S3_FLAGS.items():
        message = message.replace(f"S3 option {name}", f"option {flag}")
    return message


def complain(message: str) -> None:
    clear_bars()
    sys.stderr.write(f"tffs: {escaped(hide_secrets(with_flags(message)))}\n")


def report(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        paths = [
            str(path) or "''" for path in (error.filename, error.filename2) if path is not None
        ]
        complain(": ".join([" -> ".join(paths), error.strerror] if paths else [error.strerror]))
    elif isinstance(error, OSError | ValueError):
        complain(str(error))
    else:
        complain(f"{type(error).__name__}: {error}")


def is_closed_pipe(error: Exception) -> bool:
    return isinstance(error, BrokenPipeError) and "://" not in str(error.filename)


class Failures:
    """Lets a command go on to its other operands after one has failed, as coreutils do."""

    def __init__(self) -> None:
        self._any = False

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and (error.filename is None or is_closed_pipe(error)):
                raise  # Standard output has failed, and will again.
            self._any = True
            report(error)

    def exit_if_any(self) -> None:
        if self._any:
            raise click.exceptions.Exit(1)
