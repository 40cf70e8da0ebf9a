"""`tffs cp` and `aws s3 cp` of one large object: down, or (`-upload`) up.

Each is timed as a user meets it, from starting the process to its exit. Memory is not theirs.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import clients, fixtures
from benchmarks.row import Contender, Row, Work
from benchmarks.rows import write
from benchmarks.targets import Faster
from benchmarks.venue import Venue

SOURCE = "command-line-source.bin"
DOWNLOADED = "downloaded.bin"
COMMANDS = {"tffs": ["tffs", "cp"], "aws": ["aws", "s3", "cp", "--quiet"]}


def prepare(venue: Venue) -> None:
    write.row.prepare(venue)
    (venue.scratch / SOURCE).symlink_to(write.NAME)
    fixtures.put_file(venue, SOURCE)


def check(is_upload: bool, venue: Venue) -> bool:
    if is_upload:
        return write.check(None, venue)
    path = venue.scratch / DOWNLOADED
    try:
        with path.open("rb") as file:
            return fixtures.equals_file(iter(lambda: file.read(2**24), b""), venue, SOURCE)
    finally:
        path.unlink()


row = Row(
    title="Copying 512 MiB from the command line",
    prepare=prepare,
    check=check,
    targets=[Faster(1, ["aws"]), Faster(1, ["aws-upload"], subject="tffs-upload")],
)


def copying(command: list[str], *, is_upload: bool) -> Contender:
    def set_up(venue: Venue) -> Work:
        program = [Path(sys.executable).with_name(command[0]), *command[1:]]
        program += ["--endpoint-url", venue.endpoint]
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        if venue.ca_file:
            os.environ["AWS_CA_BUNDLE"] = venue.ca_file
        warm_up = [venue.url(clients.WARM_UP), "-"]
        subprocess.run([*program, *warm_up], check=True, stdout=subprocess.DEVNULL)
        paths = (
            [venue.scratch / write.NAME, venue.url(write.NAME)]
            if is_upload
            else [venue.url(SOURCE), venue.scratch / DOWNLOADED]
        )

        def work() -> bool:
            subprocess.run([*program, *paths], check=True)
            return is_upload

        return work

    return set_up


for suffix in ("", "-upload"):
    for name, command in COMMANDS.items():
        row.contender(name + suffix)(copying(command, is_upload=bool(suffix)))
