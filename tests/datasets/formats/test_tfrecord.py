import gzip
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shards import in_chunks, tfrecord_of
from tffs.datasets.formats.tfrecord import read_records
from tffs.formats.crc import masked_crc32c
from tffs.formats.errors import DamagedAt

FIXTURES = Path(__file__).parents[2] / "fixtures" / "records"
PAYLOADS = [b"first", b"", b"third" * 9]


def read(data, chunk=1 << 18):
    return list(read_records(in_chunks(data, chunk)))


def test_records_are_framed_as_tensorflow_frames_them():
    assert tfrecord_of([b""]).hex() == "000000000000000029039807d8ea82a2"
    assert tfrecord_of([b"abc"]).hex() == "0300000000000000b099490e6162636e57f121"


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib"])
def test_reads_what_tensorflow_wrote(name):
    records = read((FIXTURES / f"{name}.tfrecord").read_bytes())
    assert len(records) == 3
    assert tfrecord_of(records) == (FIXTURES / "plain.tfrecord").read_bytes()


@given(
    st.lists(st.binary(max_size=700)),
    st.sampled_from([bytes, gzip.compress, zlib.compress]),
    st.integers(1, 900),
)
def test_records_survive_any_chunking_and_compression(payloads, compress, chunk):
    assert read(compress(tfrecord_of(payloads)), chunk) == payloads


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_a_compression_signature_is_a_length(length):
    assert read(tfrecord_of([bytes(length)])) == [bytes(length)]


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_joined_and_padded_streams_are_read_to_the_end(compress, chunk):
    stream = compress(tfrecord_of(PAYLOADS))
    assert read(stream + compress(b"") + stream + bytes(600), chunk) == PAYLOADS * 2


def test_a_cut_inside_a_record_names_where_the_record_starts():
    data = tfrecord_of(PAYLOADS)
    starts = [len(tfrecord_of(PAYLOADS[:count])) for count in range(3)]
    for cut in set(range(len(data))) - set(starts):
        with pytest.raises(DamagedAt) as caught:
            read(data[:cut])
        assert caught.value.offset == max(start for start in starts if start < cut)


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_every_cut_of_a_compressed_file_is_damage(compress):
    data = compress(tfrecord_of(PAYLOADS))
    for cut in range(1, len(data)):
        with pytest.raises(DamagedAt):
            read(data[:cut])


def test_every_flipped_byte_is_damage():
    data = tfrecord_of(PAYLOADS)
    for position in range(len(data)):
        with pytest.raises(DamagedAt):
            read(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])


def test_an_offset_inside_compressed_data_says_so():
    with pytest.raises(DamagedAt, match="offset 21 of the decompressed data"):
        read(gzip.compress(tfrecord_of(PAYLOADS)[:25]))


@pytest.mark.parametrize(("size", "cause"), [(2**31, "ends inside"), (2**31 + 1, "over the limit")])
def test_a_huge_length_allocates_nothing(size, cause):
    length = struct.pack("<Q", size)
    with pytest.raises(DamagedAt, match=cause):
        read(length + struct.pack("<I", masked_crc32c(length)) + b"short")


def test_well_compressed_data_is_inflated_a_little_at_a_time():
    data = gzip.compress(tfrecord_of([bytes(1 << 16)]) * 400, 1)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records([data])) == 400
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("tail", [b"\0", b"\n", bytes(16), b"x" * 40])
def test_bytes_after_the_last_record_are_damage(tail):
    with pytest.raises(DamagedAt) as caught:
        read(tfrecord_of(PAYLOADS) + tail)
    assert caught.value.offset == len(tfrecord_of(PAYLOADS))
