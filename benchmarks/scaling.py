"""Runs each job at its usual size and at ten times that. Time and memory must not outgrow it."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import tffs
from benchmarks import clients, stores
from benchmarks.row import Work
from benchmarks.samples import Sample
from benchmarks.venue import Venue
from benchmarks.worker import measure
from tffs.cache.admission import Demand
from tffs.cache.disk import DiskCache, Entries
from tffs.cache.names import FileKey

MIB = 2**20

# Ten times the job may cost this many times as much: the rest is noise, and sorting.
ALLOWED_GROWTH = 13

# Less memory than this is the allocator's whim.
LEAST_MEMORY = 16 * MIB


def write_object(venue: Venue, mebibytes: int) -> Work:
    filesystem, piece = clients.tffs_filesystem(venue), os.urandom(MIB)

    def work() -> None:
        with filesystem.open(venue.url(f"object-{mebibytes}"), "wb") as file:
            for number in range(mebibytes):
                file.write(number.to_bytes(8))
                file.write(memoryview(piece)[8:])

    return work


def written_object(venue: Venue, mebibytes: int) -> tuple[tffs.FileSystem, str]:
    filesystem, url = clients.tffs_filesystem(venue), venue.url(f"object-{mebibytes}")
    if not filesystem.exists(url):
        write_object(venue, mebibytes)()
    return filesystem, url


def rename_object(venue: Venue, mebibytes: int) -> Work:
    """There and back, by copies inside the store. The next job checks the bytes."""
    filesystem, url = written_object(venue, mebibytes)

    def work() -> None:
        filesystem.rename(url, f"{url}-moved")
        venue.empty_trash()
        filesystem.rename(f"{url}-moved", url)
        assert filesystem.metrics()["bytes_fetched"] < MIB

    return work


def stream_object(venue: Venue, mebibytes: int) -> Work:
    filesystem, url = written_object(venue, mebibytes)

    def work() -> None:
        with filesystem.open(url, "rb") as file:
            for number in range(mebibytes):
                assert int.from_bytes(file.read(MIB)[:8]) == number
            assert not file.read(1)
        filesystem.remove(url)

    return work


def list_keys(venue: Venue, count: int) -> Work:
    filesystem, top = clients.tffs_filesystem(venue), venue.url(f"keys-{count}")
    urls = [f"{top}/{number // 1000}/{number}.jpg" for number in range(count)]
    with clients.tffs_filesystem(venue.direct()) as filler, ThreadPoolExecutor(8) as threads:
        for _ in threads.map(partial(filler.write_bytes, data=b"x"), urls):
            pass

    def work() -> None:
        assert len(filesystem.glob(f"{top}/**/*.jpg")) == count
        assert sum(len(files) for _, _, files in filesystem.walk(top)) == count

    return work


def save_and_load_tensors(venue: Venue, count: int) -> Work:
    import numpy

    filesystem, url = clients.tffs_filesystem(venue), venue.url(f"tensors-{count}.safetensors")
    tensors = {f"layer.{n}": numpy.full(1024, n, "float32") for n in range(count)}
    tffs.load_tensors(venue.url(clients.WARM_UP), fs=filesystem)

    def work() -> None:
        tffs.save_tensors(url, tensors, fs=filesystem)
        assert tffs.load_tensors(url, fs=filesystem)[f"layer.{count - 1}"][0] == count - 1

    return work


def churn_disk_tier(venue: Venue, entries: int) -> Work:
    """A tenth as many new entries as a full tier holds, each evicting one."""
    directory = tempfile.TemporaryDirectory(dir=venue.scratch)
    disk = DiskCache(directory.name, entries * 4096)

    def small_file(name: str) -> Entries:
        file = disk.entries(FileKey(("", name), "1", 1), block_size=1)
        assert file is not None
        return file

    def work() -> object:
        for number in range(entries // 10):
            new = small_file(f"new-{number}")
            assert disk.claim(new, range(1), lambda claim: claim.store(b"x"), Demand(insist=True))
        assert 0.98 * entries <= disk.usage().entries <= entries
        return directory

    for number in range(int(entries * 0.99)):
        small_file(str(number)).write(0, b"x", disk.clock())
    disk.usage()  # Builds the index from the files.
    return work


JOBS: dict[str, tuple[Callable[[Venue, int], Work], int, str]] = {
    # Ten times this is past the 5 GiB that S3 takes or copies in one request.
    "write": (write_object, 520, "MiB"),
    "rename": (rename_object, 520, "MiB"),
    "stream": (stream_object, 520, "MiB"),
    "list": (list_keys, 10_000, "keys"),
    "tensors": (save_and_load_tensors, 2_000, "tensors"),
    "disk-tier": (churn_disk_tier, 100_000, "entries"),
}


def run(name: str, size: int, venue: Venue) -> Sample:
    venue.empty_trash()
    return measure(JOBS[name][0](venue, size), venue)[0]


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{Path(__file__).stem}")
    parser.description = __doc__
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"unknown jobs {sorted(unknown)}")
    missed = False
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with stores.minio_venue("distant") as venue, fresh:
        for name in names:
            _, size, unit = JOBS[name]
            usual, tenfold = (fresh.submit(run, name, n, venue).result() for n in (size, size * 10))
            time_growth = tenfold.seconds / usual.seconds
            memory_growth = tenfold.memory_growth / max(usual.memory_growth, LEAST_MEMORY)
            is_met = max(time_growth, memory_growth) <= ALLOWED_GROWTH
            missed |= not is_met
            print(
                f"{name}: {size:,} to {size * 10:,} {unit}: "
                f"{usual.seconds:.2f} to {tenfold.seconds:.2f} s "
                f"(CPU {usual.cpu_seconds:.2f} to {tenfold.cpu_seconds:.2f} s), "
                f"{usual.memory_growth // MIB} to {tenfold.memory_growth // MIB} MiB: "
                f"{'met' if is_met else 'MISSED'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
