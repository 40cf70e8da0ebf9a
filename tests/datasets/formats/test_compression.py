import bz2
import gzip
import lzma
import sys

import lz4.frame
import pytest

from tests.support.filesystems import noise
from tests.support.shards import in_chunks, tar_of, tfrecord_of
from tffs.datasets.formats.lines import read_lines
from tffs.datasets.formats.tar import read_samples
from tffs.datasets.formats.tfrecord import read_records
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import DamagedAt, Refused

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DATA = b"one\ntwo\n" * 100


@pytest.fixture(params=[gzip, zstd, lzma, bz2, lz4.frame], ids=lambda module: module.__name__)
def compress(request):
    return request.param.compress


def read(data, chunk=1 << 18):
    return b"".join(parse_maybe_compressed(in_chunks(data, chunk), iter))


def skippable(data):
    return b"\x50\x2a\x4d\x18" + len(data).to_bytes(4, "little") + data


def test_every_format_may_be_compressed(compress):
    assert list(read_lines([compress(b"a\nb\n")], None)) == ["a", "b"]
    assert list(read_records([compress(tfrecord_of([b"a"]))])) == [b"a"]
    samples = read_samples([compress(tar_of([("a.txt", b"a")]))])
    assert list(samples) == [{"__key__": "a", "txt": b"a"}]


@pytest.mark.parametrize("chunk", [1, 7, 1 << 18])
def test_joined_and_padded_streams_are_read_to_the_end(compress, chunk):
    streams = [compress(b""), compress(noise(600)), bytes(4), compress(DATA), bytes(600)]
    assert read(b"".join(streams), chunk) == noise(600) + DATA


@pytest.mark.parametrize("size", [256 << 10, 700_000])
def test_a_stream_may_end_after_any_step_of_decompression(compress, size):
    data = noise(1000) + bytes(size - 1000)
    assert read(compress(data) * 2) == data * 2


def test_every_cut_inside_a_stream_is_damage(compress):
    stream = compress(DATA)
    for cut in {*range(10, 2 * len(stream))} - {len(stream)}:
        with pytest.raises(DamagedAt, match="cut short") as caught:
            read((stream * 2)[:cut])
        assert caught.value.offset == cut


@pytest.mark.parametrize("tail", [b"\n", b"x" * 100, bytes(100) + b"x"])
def test_bytes_after_the_last_stream_are_damage(compress, tail):
    with pytest.raises(DamagedAt):
        read(compress(DATA) + tail)


def test_well_compressed_data_comes_a_little_at_a_time(compress):
    chunks = parse_maybe_compressed([compress(bytes(4 << 20))], iter)
    assert max(map(len, chunks)) <= 256 << 10


@pytest.mark.parametrize("module", [zstd, lz4.frame])
@pytest.mark.parametrize("chunk", [1, 1000])
def test_skippable_frames_are_passed_over(module, chunk):
    assert (
        read((skippable(b"note") + module.compress(DATA)) * 2 + skippable(b""), chunk) == DATA * 2
    )


def test_zstandard_may_have_the_longest_window():
    # As `zstd --long=31` writes from a pipe: a window of 2 GiB, and then one raw block.
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + (len(DATA) << 3 | 1).to_bytes(3, "little") + DATA
    assert read(frame) == DATA


@pytest.mark.parametrize(("start", "name"), [(b"PK\x03\x04", "zip"), (b"\x02\x21\x4c\x18", "LZ4")])
def test_another_compression_is_named(start, name):
    with pytest.raises(Refused, match=name):
        read(start + bytes(20))
