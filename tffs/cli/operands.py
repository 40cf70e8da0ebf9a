"""What the commands share in reading their arguments: the store's options, paths and sizes."""

import errno
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from tffs.cli.output import S3_FLAGS
from tffs.core import Components, FileSystem, components_of, parse_size, tree
from tffs.core.store import Location, from_file_url, from_fsspec_url
from tffs.errors import path_error

Command = TypeVar("Command", bound=Callable[..., Any])

_S3_OPTIONS = "tffs.s3"
_FLAG_DETAILS: dict[str, dict[str, Any]] = {
    "anonymous": {"is_flag": True, "help": "Use no credentials."},
    "region_name": {"metavar": "NAME", "help": "The AWS region."},
    "profile_name": {"metavar": "NAME", "help": "The AWS profile."},
    "endpoint_url": {"metavar": "URL", "help": "Another S3 store."},
}


def byte_size(text: str) -> int:
    try:
        return parse_size(text, "size")
    except ValueError:
        raise ValueError(f"{text!r} is not a number of bytes, or a size such as 4MiB.") from None


def signed_size(text: str) -> int:
    return -byte_size(text[1:]) if text.startswith("-") else byte_size(text)


def store_options(command: Command) -> Command:
    """The options of `aws` that say how to reach S3. They go before or after the command."""

    def keep(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            context.meta.setdefault(_S3_OPTIONS, {})[option.name] = value

    for name, flag in S3_FLAGS.items():
        option = click.option(flag, name, expose_value=False, callback=keep, **_FLAG_DETAILS[name])
        command = option(command)
    return command


def open_filesystem(**settings: Any) -> FileSystem:
    s3 = click.get_current_context().meta.get(_S3_OPTIONS)
    return FileSystem(options={"s3": s3} if s3 else None, **settings)


def open_core(**settings: Any) -> Components:
    return components_of(open_filesystem(**settings))


def is_directory(destination: Location) -> bool:
    try:
        existing = destination.find()
    except PermissionError:  # Someone who may only write can still upload.
        return False
    return existing is not None and existing.is_dir


def expand(core: Components, operand: str) -> list[str]:
    """No shell can expand a URL, so an operand with `*` that names nothing itself is a pattern.

    `?` and `[` alone do not make one: they are common in keys, and a wrong guess could delete.
    """
    if "*" not in operand or core.locate(operand).find() is not None:
        return [operand]
    matches = list(tree.glob(core.tasks, core.locate, operand))
    if not matches:
        raise path_error(FileNotFoundError, operand, "Nothing matches the pattern")
    return matches


def refuse_special_directory(operand: str, verb: str) -> None:
    """As coreutils do, refuse the local directories `.`, `..` and `/`."""
    path = from_file_url(from_fsspec_url(operand))
    if "://" not in path and (
        path.rstrip("/").rpartition("/")[2] in (".", "..")
        or (path and os.path.abspath(path).strip("/") == "")
    ):
        raise OSError(errno.EINVAL, f"Refusing to {verb} '.', '..' or '/'", operand)
