"""A JSON file that is one array, whose items are the samples."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tffs.datasets.formats.lines import MAX_LINE, Text
from tffs.formats.errors import DamagedAt, Refused

# Any JSON value, but for an object that goes on in the next line.
_SAMPLE_START = re.compile(rb'\{(?![ \t]*[\r\n])|[-\d"\[]|true|false|null')

_SPACE = re.compile(r"[ \t\r\n]*")
_ITEM_END = re.compile(r"[ \t\r\n]*([,\]])")


def is_array(head: bytes) -> bool:
    """Whether a .json file starts an array. If not, it must be JSON Lines."""
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")  # In any UTF.
    if start and not _SAMPLE_START.match(start):
        raise Refused(
            f"The file starts with {start[:16]!r}, so it is no JSON array or JSON Lines. Save its "
            "samples as an array, or pass lines=True"
        )
    return start.startswith(b"[")


def locate_items(text: Text) -> Iterator[tuple[int, int]]:
    """The offset and size of each item. Only about one item is in memory at a time."""
    decode, pieces = json.JSONDecoder().raw_decode, iter(text)
    buffer = next(pieces)
    position, count = buffer.index("[") + 1, 0
    text.advance(buffer[:position])
    while True:
        start = _SPACE.match(buffer, position).end()  # type: ignore[union-attr]
        if not count and (end := _ITEM_END.match(buffer, start)) and end[1] == "]":
            text.advance(buffer[position : end.end()])
            break
        try:
            stop = decode(buffer, start)[1]
            if not (end := _ITEM_END.match(buffer, stop)):
                raise json.JSONDecodeError("Expecting ',' or ']'", buffer, stop)
        except (ValueError, RecursionError) as error:
            # The item may only be unfinished. Doubling the buffer keeps the cost linear.
            more = _at_least(pieces, len(buffer) - position + 1)
            if not more or len(buffer) - position > MAX_LINE:
                text.advance(buffer[position : getattr(error, "pos", start)])
                cause = f"Item {count} is not valid JSON: {getattr(error, 'msg', error)}"
                raise DamagedAt(f"{cause}. Mend the file, or copy it anew", text.offset) from None
            buffer, position = buffer[position:] + more, 0
            continue
        yield text.offset, text.advance(buffer[position:stop])
        text.advance(end[0])
        position, count = end.end(), count + 1
        if end[1] == "]":
            break
    rest = buffer[end.end() :] + _at_least(pieces, MAX_LINE >> 8)
    if rest.strip():
        raise DamagedAt("More follows the JSON array. For JSON Lines, pass lines=True", text.offset)
    text.advance(rest)
    text.check_end()


def parse_item(encoding: str, data: bytes | memoryview) -> Any:
    return json.loads(str(data, encoding))


def _at_least(pieces: Iterator[str], length: int) -> str:
    """So many more characters, or all that are left."""
    found = []
    while length > 0 and (piece := next(pieces, None)) is not None:
        found.append(piece)
        length -= len(piece)
    return "".join(found)
