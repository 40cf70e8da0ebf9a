"""The FileSystem behind `tffs.open` and the other module-level functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tffs.core.components import Components
from tffs.core.filesystem import FileSystem

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_current: dict[None, FileSystem] = {}  # A dict, so that `setdefault` settles a race with no lock.


def configure(**settings: Any) -> FileSystem:
    """Replace the FileSystem behind `tffs.open` and the rest, and return the new one.

    Takes the arguments of `FileSystem`. Files that are open keep the one that opened them.
    """
    filesystem = _current[None] = FileSystem(**settings)
    return filesystem


def filesystem_or_default(fs: FileSystem | None = None) -> FileSystem:
    if fs is None:
        return _current.get(None) or _current.setdefault(None, FileSystem())
    if not isinstance(fs, FileSystem):
        raise TypeError(f"fs must be a tffs.FileSystem, not {type(fs).__name__}")
    return fs


def components_of(fs: FileSystem | None) -> Components:
    return filesystem_or_default(fs)._core


def on_default(
    method: Callable[Concatenate[FileSystem, Parameters], Result],
) -> Callable[Parameters, Result]:
    """Turn a method into a function of `tffs` that calls it on the current FileSystem."""

    @functools.wraps(method)
    def function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return method(filesystem_or_default(), *args, **kwargs)

    function.__module__, function.__qualname__ = "tffs", method.__name__
    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function
