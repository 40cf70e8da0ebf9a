"""A fast, consistent filesystem layer for machine learning.

Each name is loaded on first use, so that importing tffs costs a program next to nothing.
"""

__version__ = "0.3.0"

__all__ = [
    "CheckpointManager",
    "CorruptFileError",
    "FileChangedError",
    "FileSystem",
    "PerRank",
    "Stat",
    "UnsupportedError",
    "cached_path",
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
    "release_path",
    "remove",
    "rename",
    "rmdir",
    "rmtree",
    "save_checkpoint",
    "save_tensors",
    "staged",
    "stat",
    "sync",
    "verify",
    "walk",
    "write_bytes",
]

# The names that are not functions of the default FileSystem.
_HOMES = {
    "CheckpointManager": "tffs.checkpoints",
    "load_checkpoint": "tffs.checkpoints",
    "load_tensors": "tffs.checkpoints",
    "open_tensors": "tffs.checkpoints",
    "save_checkpoint": "tffs.checkpoints",
    "save_tensors": "tffs.checkpoints",
    "verify": "tffs.checkpoints",
    "PerRank": "tffs.checkpoints",
    "configure": "tffs.core",
    "FileSystem": "tffs.core",
    "CorruptFileError": "tffs.errors",
    "FileChangedError": "tffs.errors",
    "UnsupportedError": "tffs.errors",
    "register_fsspec": "tffs.integrations.fsspec",
    "Stat": "tffs.plugin",
}
_MODULES = ("datasets", "gfile", "plugin", "testing")

TYPE_CHECKING = False  # Type checkers know the name, and `typing` is slow to import.
if TYPE_CHECKING:
    from tffs import datasets as datasets
    from tffs import gfile as gfile
    from tffs import plugin as plugin
    from tffs import testing as testing
    from tffs.checkpoints import (
        CheckpointManager,
        PerRank,
        load_checkpoint,
        load_tensors,
        open_tensors,
        save_checkpoint,
        save_tensors,
        verify,
    )
    from tffs.core import FileSystem, configure
    from tffs.core.functions import (
        cached_path,
        copy,
        exists,
        glob,
        invalidate,
        isdir,
        isfile,
        listdir,
        makedirs,
        metrics,
        mkdir,
        open,
        prefetch,
        read_bytes,
        read_into,
        read_many,
        read_ranges,
        release_path,
        remove,
        rename,
        rmdir,
        rmtree,
        staged,
        stat,
        sync,
        walk,
        write_bytes,
    )
    from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError
    from tffs.integrations.fsspec import register_fsspec
    from tffs.plugin import Stat
else:

    def __getattr__(name: str) -> object:
        if name not in __all__ and name not in _MODULES:
            raise AttributeError(f"module 'tffs' has no attribute {name!r}")
        from importlib import import_module

        from tffs._interpreter.forks import hold_forks

        with hold_forks():
            if name in _MODULES:
                return import_module(f"tffs.{name}")
            home = import_module(_HOMES.get(name, "tffs.core.functions"))
        value = globals()[name] = getattr(home, name)
        return value

    def __dir__() -> list[str]:
        return sorted([*__all__, *_MODULES, "__version__"])


del TYPE_CHECKING
