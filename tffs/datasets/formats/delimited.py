"""CSV and TSV. A row is a dict of strings under the header's names, so no value is converted."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from tffs.datasets.formats.lines import MAX_LINE, Text
from tffs.formats.errors import DamagedAt, Refused

Row = dict[str, object]

# Enough for a header whose names have line breaks.
_HEADER_LINES = 100

_WAY_OUT = "Mend the file, or pass its delimiter=. With no header or no quoting, pass lines=True"


def locate_rows(
    text: Text, delimiter: str | None, *, is_tsv: bool
) -> tuple[str, list[str], Iterator[tuple[int, int]]]:
    """The delimiter, the header, and the offset and size of each row that is not empty."""
    lines = text.lines()
    ahead = list(islice(lines, _HEADER_LINES))
    if ahead and (stated := re.fullmatch(r'"?sep=(.)"?\s*', ahead[0])):  # A line for Excel.
        text.advance(ahead.pop(0))
        delimiter = stated[1]
    delimiter = delimiter or _delimiter_of("".join(ahead), is_tsv)
    rows = _rows(text, chain(ahead, lines), delimiter)
    # Spreadsheets write unused rows too. But in a single column, "" or a space is a value.
    filled = (row for row in rows if "".join(row[2]).strip())
    header = next(filled, (0, 0, []))[2]
    rows = filled if len(header) > 1 else rows
    first = list(islice(rows, 1))
    for offset, _, fields in first:  # A bad first row means a bad header, and not one bad sample.
        _check_fields(header, fields, offset, "Remove any title above the header. ")
    return delimiter, header, ((offset, size) for offset, size, _ in chain(first, rows))


def columns_of(header: Sequence[str]) -> list[str]:
    """Spreadsheets write unused columns with no name. So does pandas its index, which is first."""
    return [name for place, name in enumerate(header) if name or not place]


def parse_row(
    layout: tuple[str, str, list[str]], columns: list[str], added: Row, data: bytes | memoryview
) -> Row:
    encoding, delimiter, header = layout
    fields = next(_reader(iter([str(data, encoding)]), delimiter))
    _check_fields(header, fields, 0)
    # Backwards, so that the first column keeps the name "".
    row = dict(zip(reversed(header[: len(fields)]), reversed(fields), strict=True))
    return {name: row[name] for name in columns} | added


def _delimiter_of(start: str, is_tsv: bool) -> str:
    """Spreadsheets write a .csv file with the delimiter of their country."""
    header = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "x", start).lstrip(" \r\n"), maxsplit=1)[0]
    found = [each for each in ",;\t|" if each in header]
    if is_tsv and ("\t" in found or not found):
        return "\t"
    if len(found) > 1:
        raise Refused(f"The first line has both {found[0]!r} and {found[1]!r}. {_WAY_OUT}")
    return found[0] if found else ","


def _rows(text: Text, lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    number, start, first_line = 0, text.offset, 1

    def counted() -> Iterator[str]:
        nonlocal number
        for line in lines:
            number += 1
            text.advance(line)
            yield line

    try:
        for fields in _reader(counted(), delimiter):
            if fields:
                yield start, text.offset - start, fields
            start, first_line = text.offset, number + 1
    except csv.Error as error:
        cause = f"The quotes of the row on line {first_line} are wrong: {error}. {_WAY_OUT}"
        raise DamagedAt(cause, start) from None
    text.check_end()


def _reader(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    # A document can be longer than the 128 KiB of the default, and only the process has a limit.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(lines, delimiter=delimiter, strict=True)


def _check_fields(header: list[str], fields: list[str], offset: int, hint: str = "") -> None:
    if len(fields) > len(header) or any(header[len(fields) :]):
        cause = f"has {len(fields)} fields, but the header has {len(header)}"
    elif any(field and not name for name, field in zip(header[1:], fields[1:], strict=False)):
        cause = "has a value in a column with no name"
    else:
        return
    raise DamagedAt(f"The row {fields!r:.80} {cause}. {hint}{_WAY_OUT}", offset)
