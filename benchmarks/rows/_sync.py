"""What the sync rows share. Each command is timed from the start of its process to its exit."""

import filecmp
import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import clients, fixtures
from benchmarks.programs import find_program
from benchmarks.row import Contender, Row, Work
from benchmarks.rows import small_files
from benchmarks.targets import Target, Within
from benchmarks.venue import Venue

# A directory that is both on disk and in the bucket, and the name that it is copied to.
ORIGINAL, COPY = "small", "synced"
PEERS = ["s5cmd", "rclone"]

# As each one's documentation advises for a fast link. s5cmd moves 256 files at once by default.
_S5CMD = ["--concurrency=32", "--part-size=16"]
_RCLONE = [
    f"--transfers={clients.CONNECTIONS}",
    f"--checkers={clients.CONNECTIONS}",
    "--multi-thread-streams=32",
    "--multi-thread-chunk-size=16M",
    "--s3-upload-concurrency=32",
    "--s3-chunk-size=16M",
    "--fast-list",
    "--use-server-modtime",
    "--update",
    "--s3-no-check-bucket",
    "--s3-no-head",
    "--s3-disable-checksum",
]


def put_small_files(venue: Venue) -> None:
    (venue.scratch / ORIGINAL).mkdir()
    files = {name: small_files.content(name) for name in small_files.NAMES}
    for name, data in files.items():
        (venue.scratch / name).write_bytes(data)
    fixtures.put_objects(venue, files)


def command(program: str, venue: Venue, source: str | Path, target: str | Path) -> Work:
    """A sync of two directories, after a run of the program that brings it into the page cache."""
    paths = [f"{source}/", f"{target}/"]
    if program == "tffs":
        line = [tffs_program(), "sync", "--quiet", *paths]
    elif program == "s5cmd":
        line = [find_program(program), "--log=error", f"--endpoint-url={venue.endpoint}", "sync"]
        line += [*_S5CMD, paths[0] + ("*" if "://" in paths[0] else ""), paths[1]]
    else:
        line = [find_program(program), "sync", "--config=", "--s3-provider=Other", "--s3-env-auth"]
        line += [f"--s3-endpoint={venue.endpoint}", *_RCLONE]
        line += [path.replace("s3://", ":s3:") for path in paths]
        os.environ.pop("AWS_CA_BUNDLE", None)  # It fails with this, and reads SSL_CERT_FILE.
    os.environ["XDG_CACHE_HOME"] = str(venue.scratch / "cache")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run([line[0], "--help"])()
    return run(line)


def tffs_program() -> str:
    return str(Path(sys.executable).with_name("tffs"))


def run(line: list[str]) -> Work:
    return lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def copying_row(title: str, prepare: Callable[[Venue], None]) -> Row:
    """A sync into an empty directory: down, or (`-upload`) up.

    `tffs-start` copies nothing. It is what starting Python and botocore and one request cost.
    """
    targets: list[Target] = [
        Within(1, PEERS),
        Within(1, [f"{peer}-upload" for peer in PEERS], subject="tffs-upload"),
    ]
    links = dict.fromkeys(("tail", "rough", "remote", "tls"), targets)
    row = Row(title, prepare, _check_and_remove_copy, targets, links)
    for suffix in ("", "-upload"):
        for program in ("tffs", *PEERS):
            row.contender(program + suffix)(_copying(program, is_upload=bool(suffix)))
    row.contender("tffs-start")(_starting)
    row.contender("floor")(_downloading)
    return row


def _downloading(venue: Venue) -> Work:
    files = list((venue.scratch / ORIGINAL).iterdir())
    names = [f"{ORIGINAL}/{file.name}" for file in files]
    job = venue, names, files[0].stat().st_size, venue.scratch / COPY, clients.CONNECTIONS
    line = [sys.executable, "-m", "benchmarks.sync_floor"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return lambda: subprocess.run(line, input=pickle.dumps(job), check=True)


def _starting(venue: Venue) -> Work:
    run([tffs_program(), "--help"])()
    line = [tffs_program(), "stat", "--json", venue.url(clients.WARM_UP)]
    return lambda: json.loads(subprocess.check_output(line))


def _copying(program: str, *, is_upload: bool) -> Contender:
    def set_up(venue: Venue) -> Work:
        shutil.rmtree(venue.scratch / "cache", ignore_errors=True)
        if is_upload:
            return command(program, venue, venue.scratch / ORIGINAL, venue.url(COPY))
        return command(program, venue, venue.url(ORIGINAL), venue.scratch / COPY)

    return set_up


def _check_and_remove_copy(result: object, venue: Venue) -> bool:
    if isinstance(result, dict):  # From `tffs-start`.
        return bool(result["type"] == "file")
    original, copy = venue.scratch / ORIGINAL, venue.scratch / COPY
    names = os.listdir(original)
    if copy.exists():
        same, _, _ = filecmp.cmpfiles(original, copy, names, shallow=False)
        shutil.rmtree(copy)
        return len(same) == len(names)
    store = clients.obstore_store(venue.direct())
    keys = [venue.key(f"{COPY}/{name}") for name in names]

    def is_same(name: str, key: str) -> bool:
        return fixtures.equals_file(store.get(key), venue, f"{ORIGINAL}/{name}")

    try:
        with ThreadPoolExecutor(8) as pool:
            return all(pool.map(is_same, names, keys))
    finally:
        store.delete(keys)
