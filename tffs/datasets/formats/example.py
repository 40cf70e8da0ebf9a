"""`tf.train.Example` and `tf.train.SequenceExample`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tffs.formats.protobuf import BYTES, FIXED32, VARINT, fields, read_varint

# The fields of a Feature.
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3

# Below this many bytes, a loop decodes varints faster than NumPy can get started.
_FEW_BYTES = 48


def parse_example(record: bytes) -> dict[str, Any]:
    """Decode an Example or a SequenceExample, with no schema.

    A feature is a list of bytes, or a flat float32 or int64 array. A SequenceExample's feature
    list is a list of those, one for each step, and is named "feature_lists/NAME" if the context
    has its name too. Raises ValueError if the record is neither message.
    """
    view = memoryview(record).cast("B")
    features: dict[str, Any] = {}
    sequences: dict[str, Any] = {}
    try:
        parts = [(number, part) for number in (1, 2) for part in _messages(view, number)]
        if view and not parts:
            raise ValueError("It has no features")
        for number, part in parts:
            for name, value in _entries(part):
                if number == 1:
                    features[name] = _feature(value)
                else:
                    sequences[name] = [_feature(step) for step in _messages(value, 1)]
    except ValueError as error:
        raise ValueError(f"The record is not a tf.train.Example: {error}") from None
    for name, steps in sequences.items():
        features[f"feature_lists/{name}" if name in features else name] = steps
    return features


def encode_example(features: Mapping[str, Any]) -> bytes:
    """An Example of bytes, text, integers and floats, each alone or in a list or an array."""
    entries = []
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"A feature's name must be a str, not {name!r}")
        entries.append(_field(1, _field(1, name.encode()) + _field(2, _encode(name, value))))
    return _field(1, b"".join(entries))


def _messages(message: memoryview, wanted: int) -> Iterator[memoryview]:
    for number, wire_type, value in fields(message):
        if number == wanted:
            if wire_type != BYTES:
                raise ValueError(f"Field {number} has the wrong type")
            yield value


def _entries(mapping: memoryview) -> Iterator[tuple[str, memoryview]]:
    for entry in _messages(mapping, 1):
        name, value = "", entry[:0]
        for number, wire_type, item in fields(entry):
            if number <= 2 and wire_type != BYTES:
                raise ValueError(f"Field {number} has the wrong type")
            if number == 1:
                name = str(item, "utf-8")
            elif number == 2:
                value = item
        yield name, value


def _feature(feature: memoryview) -> Any:
    kind = _BYTES_LIST
    lists: list[memoryview] = []
    for number, wire_type, value in fields(feature):
        if number <= _INT64_LIST:
            if wire_type != BYTES:
                raise ValueError(f"Field {number} has the wrong type")
            if number != kind:  # The last kind wins, and lists of one kind add up.
                kind, lists = number, []
            lists.append(value)
    if kind == _BYTES_LIST:
        return [bytes(item) for values in lists for item in _messages(values, 1)]
    packed = b"".join(run for values in lists for run in _runs(values, kind))
    return np.frombuffer(packed, "<f4").astype(np.float32) if kind == _FLOAT_LIST else _ints(packed)


def _runs(values: memoryview, kind: int) -> Iterator[bytes | memoryview]:
    """A list's numbers in packed form, however they were stored."""
    for number, wire_type, value in fields(values):
        if number != 1:
            continue
        if wire_type == BYTES:
            if len(value) % 4 if kind == _FLOAT_LIST else value and value[-1] > 0x7F:
                raise ValueError("A list ends inside a number")
            yield value
        elif (kind, wire_type) == (_FLOAT_LIST, FIXED32):
            yield value.to_bytes(4, "little")
        elif (kind, wire_type) == (_INT64_LIST, VARINT):
            yield _varint(value)
        else:
            raise ValueError("A list holds a number of the wrong type")


def _ints(packed: bytes) -> Any:
    if len(packed) < _FEW_BYTES:
        numbers, position = [], 0
        while position < len(packed):
            number, position = read_varint(packed, position)
            numbers.append(number)
        return np.array(numbers, np.uint64).view(np.int64)
    data = np.frombuffer(packed, np.uint8)
    lengths = np.diff(ends := np.flatnonzero(data < 0x80) + 1, prepend=0)
    if lengths.max() > 10:
        raise ValueError("A number is longer than 10 bytes")
    starts = ends - lengths
    shifts = 7 * (np.arange(len(data)) - np.repeat(starts, lengths))
    groups = (data & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.add.reduceat(groups, starts).view(np.int64)


def _encode(name: str, value: Any) -> bytes:
    strings = str | bytes | bytearray | memoryview
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO":
        value = value.ravel().tolist()
    items = [value] if isinstance(value, strings) else value
    if isinstance(items, list | tuple) and any(isinstance(item, strings) for item in items):
        if not all(isinstance(item, strings) for item in items):
            raise TypeError(f"The feature {name!r} mixes strings with other values")
        encoded = (item.encode() if isinstance(item, str) else bytes(item) for item in items)
        return _field(_BYTES_LIST, b"".join(_field(1, item) for item in encoded))
    if isinstance(items, list | tuple) and not items:
        return b""  # A Feature of no kind, which fits any schema.
    array = np.asarray(value).ravel()
    # Asked of the items too, because NumPy turns a mix of large and negative integers into floats.
    is_integer = array.dtype.kind in "biu" or (
        isinstance(items, list | tuple) and all(isinstance(item, int) for item in items)
    )
    if is_integer:
        numbers = array.tolist() if array.dtype.kind in "biu" else items
        if not all(-(1 << 63) <= number < 1 << 63 for number in numbers):
            raise ValueError(f"The feature {name!r} has an integer that does not fit in int64")
        return _field(_INT64_LIST, _field(1, b"".join(_varint(n % (1 << 64)) for n in numbers)))
    if array.dtype.kind == "f":
        return _field(_FLOAT_LIST, _field(1, array.astype("<f4").tobytes()))
    raise TypeError(f"The feature {name!r} must hold bytes, str, int64 or float, not {value!r:.80}")


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | BYTES) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
