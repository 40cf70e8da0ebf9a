"""Fuzzes the parsers of dataset files: `python -m tests.stress.fuzz.fuzz_dataset_formats tar`.

Needs atheris. Further arguments go to libFuzzer, which stops after a minute unless told otherwise.
Besides raising only its own errors, a parser must give one result however its input is chunked.
"""

import gzip
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tffs.formats"]):
    from tffs.datasets.formats import example, lines, tar, tfrecord
    from tffs.formats import errors

from tests.support.shards import in_chunks, tar_of, tfrecord_of

RECORDS = (Path(__file__).parents[2] / "fixtures" / "records" / "plain.tfrecord").read_bytes()


def outcome(parse, pieces):
    try:
        return list(parse(pieces))
    except (errors.DamagedAt, errors.Refused):
        return None


def check(parse, data):
    assert outcome(parse, [data]) == outcome(parse, in_chunks(data, len(data) % 61 + 1))


def fuzz_tfrecord(data):
    check(tfrecord.read_records, data)
    payloads = data.split(b"\n")
    assert list(tfrecord.read_records([tfrecord_of(payloads)])) == payloads


def fuzz_example(data):
    try:
        features = example.parse_example(data)
    except ValueError as error:
        assert "not a tf.train.Example" in str(error)
    else:
        assert all(isinstance(name, str) for name in features)


def fuzz_tar(data):
    # Checksums are mended, or no mutation of a header would get past them.
    blocks = [bytearray(block) for block in in_chunks(data, 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:156] = b"%06o\0 " % sum(block)
    check(tar.read_samples, b"".join(blocks))


def fuzz_lines(data):
    for encoding in (None, "utf-16", "utf-8-sig", "shift_jis"):
        check(lambda pieces, encoding=encoding: lines.read_lines(pieces, encoding), data)


def tar_seeds():
    members = [("d" * 101 + "/a.txt", b"a"), ("é.cls", b"1"), ("é.jpg", b"")]
    formats = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    return [tar_of(members, format).rstrip(b"\0") + bytes(1200) for format in formats]


TEXT = "one\r\ntwo é\n\nthree\r" * 40
TARGETS = {
    "tfrecord": (fuzz_tfrecord, [RECORDS, gzip.compress(RECORDS) * 2, zlib.compress(RECORDS)]),
    "example": (fuzz_example, list(tfrecord.read_records([RECORDS]))),
    "tar": (fuzz_tar, [*tar_seeds(), gzip.compress(tar_seeds()[0])]),
    "lines": (fuzz_lines, [TEXT.encode(), TEXT.encode("utf-16"), gzip.compress(TEXT.encode())]),
}

if __name__ == "__main__":
    target, seeds = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-max_total_time=60", *sys.argv[2:]], target)
        atheris.Fuzz()
