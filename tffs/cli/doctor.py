"""`doctor`: tries a store as a job would, and says what to do about whatever fails."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable

import click

import tffs
from tffs.cache.machine import default_disk_size
from tffs.cli.operands import open_filesystem, store_options
from tffs.cli.output import counted, format_size, print_lines, with_flags
from tffs.core import FileSystem, components_of, tree
from tffs.core.store import Location
from tffs.errors import CorruptFileError, UnsupportedError, escaped, hide_secrets, path_error

_LATENCY_TRIES = 5
_READ_BYTES = 256 << 20
_WRITE_BYTES = 32 << 20  # Several parts, since a policy may allow only single PUTs.
_LISTED_ENTRIES = 1000

_ADVICE_BY_TEXT = {
    "clock is wrong": "Synchronise this machine's clock.",
    "certificate": "Point AWS_CA_BUNDLE at the CA that signed the store's certificate.",
    "AWS credentials": "Run `aws configure` or `aws sso login`, or choose a --profile.",
    "InvalidAccessKeyId": "The store does not know this key. Check the profile and the endpoint.",
    "SignatureDoesNotMatch": "The secret key is wrong. Check the credentials named above.",
    "Expired": "Renew the credentials, with `aws sso login` for example.",
    "AWS configuration": "Correct ~/.aws/config, or the AWS_ variables.",
}
_ADVICE_BY_KIND: dict[type[Exception], str] = {
    ConnectionError: "Check the endpoint, any HTTPS_PROXY, and that the store is running.",
    TimeoutError: "Check the endpoint, and the firewall or VPC route to it.",
    FileNotFoundError: "Check the URL's spelling, and that the endpoint is the right store.",
    UnsupportedError: "Check the URL's scheme. Some stores can only be read.",
}
_ADVICE_IF_DENIED = {
    "Access": "Ask for permission to read: on S3, s3:GetObject and s3:ListBucket.",
    "Listing": "Ask for permission to list: on S3, s3:ListBucket.",
    "Read": "Ask for permission to read: on S3, s3:GetObject, and kms:Decrypt with SSE-KMS.",
    "Write": "Ask for permission to write: on S3, s3:PutObject and s3:DeleteObject.",
}
_DISK_ADVICE = "Set TFFS_DISK_CACHE_DIR to a local directory that you can write to."
_OTHER_ADVICE = "Run this again with TFFS_LOG=debug, to see each request."


class _Report:
    def __init__(self) -> None:
        self.has_failure = False

    def fact(self, name: str, text: str) -> None:
        print_lines([f"{name + ':':13}{escaped(text)}"])

    def check(self, name: str, attempt: Callable[[], str], advice: str | None = None) -> bool:
        try:
            self.fact(name, attempt())
        except (OSError, ValueError) as error:
            self.failure(name, error, advice)
            return False
        return True

    def failure(self, name: str, error: Exception, advice: str | None = None) -> None:
        self.has_failure = True
        self.fact(name, f"FAILED: {with_flags(_cause(error))}")
        print_lines([" " * 13 + (advice or _advice(name, error))])


@click.command()
@click.argument("url")
@click.option("--write", is_flag=True, help="Also write a 32 MiB file there, and delete it.")
@store_options
def doctor(url: str, write: bool) -> None:
    """Check the setup for a store, and measure it.

    URL is a bucket, a directory or a file. Throughput is measured on the file, or on the largest
    one directly inside. Nothing is written without --write.
    """
    report = _Report()
    report.fact("Version", f"tffs {tffs.__version__}, Python {sys.version.split()[0]}")
    report.check("Disk tier", _disk_tier, _DISK_ADVICE)
    # With no caches, every figure is the store's own.
    fs = open_filesystem(
        memory_cache_size=0, stat_ttl=0, disk_cache_dir=None, shared_cache=None, retry_time=0
    )
    location = components_of(fs).locate(url)
    stat, failure = None, None
    try:
        stat = location.stat()
    except (OSError, ValueError) as error:
        failure = error
    # After the first request, which may have found the bucket in another region.
    with contextlib.suppress(OSError, ValueError):  # That request has met the same error.
        for name, text in location.store.plugin.describe(location.path).items():
            report.fact(name, text)
    if failure is not None:
        report.failure("Access", failure)
    elif stat is not None:
        report.fact("Access", "a directory" if stat.is_dir else "a file")
        report.check("Latency", lambda: _latency(location))
        files = [] if stat.is_dir else [(stat.size, location.path)]
        if stat.is_dir:
            report.check("Listing", lambda: _list(location, files))
        report.check("Read", lambda: _read(fs, files))
    if write and not isinstance(failure, ConnectionError | TimeoutError):
        folder = location if stat is None or stat.is_dir else location.parent()
        name = f"tffs-doctor-{os.urandom(8).hex()}"
        report.check("Write", lambda: _write(fs, folder.child(name).path if folder else name))
    if report.has_failure:
        raise click.ClickException("A check has failed.")


def _disk_tier() -> str:
    core = components_of(open_filesystem())
    if core.disk is None:
        return "off (TFFS_DISK_CACHE_DIR turns it on)"
    directory = str(core.settings.disk_cache_dir)
    existing = directory
    while not os.path.exists(existing):  # Looking at a tier that is not there would make it.
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        raise PermissionError(f"Cannot write to {existing}")
    used = core.disk.usage().size if existing == directory and os.listdir(directory) else 0
    disk = os.statvfs(existing)
    free = disk.f_bavail * disk.f_frsize
    capacity = core.settings.disk_cache_size or default_disk_size(free, used)
    sizes = f"{format_size(used)} of {format_size(capacity)} used, {format_size(free)} free"
    return f"{directory}, {sizes} on its disk"


def _latency(location: Location) -> str:
    times = sorted(_seconds(location.stat) for _ in range(_LATENCY_TRIES))
    median, worst = times[len(times) // 2] * 1000, times[-1] * 1000
    return f"{median:.1f} ms for a stat (median of {len(times)}; the slowest took {worst:.1f} ms)"


def _list(directory: Location, files: list[tuple[int, str]]) -> str:
    """Adds the size and path of each file to `files`."""
    entries = list(itertools.islice(tree.children(directory), _LISTED_ENTRIES))
    files += [(stat.size, directory.child(name).path) for name, stat in entries if stat.version]
    return counted(len(entries), "name") + (" or more" if len(entries) == _LISTED_ENTRIES else "")


def _read(fs: FileSystem, files: list[tuple[int, str]]) -> str:
    size, path = max(files, default=(0, ""))
    if not size:
        return "not measured: name a large file, or a directory that holds one"
    size = min(size, _READ_BYTES)
    return _speed(size, _seconds(lambda: fs.read_bytes(path, 0, size)))


def _write(fs: FileSystem, path: str) -> str:
    data = os.urandom(_WRITE_BYTES)
    seconds = _seconds(lambda: fs.write_bytes(path, data))
    try:
        if fs.read_bytes(path) != data:
            raise path_error(CorruptFileError, path, "It reads back with other bytes")
    finally:
        try:
            fs.remove(path)
        except OSError as error:
            error.strerror = f"{path} was written, but is left behind: {error.strerror}"
            raise
    return _speed(len(data), seconds)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _speed(size: int, seconds: float) -> str:
    return f"{size / seconds / 1e6:,.1f} MB/s ({format_size(size)} in {seconds:.2f} s)"


def _cause(error: Exception) -> str:
    """Without the path, which may be a signed URL. People paste this report."""
    return hide_secrets(getattr(error, "strerror", None) or str(error))


def _advice(check: str, error: Exception) -> str:
    for text, advice in _ADVICE_BY_TEXT.items():
        if text in _cause(error):
            return advice
    if isinstance(error, PermissionError) and check in _ADVICE_IF_DENIED:
        return _ADVICE_IF_DENIED[check]
    kinds = (advice for kind, advice in _ADVICE_BY_KIND.items() if isinstance(error, kind))
    return next(kinds, _OTHER_ADVICE)
