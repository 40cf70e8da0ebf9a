"""What a wildcard matches beside a dataset's files: markers, notes, and other runs' shards.

A file that is named in full is never a stray, so a list of paths is the way round each rule.
"""

import fnmatch
import glob
import re
from collections.abc import Iterator
from itertools import chain, filterfalse

from tffs.datasets.files.file_list import FileList
from tffs.datasets.formats.tables import table_root
from tffs.formats.urls import base_name

# Any other ending counts as none, since shards end in numbers, dates and languages too.
_KIND = re.compile(
    r"\.(tar|tgz|tfrec(?:ords?)?|parquet|pq|arrow|jsonl?|ndjson|txt|[ct]sv|bin|np[yz]|idx|index|"
    r"pkl|pth?|md|rst|pdf|html|xml|ya?ml|toml|py|ipynb|sh|log|lock|tmp|part|bak|md5|sha256|crc)"
    r"(?:-[-\w]+)?(?:\.(?:gz|zstd?|xz|bz2|lz4))?$"
)
_SAME_KIND = {
    "tgz": "tar",
    "tfrec": "tfrecord",
    "tfrecords": "tfrecord",
    "pq": "parquet",
    "ndjson": "jsonl",
    "npy": "bin",
}
_NOTES = re.compile(r"(readme|licen[cs]e|(md5|sha\d+)sums?)(\.(md|rst|txt))?$")
_LEFT_BY_TOOLS = re.compile(r"(?<![^/])(_temporary|_tmp|_delta_log|__MACOSX|__pycache__)/")

# Hugging Face adds a hash of the run after the count.
_SHARD = re.compile(r"(.*?)(\d+)-of-(\d+)(-[0-9a-f]{16})?([^/]*)$")

# Hugging Face's `map`, `filter` and `shuffle` leave their results beside the files that they read.
_BESIDE_SAVED_ROWS = re.compile(r"cache-[0-9a-f]{16}\w*\.arrow|dataset_dict\.json")


def base_of(pattern: str) -> str:
    """The folder before the first wildcard, with its slash."""
    folder, slash, _ = re.split(r"[*?[]", pattern)[0].rpartition("/")
    return folder + slash


def without_hidden(patterns: list[str], files: FileList, *, are_samples: bool) -> FileList:
    """Leaves out names that start with `_`, as Spark and Arrow do. No wildcard matches a dot.

    If the files `are_samples`, one that ends as the pattern or other files do is kept, like a
    camera's `_DSC1.jpg`, or a clip in the folder of the video `_x9`, unless a tool left it there.
    """
    start = len(base_of(patterns[0]))
    asked = [part for each in patterns for part in each[start:].split("/") if part.startswith("_")]

    def is_hidden(name: str) -> bool:
        is_marked = name.startswith("_") and "=" not in name
        return is_marked and not any(fnmatch.fnmatchcase(name, part) for part in asked)

    def hides(path: str) -> bool:
        return "/_" in f"/{path[start:]}" and any(map(is_hidden, path[start:].split("/")))

    if not any(map(hides, files.paths)):
        return files
    shown = chain(patterns, filterfalse(hides, files.paths))
    endings = set(map(_ending, shown)) - {""} if are_samples else set()
    return FileList(
        (path, size, version)
        for path, size, version in files
        if not hides(path) or (_ending(path) in endings and not _LEFT_BY_TOOLS.search(path, start))
    )


def check_one_kind(pattern: str, files: FileList, *, are_samples: bool) -> None:
    """Files that `are_samples` may be of any kinds, but notes are none of them."""
    if not pattern.endswith("*"):
        return
    kinds: dict[str, str] = {}
    for path, size, _ in files:
        name = base_name(path).lower()
        if _NOTES.match(name):
            kinds.setdefault("notes", path)
        elif size:
            kind = match[1] if not are_samples and (match := _KIND.search(name)) else ""
            kinds.setdefault(_SAME_KIND.get(kind, kind), path)
    if kinds.keys() & {"tar", "tfrecord", "parquet"}:
        kinds.pop("", None)  # Its content will show whether it is one too.
    if len(kinds) > 1:
        first, second, *_ = sorted(kinds.values())
        raise ValueError(
            f"{pattern!r} matches files of different kinds, such as {first!r} and {second!r}. "
            "Name the data's ending, as in *.jsonl or *.{txt,jsonl}, or pass a list of paths"
        )


def check_one_run(files: FileList) -> None:
    runs: dict[tuple[str, str], tuple[int, str]] = {}
    hashes: dict[tuple[str, str, str], str] = {}
    for path in files.paths:
        if "-of-" not in path or not (match := _SHARD.match(path)):
            continue
        prefix, number, count, run_hash, suffix = match.groups()
        first_count, other = runs.setdefault((prefix, suffix), (int(count), path))
        if first_count == int(count):
            other = hashes.setdefault((prefix, number, suffix), path) if run_hash else path
        if other != path:
            raise ValueError(
                f"{min(other, path)!r} and {max(other, path)!r} are shards of different runs. "
                f"Delete the older run, or name the count, as in *-of-{count}*"
            )


def check_saved_rows(pattern: str, files: FileList) -> None:
    for path in files.paths:
        if _BESIDE_SAVED_ROWS.fullmatch(base_name(path)):
            raise ValueError(
                f"{pattern!r} matches {path!r}, which Hugging Face keeps beside a dataset's rows. "
                "Pass the folder that save_to_disk wrote, with no wildcard, or a list of paths"
            )


def table_logs(pattern: str, files: FileList) -> Iterator[tuple[str, str]]:
    """Each kind of table that Parquet files may be part of, and a pattern for its log."""
    roots = {table_root(path) for path in files.paths if path.endswith(".parquet")}
    for root in map(glob.escape, roots and {*roots, base_of(pattern)}):
        yield "a Delta", f"{root}_delta_log/*.json"
        yield "a Hudi", f"{root}.hoodie/hoodie.*"
        if f"/{root}".endswith("/data/"):
            yield "an Iceberg", f"{root.removesuffix('data/')}metadata/*.metadata.json"


def _ending(path: str) -> str:
    return base_name(path).partition(".")[2].rpartition(".")[2].lower()
