"""The bytes of small dataset files."""

import io
import tarfile

from tffs.datasets.formats import tfrecord


def tfrecord_of(payloads):
    return b"".join(map(tfrecord.frame, payloads))


def tar_of(members, format=tarfile.GNU_FORMAT, **arguments):
    """Each member is a (name, bytes) pair, or a TarInfo with no data."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=format, **arguments) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return data.getvalue()


def in_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def put_lines(put, counts):
    """Store one text file for each count, through `put(name, data)`. Returns all the lines."""
    lines = []
    for file, count in enumerate(counts):
        own = [f"{file:03}-{line:04}" for line in range(count)]
        put(f"{file:03}.txt", "".join(f"{line}\n" for line in own).encode())
        lines += own
    return lines
