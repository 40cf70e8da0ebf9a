import subprocess
import sys

import pytest

from tffs.formats.errors import Damaged
from tffs.formats.messages import Schema

SCHEMA = Schema(
    Shape={1: "repeated Axis axes", 2: "oneof string name", 3: "oneof fixed32 code"},
    Axis={1: "int64 size"},
)


def test_a_message_survives_a_round_trip():
    shape = SCHEMA.new("Shape")
    shape.axes.add(size=-1)
    shape.code = 0
    parsed = SCHEMA.parse("Shape", memoryview(shape.SerializeToString()))
    assert ([axis.size for axis in parsed.axes], parsed.WhichOneof("kind")) == ([-1], "code")


def test_two_schemas_may_give_one_name_to_different_messages():
    assert Schema(Axis={1: "bool size"}).parse("Axis", b"\x08\x05").size is True
    assert SCHEMA.parse("Axis", b"\x08\x05").size == 5


@pytest.mark.parametrize("data", [b"\x0a\x05\x08", b"\x12\x01\xff", b"\x00\x00"])
def test_bad_bytes_are_damage(data):
    with pytest.raises(Damaged):
        SCHEMA.parse("Shape", data)


def test_protobuf_is_not_imported_until_a_message_is_used():
    code = "import sys, tffs.datasets; assert 'google.protobuf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
