from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tffs.datasets.formats.example import encode_example, parse_example
from tffs.datasets.formats.tfrecord import read_records

FIXTURE = Path(__file__).parents[2] / "fixtures" / "records" / "plain.tfrecord"


def field(number, *parts):
    return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)


def entry(name, *value):
    return field(1, field(1, name), field(2, *value))


def test_decodes_what_tensorflow_wrote():
    example, sequence, empty = map(parse_example, read_records([FIXTURE.read_bytes()]))
    assert set(example) == {"label", "score", "name"}
    for features in (example, sequence):
        assert features["label"].tolist() == [7, -1, 2**63 - 1]
        assert features["score"].tolist() == [0.5, -2.0]
        assert features["name"] == [b"cat", b""]
        assert (features["label"].dtype, features["score"].dtype) == (np.int64, np.float32)
        assert features["label"].flags.writeable and features["score"].flags.writeable
    assert [step.tolist() for step in sequence["steps"]] == [[1, 2], []]
    assert empty == {}


def test_encodes_as_tensorflow_does():
    assert encode_example({"a": 1}).hex() == "0a0c0a0a0a016112051a030a0101"


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=40),
    st.lists(st.floats(width=32, allow_nan=False), min_size=1),
    st.lists(st.binary(max_size=200)),
)
def test_values_survive_a_round_trip(ints, floats, strings):
    features = parse_example(encode_example({"i": ints, "f": floats, "é": strings}))
    assert (features["i"].tolist(), features["f"].tolist()) == (ints, floats)
    assert features["é"] == strings


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("é", ["é".encode()]),
        (b"a\0", [b"a\0"]),
        (True, [1]),
        (np.float64(1.5), [1.5]),
        (np.arange(4, dtype="u1").reshape(2, 2), [0, 1, 2, 3]),
        (np.array(["a", "b"]), [b"a", b"b"]),
    ],
)
def test_scalars_text_and_arrays_become_flat_features(value, expected):
    assert list(parse_example(encode_example({"x": value}))["x"]) == expected


@pytest.mark.parametrize("value", [None, [b"a", 1], 2**63, [2**63, -1], [2**70], 1j, {"a": 1}])
def test_a_value_that_no_feature_can_hold_is_refused_by_name(value):
    with pytest.raises((TypeError, ValueError), match="'x'"):
        encode_example({"x": value})


def test_unpacked_numbers_and_several_runs_add_up():
    ints = field(3, b"\x08\x01", field(1, b"\x02\x03"), field(1, b"\x04"))
    floats = field(2, b"\x0d\x00\x00\x80\x3f", field(1, b"\x00\x00\x00\x40"))
    features = parse_example(field(1, entry(b"i", ints), entry(b"f", floats)))
    assert (features["i"].tolist(), features["f"].tolist()) == ([1, 2, 3, 4], [1.0, 2.0])


def test_the_last_duplicate_wins_and_unknown_fields_are_skipped():
    first, last = (entry(b"a", field(1, field(1, text))) for text in (b"old", b"new"))
    assert parse_example(field(1, first, last) + field(9, b"?")) == {"a": [b"new"]}


def test_a_feature_list_never_hides_a_context_feature():
    feature = field(1, field(1, b"x"))
    record = field(1, entry(b"a", feature)) + field(2, entry(b"a", field(1, feature)))
    assert parse_example(record) == {"a": [b"x"], "feature_lists/a": [[b"x"]]}


@pytest.mark.parametrize(
    "record",
    [
        b"plain text",
        b"\x08\x01",
        field(9, b"another message"),
        encode_example({"a": 1})[:-1],
        field(1, entry(b"\xff", b"")),
        field(1, entry(b"a", field(2, field(1, b"abc")))),
        field(1, entry(b"a", field(3, field(1, b"\x80"), field(1, b"\x01")))),
        field(1, entry(b"a", field(3, field(1, b"\x80" * 60 + b"\x01")))),
    ],
)
def test_other_bytes_are_refused(record):
    with pytest.raises(ValueError, match=r"not a tf\.train\.Example"):
        parse_example(record)
