"""The floor for a sync down: a new process that has botocore find its keys, and then downloads.

It is told the files' names and size, so it lists nothing. It does not flush, check or record them.
"""

import gc
import os
import pickle
import sys
from pathlib import Path

from benchmarks.venue import Venue

_POLLED_BYTES = 1 << 20


def download(venue: Venue, names: list[str], size: int, target: Path, connections: int) -> None:
    import botocore.session

    session = botocore.session.Session()
    client = session.create_client("s3", endpoint_url=venue.endpoint, verify=venue.ca_file)
    target.mkdir()
    if size <= _POLLED_BYTES:
        from benchmarks.polling_floor import read_all

        files = read_all(venue, names, size, connections)
        for name, data in zip(names, files, strict=True):
            (target / os.path.basename(name)).write_bytes(data)
        return
    from benchmarks.floor import PART_BYTES, Floor, split

    floor = Floor(venue, connections // 2, client)
    for name in names:
        with (target / os.path.basename(name)).open("wb") as file:
            floor.save(floor.sign(name), split(size, 2 * PART_BYTES), file.fileno())


if __name__ == "__main__":
    gc.disable()
    download(*pickle.load(sys.stdin.buffer))
    os._exit(0)
