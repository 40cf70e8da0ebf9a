"""Text, as lines without their endings."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from tffs.datasets.formats import signatures
from tffs.formats.chunks import peek
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import DamagedAt, NeedsWholeFile, Refused

# In characters, which can take four bytes each.
MAX_LINE = 256 << 20

_JSON_LINES = re.compile(r"\.(jsonl?|ndjson)(\.(gz|zstd?|xz|bz2|lz4))?$", re.IGNORECASE)

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class Text:
    """A file's text, with its own line endings. A parser counts the bytes that it passes."""

    def __init__(self, chunks: Iterable[bytes], encoding: str | None) -> None:
        head, self._chunks = peek(chunks)
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        self.encoding = _MARKS[mark] if mark else encoding or _encoding_of(head)
        self.offset, self._size = len(mark), 0
        self._written_mark = len("".encode(self.encoding))

    def __iter__(self) -> Iterator[str]:
        for offset, text in _decode(self._chunks, self.encoding, translate=False):
            self._size = offset  # The last text is at the end of the file.
            yield text

    def lines(self) -> Iterator[str]:
        unfinished: list[str] = []
        for text in self:
            for line in io.StringIO(text, newline=""):
                unfinished.append(line)
                if line.endswith(("\n", "\r")):
                    yield "".join(unfinished)
                    unfinished.clear()
            if sum(map(len, unfinished)) > MAX_LINE:
                raise DamagedAt(f"A line runs over the limit of {MAX_LINE} characters", self._size)
        if unfinished:
            yield "".join(unfinished)

    def advance(self, text: str) -> int:
        """Moves `offset` past this text, and returns its bytes."""
        size = len(text.encode(self.encoding)) - self._written_mark
        self.offset += size
        return size

    def check_end(self) -> None:
        if self.offset != self._size:
            raise Refused(f"Samples cannot be located in {self.encoding}. Save the file as UTF-8")


def read_lines(
    chunks: Iterable[bytes], encoding: str | None, *, skip_blank: bool = False
) -> Iterator[str]:
    """Lines end at LF, CRLF or CR. With no `encoding`, a byte order mark or else UTF-8 applies."""
    found = chain.from_iterable(
        parse_maybe_compressed(chunks, lambda plain: _split(_decode(plain, encoding)))
    )
    return filter(str.strip, found) if skip_blank else found


def is_json_lines(name: str) -> bool:
    """Whether the name is that of JSON Lines, where blank lines are not samples."""
    return bool(_JSON_LINES.search(name))


def is_narrow(encoding: str) -> bool:
    """Whether lines end in ASCII's bytes, and so can be found without decoding them.

    Raises LookupError unless it is a text encoding.
    """
    return b"\r\n".decode(encoding, "replace") == "\r\n"


def is_text(head: bytes) -> bool:
    return 0 not in head or head.startswith(tuple(_MARKS))


def locate_lines(chunks: Iterable[bytes], *, skip_blank: bool) -> Iterator[tuple[int, int]]:
    """The offset and size of each line of a plain file in a narrow encoding, for `parse_line`."""
    head, chunks = _peek_text(chunks)
    if _encoding_of(head) != "utf-8":
        raise NeedsWholeFile
    offset = len(head) - len(head.removeprefix(codecs.BOM_UTF8))
    for block in _whole_lines(chain([next(chunks)[offset:]], chunks), offset):
        for line in block.splitlines(keepends=True):
            if not skip_blank or line.startswith(b"{") or line.decode(errors="replace").strip():
                yield offset, len(line)
            offset += len(line)


def parse_line(data: bytes | memoryview, encoding: str = "utf-8") -> str:
    try:
        return str(data, encoding).rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise DamagedAt(_not_text(encoding, error), error.start) from None


def _not_text(encoding: str, error: UnicodeDecodeError) -> str:
    return f"Not {encoding} text: {error.reason}. Pass the file's encoding="


def _peek_text(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head, rest = peek(chunks)
    signatures.refuse_pointer(head)
    if other := signatures.binary_format(head):
        raise Refused(f"The file is {other}, and not text. Unpack it, or use the dataset for it")
    return head, rest


def _whole_lines(chunks: Iterator[bytes], offset: int) -> Iterator[bytes]:
    """The data again, cut only at the ends of lines."""
    unfinished = bytearray()
    for chunk in chunks:
        # A last CR may be the first half of a CRLF.
        if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1:
            yield b"".join((unfinished, chunk[:end]))
            offset, unfinished = offset + len(unfinished) + end, bytearray()
        unfinished += chunk[end:]
        if len(unfinished) > MAX_LINE:
            raise DamagedAt(f"A line runs over the limit of {MAX_LINE} bytes", offset)
    yield bytes(unfinished)


def _split(texts: Iterator[tuple[int, str]]) -> Iterator[list[str]]:
    """Splits a chunk at a time, which is faster on short lines than iterating a text file.

    Iterating would also hold a line of any length before the limit could refuse it.
    """
    unfinished: list[str] = []
    length = 0
    for offset, text in texts:
        *lines, rest = text.split("\n")
        if length + len(lines[0] if lines else rest) > MAX_LINE:
            raise DamagedAt(f"A line runs over the limit of {MAX_LINE} characters", offset)
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished, length = [], 0
            yield lines
        unfinished.append(rest)
        length += len(rest)
    if last := "".join(unfinished):
        yield [last]


def _decode(
    chunks: Iterator[bytes], encoding: str | None, *, translate: bool = True
) -> Iterator[tuple[int, str]]:
    """The offset and the text of each chunk.

    This is the decoder inside `io.TextIOWrapper`, used directly so that an error has an offset.
    """
    head, chunks = _peek_text(chunks)
    encoding = encoding or _encoding_of(head)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate)
    end = 0
    started = False
    for chunk in chain(filter(None, chunks), [b""]):
        end += len(chunk)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            cause = _not_text(encoding, error)
            raise DamagedAt(cause, end - len(error.object) + error.start) from None
        except UnicodeError as error:
            raise DamagedAt(f"Not {encoding} text: {error}", end - len(chunk)) from None
        yield end - len(chunk), text if started else text.removeprefix("\ufeff")
        started = started or bool(text)


def _encoding_of(head: bytes) -> str:
    """Only a byte order mark overrides UTF-8. No one codec of Python's follows all five marks."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if 0 in head[:4]:  # UTF-16 would pass for UTF-8, with a NUL after each letter.
        cause = "A NUL byte: this is binary, or needs an encoding= such as 'utf-16-le'"
        raise DamagedAt(cause, head.index(0))
    return "utf-8"
