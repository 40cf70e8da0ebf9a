"""Checkpoints built by hand, for cases that no real library would write."""

import io
import pickle

import cramjam

from tests.support.tensors import zip_of
from tffs.checkpoints.formats.tensorflow import sorted_table
from tffs.formats.crc import masked_crc32c


def pickled(value):
    """The opcodes that push a plain value, without a memo."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 2)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def call(name, *arguments):
    module, _, attribute = name.rpartition(".")
    return f"c{module}\n{attribute}\n(".encode() + b"".join(arguments) + b"tR"


def tensor(shape, strides, *, offset=0, count=4, key="0"):
    storage = b"(" + pickled("storage") + b"ctorch\nFloatStorage\n"
    storage += pickled(key) + pickled("cuda:0") + pickled(count) + b"tQ"
    return call("torch._utils._rebuild_tensor_v2", storage, *map(pickled, (offset, shape, strides)))


def torch_file(opcodes, storage=bytes(16), **more):
    members = {"m/data.pkl": b"\x80\x02" + opcodes + b".", "m/data/0": storage}
    return zip_of(members | {f"m/{name}": data for name, data in more.items()})


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def message(**fields):
    """Protobuf from f1=..., f2=...: a number, bytes, or a list of either."""
    parts = []
    for name, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [varint(int(name[1:]) << 3), varint(value)]
            else:
                parts += [varint(int(name[1:]) << 3 | 2), varint(len(value)), value]
    return b"".join(parts)


def record(shape, offset, size, *, dtype=1, data=b"", **more):
    dimensions = message(f2=[message(f1=length) for length in shape])
    crc = varint(6 << 3 | 5) + masked_crc32c(data).to_bytes(4, "little")  # A fixed32.
    return message(f1=dtype, f2=dimensions, f4=offset, f5=size, **more) + crc


def block(pairs):
    entries = (b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
    return b"".join(entries) + bytes(4) + (1).to_bytes(4, "little")


def table_around(body, compression=0):
    def sealed(data):
        return data + masked_crc32c(data).to_bytes(4, "little")

    first = sealed(body + bytes([compression]))
    index = block([(b"\xff", varint(0) + varint(len(body)))])
    footer = (b"\0\0" + varint(len(first)) + varint(len(index))).ljust(40, b"\0")
    return first + sealed(index + b"\0") + footer + sorted_table.MAGIC


def tf_index(records, *, header=b"\x08\x01", snappy=False):
    body = block([(b"", header), *sorted(records.items())])
    return table_around(bytes(cramjam.snappy.compress_raw(body)) if snappy else body, int(snappy))
