"""`tf.train.Example` and `tf.train.SequenceExample`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tffs.formats.errors import Damaged
from tffs.formats.messages import Schema

# An Example is a SequenceExample with no feature lists. TensorFlow's two maps are declared as the
# repeated entries that they are stored as, which keeps the features in order.
_SCHEMA = Schema(
    Example={1: "Features features", 2: "FeatureLists feature_lists"},
    Features={1: "repeated NamedFeature entries"},
    NamedFeature={1: "string name", 2: "Feature feature"},
    FeatureLists={1: "repeated NamedFeatureList entries"},
    NamedFeatureList={1: "string name", 2: "FeatureList feature_list"},
    FeatureList={1: "repeated Feature steps"},
    Feature={1: "oneof Strings strings", 2: "oneof Floats floats", 3: "oneof Integers integers"},
    Strings={1: "repeated bytes values"},
    Floats={1: "repeated float values"},
    Integers={1: "repeated int64 values"},
)


def parse_example(record: bytes) -> dict[str, Any]:
    """Decode an Example or a SequenceExample, with no schema.

    A feature is a list of bytes, or a flat float32 or int64 array. A SequenceExample's feature
    list is a list of those, one for each step, and is named "feature_lists/NAME" if the context
    has its name too. Raises ValueError if the record is neither message.
    """
    data = memoryview(record).cast("B")
    try:
        example = _SCHEMA.parse("Example", data)
        if data and not example.ListFields():
            raise Damaged("It has no features")
    except Damaged as damage:
        raise ValueError(f"The record is not a tf.train.Example: {damage}") from None
    features = {entry.name: _values(entry.feature) for entry in example.features.entries}
    sequences = {entry.name: entry.feature_list.steps for entry in example.feature_lists.entries}
    for name, steps in sequences.items():
        features[f"feature_lists/{name}" if name in features else name] = list(map(_values, steps))
    return features


def encode_example(features: Mapping[str, Any]) -> bytes:
    """An Example of bytes, text, integers and floats, each alone or in a list or an array."""
    example = _SCHEMA.new("Example")
    example.features.SetInParent()
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"A feature's name must be a str, not {name!r}")
        example.features.entries.add(name=name, feature=_feature(name, value))
    return bytes(example.SerializeToString())


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "floats":
        return _unpack_floats(feature.floats)
    if kind == "integers":
        return np.array(feature.integers.values, np.int64)
    return list(feature.strings.values)


def _feature(name: str, value: Any) -> dict[str, Any]:
    """The fields of the Feature that holds `value`."""
    strings = str | bytes | bytearray | memoryview
    if isinstance(value, np.ndarray) and value.dtype.kind in "SUO":
        value = value.ravel().tolist()
    items = [value] if isinstance(value, strings) else value
    if isinstance(items, list | tuple) and any(isinstance(item, strings) for item in items):
        if not all(isinstance(item, strings) for item in items):
            raise TypeError(f"The feature {name!r} mixes strings with other values")
        encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
        return {"strings": {"values": encoded}}
    if isinstance(items, list | tuple) and not items:
        return {}  # A Feature of no kind, which fits any schema.
    array = np.asarray(value).ravel()
    # Asked of the items too, because NumPy turns a mix of large and negative integers into floats.
    is_integer = array.dtype.kind in "biu" or (
        isinstance(items, list | tuple) and all(isinstance(item, int) for item in items)
    )
    if is_integer:
        numbers = list(map(int, array.tolist() if array.dtype.kind in "biu" else items))
        if not all(-(1 << 63) <= number < 1 << 63 for number in numbers):
            raise ValueError(f"The feature {name!r} has an integer that does not fit in int64")
        return {"integers": {"values": numbers}}
    if array.dtype.kind == "f":
        return {"floats": _pack_floats(array)}
    raise TypeError(f"The feature {name!r} must hold bytes, str, int64 or float, not {value!r:.80}")


def _unpack_floats(floats: Any) -> Any:
    """Reads the bytes that end the serialized list. Item by item is up to 100 times slower."""
    floats.DiscardUnknownFields()
    data, count = floats.SerializeToString(), len(floats.values)
    return np.frombuffer(data, "<f4", count, len(data) - 4 * count).astype(np.float32)


def _pack_floats(array: Any) -> Any:
    """Packed floats are stored just as one string of their bytes is."""
    as_string = _SCHEMA.new("Strings")
    as_string.values.append(array.astype("<f4").tobytes())
    return _SCHEMA.parse("Floats", as_string.SerializeToString())
