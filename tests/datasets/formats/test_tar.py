import gzip
import tarfile

import pytest

from tests.support.shards import in_chunks, tar_of
from tffs.datasets.formats.tar import read_samples
from tffs.formats.errors import DamagedAt, Refused

MEMBERS = [("a.jpg", b"J" * 600), ("a.cls", b"1"), ("b.jpg", b""), ("b.cls", b"2")]
SAMPLES = [
    {"__key__": "a", "jpg": b"J" * 600, "cls": b"1"},
    {"__key__": "b", "jpg": b"", "cls": b"2"},
]
END_OF_MEMBERS = 8 * 512


def read(data, chunk=1 << 18):
    return list(read_samples(in_chunks(data, chunk)))


def special(name, kind, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def with_field(archive, start, value, *, signed=False):
    """Change the first header, and mend its checksum."""
    header = bytearray(archive[:512])
    header[start : start + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(memoryview(header).cast("b" if signed else "B"))
    return bytes(header) + archive[512:]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("chunk", [3, 512, 1 << 18])
def test_each_dialect_reads_with_long_names(format, compress, chunk):
    key = "d" * 90 + "/v1.0/" + "é" * 30
    archive = tar_of([*MEMBERS, (f"{key}.Seg.PNG", b"p")], format)
    assert read(compress(archive), chunk) == [*SAMPLES, {"__key__": key, "seg.png": b"p"}]


def test_what_is_not_a_samples_file_is_skipped():
    clutter = ["._a.cls", "d/._a.cls", "d/.DS_Store", "README", "__MACOSX/a.jpg", "__meta__/a.json"]
    members = [
        special("d.1", tarfile.DIRTYPE),
        MEMBERS[0],
        *((name, b"x") for name in clutter),
        special("latest", tarfile.SYMTYPE, linkname="x" * 200),
        *MEMBERS[1:],
    ]
    assert read(tar_of(members)) == SAMPLES
    assert read(tar_of(members, tarfile.PAX_FORMAT, pax_headers={"comment": "x"})) == SAMPLES


def test_an_archive_with_no_members_has_no_samples():
    assert read(tar_of([])) == []


def test_joined_archives_are_read_to_the_end():
    padded = tar_of([("z.txt", b"z")])
    unpadded = tar_of(MEMBERS)[: END_OF_MEMBERS + 1024]
    last = {"__key__": "z", "txt": b"z"}
    assert read(unpadded + padded + unpadded) == [*SAMPLES, last, *SAMPLES]


def test_sizes_in_base_256_and_in_pax_headers_are_read():
    assert read(with_field(tar_of(MEMBERS), 124, b"\x80" + (600).to_bytes(11))) == SAMPLES
    info = special("a.txt", tarfile.REGTYPE, pax_headers={"size": "2"})
    archive = info.tobuf(tarfile.PAX_FORMAT) + b"hi".ljust(1536, b"\0")
    assert read(archive) == [{"__key__": "a", "txt": b"hi"}]


def test_a_checksum_of_signed_bytes_is_accepted():
    assert read(with_field(tar_of(MEMBERS), 265, "é".encode(), signed=True)) == SAMPLES


def test_a_name_that_looks_like_a_compression_signature_is_a_name():
    assert read(tar_of([("BZh91AY&SY.txt", b"")])) == [{"__key__": "BZh91AY&SY", "txt": b""}]


def test_a_cut_is_damage_even_between_members_and_yields_no_partial_sample():
    for cut in range(0, END_OF_MEMBERS + 512, 128):
        seen = []
        with pytest.raises(DamagedAt, match=r"cut short|ends inside"):
            seen.extend(read_samples([tar_of(MEMBERS)[:cut]]))
        assert seen in ([], SAMPLES[:1])


@pytest.mark.parametrize("damage", [b"?", bytes(512), bytes(1536)])
def test_a_damaged_or_zeroed_header_is_not_the_end(damage):
    archive = tar_of(MEMBERS)
    with pytest.raises(DamagedAt) as caught:
        read(archive[:1536] + damage + archive[1536 + len(damage) :])
    assert caught.value.offset == 1536


@pytest.mark.parametrize("size", [b"-0000000001\0", b"\xff" * 12, b"\x80" + b"\x7f" * 11])
def test_an_impossible_size_is_damage(size):
    with pytest.raises(DamagedAt):
        read(with_field(tar_of(MEMBERS), 124, size))


@pytest.mark.parametrize("record", [b"0 a=b\n", b"99 a=b\n", b"6 a=bc", b"path=x\n"])
def test_a_malformed_pax_header_is_damage(record):
    with pytest.raises(DamagedAt, match="PAX"):
        read(with_field(tar_of([("x", record), *MEMBERS]), 156, b"x"))


def test_one_name_twice_in_a_sample_is_damage():
    with pytest.raises(DamagedAt, match="'a' has 'jpg' twice"):
        read(tar_of([("a.jpg", b"1"), ("a.JPG", b"2")]))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("tail", [b"x", bytes(700) + b"x", b"x" * 512, tar_of(MEMBERS)[:1024]])
def test_bytes_after_the_end_are_damage(compress, tail):
    with pytest.raises(DamagedAt):
        read(compress(tar_of(MEMBERS) + tail))


def test_a_long_name_whose_member_is_gone_is_damage():
    with pytest.raises(DamagedAt, match="no member after it"):
        read(tar_of([("k" * 200 + ".txt", b"")])[:1024] + bytes(1024))


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([*MEMBERS, special("c.cls", b"M")], "'c.cls' has the tar type"),
        ([("0001", b"x"), ("0002", b"y")], "none is named"),
        (MEMBERS[::2] + MEMBERS[1::2], "'a' are not next to each other.*--sort=name"),
        ([MEMBERS[0], *MEMBERS[2:], MEMBERS[1]], "'a' are not next to each other"),
    ],
)
def test_files_that_would_be_lost_or_make_partial_samples_are_refused(members, cause):
    with pytest.raises(Refused, match=cause):
        read(tar_of(members))


def test_a_sparse_file_is_refused_rather_than_dropped():
    with pytest.raises(Refused, match=r"'c\.cls' is stored sparse"):
        read(tar_of([*MEMBERS, special("c.cls", tarfile.GNUTYPE_SPARSE)]))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_link_has_the_bytes_of_its_file(format, compress):
    blob = "blobs/" + "f" * 150
    members = [
        *MEMBERS,
        special("d/hard.cls", tarfile.LNKTYPE, linkname="./a.cls"),
        special("d/soft.cls", tarfile.SYMTYPE, linkname="../b.cls"),
        special("d/twice.cls", tarfile.SYMTYPE, linkname="hard.cls"),
        special("ahead.cls", tarfile.SYMTYPE, linkname=blob),
        (blob, b"3"),
    ]
    linked = [("d/hard", b"1"), ("d/soft", b"2"), ("d/twice", b"1"), ("ahead", b"3")]
    expected = SAMPLES + [{"__key__": key, "cls": data} for key, data in linked]
    assert read(compress(tar_of(members, format)), 100) == expected


def test_a_link_stays_inside_its_own_one_of_joined_archives():
    link = special("c.cls", tarfile.LNKTYPE, linkname="a.cls")
    joined = tar_of([("a.cls", b"1"), link]) + tar_of([("a.cls", b"2"), link])
    assert [sample["cls"] for sample in read(joined)] == [b"1", b"1", b"2", b"2"]


@pytest.mark.parametrize("target", ["missing.cls", "c.cls", "/a.cls", "../a.cls"])
def test_a_link_to_no_file_of_the_archive_is_refused_rather_than_dropped(target):
    with pytest.raises(Refused, match=r"'c\.cls' is a link.*--dereference"):
        read(tar_of([*MEMBERS, special("c.cls", tarfile.SYMTYPE, linkname=target)]))


def test_a_key_may_come_again_for_another_whole_sample():
    again = {"__key__": "a", "png": b"P", "cls": b"3"}
    assert read(tar_of([*MEMBERS, ("a.png", b"P"), ("a.cls", b"3")])) == [*SAMPLES, again]
