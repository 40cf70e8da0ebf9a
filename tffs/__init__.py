"""A fast, consistent filesystem layer for machine learning."""

import typing as _typing

from tffs.core import default as _default
from tffs.core.default import configure
from tffs.core.filesystem import FileSystem
from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError
from tffs.plugin import Stat

if _typing.TYPE_CHECKING:
    from tffs.checkpoints import (
        CheckpointManager,
        load_checkpoint,
        load_tensors,
        open_tensors,
        save_checkpoint,
        save_tensors,
    )
    from tffs.integrations.fsspec import register_fsspec

__version__ = "0.1.0"

__all__ = [
    "CheckpointManager",
    "CorruptFileError",
    "FileChangedError",
    "FileSystem",
    "Stat",
    "UnsupportedError",
    "configure",
    "copy",
    "exists",
    "glob",
    "invalidate",
    "isdir",
    "isfile",
    "listdir",
    "load_checkpoint",
    "load_tensors",
    "makedirs",
    "metrics",
    "mkdir",
    "open",
    "open_tensors",
    "prefetch",
    "read_bytes",
    "read_into",
    "read_many",
    "read_ranges",
    "register_fsspec",
    "remove",
    "rename",
    "rmdir",
    "rmtree",
    "save_checkpoint",
    "save_tensors",
    "stat",
    "walk",
    "write_bytes",
]

open = _default.on_default(FileSystem.open)
read_bytes = _default.on_default(FileSystem.read_bytes)
read_into = _default.on_default(FileSystem.read_into)
read_ranges = _default.on_default(FileSystem.read_ranges)
read_many = _default.on_default(FileSystem.read_many)
write_bytes = _default.on_default(FileSystem.write_bytes)
stat = _default.on_default(FileSystem.stat)
exists = _default.on_default(FileSystem.exists)
isdir = _default.on_default(FileSystem.isdir)
isfile = _default.on_default(FileSystem.isfile)
listdir = _default.on_default(FileSystem.listdir)
walk = _default.on_default(FileSystem.walk)
glob = _default.on_default(FileSystem.glob)
mkdir = _default.on_default(FileSystem.mkdir)
makedirs = _default.on_default(FileSystem.makedirs)
remove = _default.on_default(FileSystem.remove)
rmdir = _default.on_default(FileSystem.rmdir)
rmtree = _default.on_default(FileSystem.rmtree)
copy = _default.on_default(FileSystem.copy)
rename = _default.on_default(FileSystem.rename)
prefetch = _default.on_default(FileSystem.prefetch)
invalidate = _default.on_default(FileSystem.invalidate)
metrics = _default.on_default(FileSystem.metrics)

# Loaded on first use, so that `import tffs` needs neither NumPy nor fsspec.
_LAZY_NAMES = {
    "load_tensors": "tffs.checkpoints",
    "open_tensors": "tffs.checkpoints",
    "save_tensors": "tffs.checkpoints",
    "load_checkpoint": "tffs.checkpoints",
    "save_checkpoint": "tffs.checkpoints",
    "CheckpointManager": "tffs.checkpoints",
    "register_fsspec": "tffs.integrations.fsspec",
}
_LAZY_MODULES = ("datasets", "gfile", "testing")


def __getattr__(name: str) -> _typing.Any:
    from importlib import import_module

    from tffs._forks import hold_forks

    if name not in _LAZY_NAMES and name not in _LAZY_MODULES:
        raise AttributeError(f"module 'tffs' has no attribute {name!r}")
    with hold_forks():
        module = import_module(_LAZY_NAMES.get(name, f"tffs.{name}"))
    value = globals()[name] = getattr(module, name) if name in _LAZY_NAMES else module
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, "plugin"})
