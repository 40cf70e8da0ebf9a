"""Keeps a copy that fails halfway from leaving a checkpoint that loads as a mix of two.

A reader finds a checkpoint's files through its index or manifest. So those are copied last, and an
old one is withdrawn before any of the files that it covers is replaced.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tffs.core.store import Location
from tffs.core.tree import checks
from tffs.core.tree.plan import FileTransfer

SHARD_INDEX = re.compile(r"(?P<stem>.+?)(?P<kind>\.[^.]+)?\.index(?P<variant>\.[^.]+)?\.json")

# Indexes of TensorFlow's checkpoints, of torch.distributed's and of tffs's own.
_OTHER_INDEX = re.compile(r".*\.(index|metadata|ranks\.json)")
_RANKS_FOLDER = re.compile(r"\.[0-9a-f]{16}\.ranks/[^/]*\Z")

# Files that tell a reader that the rest, indexes included, is there.
_MANIFEST = re.compile(
    r"(.*[._-])?manifest(\.(json|jsonl|txt|csv|ya?ml))?|(model_)?index\.json|trainer_state\.json"
    r"|_success",
    re.IGNORECASE,
)
# These name one checkpoint of many, so they go last too, but cover nothing.
_POINTER = re.compile(r".*\.tffs\.json|checkpoint|latest", re.IGNORECASE)

_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|distcp|data-\d+-of-\d+)\Z")

_DATA, _CONFIG, _INDEX, _TOP_MANIFEST = 0, 1, 2, 1 << 16


def in_stages(transfers: Sequence[FileTransfer]) -> list[FileTransfer]:
    """The data, configurations, indexes, and then manifests, of which the deepest come first."""
    paths = [each.target.path for each in transfers]
    rank_indexes = {
        path[: found.start()] for path in paths if (found := _RANKS_FOLDER.search(path))
    }
    stages = (_INDEX if path in rank_indexes else _stage_of(path) for path in paths)
    return [
        each._replace(stage=stage) if stage and not each.stat.is_dir else each
        for each, stage in zip(transfers, stages, strict=True)
    ]


def covered_files(
    indexes: Iterable[Location], files: Iterable[Location]
) -> dict[Location, list[Location]]:
    """For each of `indexes` that is one, or is a manifest, the weights among `files` it covers."""
    tests = defaultdict(list)
    for index in indexes:
        folder, name = _split(index.path)
        if (pattern := _names_covered_by(name)) is not None:
            tests[folder].append((index, pattern))
    covered = defaultdict(list)
    for file in files if tests else ():
        folder = file.path if _WEIGHTS.search(file.path) else ""
        while folder:
            folder, _ = _split(folder.removesuffix("/"))
            for index, pattern in tests.get(folder, ()):
                if pattern.fullmatch(file.path, len(folder)):
                    covered[index].append(file)
    return dict(covered)


def describes_any(transfer: FileTransfer, files: Iterable[Location]) -> bool:
    """Whether this is the index, manifest or configuration of weights among `files`."""
    if transfer.stage == _CONFIG:
        folder, _ = _split(transfer.target.path)
        return any(_WEIGHTS.search(each.path) and _split(each.path)[0] == folder for each in files)
    return bool(covered_files([transfer.target], files))


def must_withdraw(index: FileTransfer, covered: Iterable[FileTransfer]) -> bool:
    """Whether the target has an old index, and a file that it covers is about to be replaced."""
    return _may_replace(index) and any(map(_may_replace, covered))


def _may_replace(transfer: FileTransfer) -> bool:
    source, _, target, condition, *_ = transfer
    if condition.must_be_absent or condition.version or checks.is_same(source, target):
        return False
    try:
        return (stat := target.find(fresh=True)) is not None and not stat.is_dir
    except PermissionError:  # An empty manifest in a new folder would say that it is whole.
        return transfer.stage <= _INDEX


def _stage_of(path: str) -> int:
    _, name = _split(path)
    if _MANIFEST.fullmatch(name) or _POINTER.fullmatch(name):
        return _TOP_MANIFEST - path.count("/")
    if SHARD_INDEX.fullmatch(name) or _OTHER_INDEX.fullmatch(name):
        return _INDEX
    return _CONFIG if name.endswith("config.json") else _DATA


def _names_covered_by(name: str) -> re.Pattern[str] | None:
    if _MANIFEST.fullmatch(name):
        return re.compile(".*")
    if index := SHARD_INDEX.fullmatch(name):
        return re.compile("[^/]*" + re.escape(index["kind"] or ""))
    if name.endswith(".metadata"):
        return re.compile(r"[^/]*\.distcp")
    if name.endswith(".index"):
        return re.compile(re.escape(name.removesuffix("index")) + "data-[^/]*")
    return None


def _split(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder + slash, name
