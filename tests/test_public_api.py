"""Pins what is public. A line may be added to public_api.txt, and never changed or removed.

`python -m tests.test_public_api` prints the surface as it is now.
"""

import dataclasses
import importlib
import inspect
import io
from pathlib import Path

import click
import numpy

import tffs
from tffs.cli.app import program
from tffs.core.settings import Settings
from tffs.datasets import kinds
from tffs.formats.pickles import Placeholder
from tffs.integrations.fsspec import options
from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.s3 import TffsS3FileSystem
from tffs.testing.base import Fixtures
from tffs_s3.options import S3Options

MODULES = ["tffs", "tffs.datasets", "tffs.gfile", "tffs.plugin", "tffs.testing"]
PROTOCOLS = ["__init__", "__enter__", "__getitem__", "__getitems__", "__iter__", "__len__"]


def signature(function):
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif inspect.isclass(value) and name != "tffs.testing.ConformanceSuite":
        ours = [base for base in value.__mro__ if base.__module__.startswith("tffs")]
        members = {key: member for base in ours[::-1] for key, member in vars(base).items()}
        yield name
        yield from (f"{name} requires {key}" for key in getattr(value, "__abstractmethods__", ()))
        if issubclass(value, Exception):
            yield from (
                f"{name} is {base.__name__}"
                for base in value.__mro__[1:-3]
                if base.__name__[0] != "_"
            )
        annotated = {key for base in ours for key in vars(base).get("__annotations__", ())}
        yield from (f"{name}.{key}" for key in annotated - set(members) if key[0] != "_")
        for key, member in members.items():
            if key in PROTOCOLS or not key.startswith("_"):
                yield from describe(f"{name}.{key}", member)
    else:
        yield name


def describe_command(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    if isinstance(command, click.Group):
        for key, inner in command.commands.items():
            yield from describe_command(f"{name} {key}", inner)


def attributes(name, value):
    return (f"{name}.{key}" for key in dir(value) if not key.startswith("_"))


def names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    # Pickles of fsspec filesystems name the class.
    yield from (f"{each.__module__}.{each.__name__}" for each in (TffsFileSystem, TffsS3FileSystem))
    yield from (f"fixture {key}" for key in vars(Fixtures) if not key.startswith("_"))
    yield from (f"tffs.datasets.LineDataset option {key}" for key in kinds._Options.__annotations__)
    yield from describe_command("$ tffs", program)


def returned_objects():
    fs = tffs.FileSystem()
    tffs.save_tensors("memory://public/model.safetensors", {"w": numpy.zeros(1)}, fs=fs)
    with tffs.open_tensors("memory://public/model.safetensors", fs=fs) as tensors:
        for name, kind in (
            ("open_tensors()", type(tensors)),
            ("open_tensors().info()", type(tensors.info("w"))),
            ("load_checkpoint() placeholder", Placeholder),
        ):
            yield from (line for line in describe(name, kind) if "__init__" not in line)
    for mode in ("w", "wb", "rb"):
        with fs.open("memory://public/file", mode) as file:
            usual = io.TextIOWrapper if mode == "w" else io.BufferedIOBase
            name = f"open({mode!r})"
            yield from set(attributes(name, file)) - set(attributes(name, usual))
    with TffsFileSystem().open("memory/public/file") as file:
        name = "fsspec open('rb')"
        yield from set(attributes(name, file)) - set(attributes(name, io.BufferedIOBase))
    yield from attributes("tffs.gfile.stat()", tffs.gfile.stat("memory://public/file"))
    yield from attributes("tffs.plugin.current_attempt()", tffs.plugin.current_attempt())
    yield from attributes("tffs.plugin.Download()", tffs.plugin.Download(None, None))
    yield from (f"metrics() {key}" for key in fs.metrics())


def settings():
    for field in dataclasses.fields(Settings):
        if field.name != "options":
            yield f"TFFS_{field.name.upper()}={field.default}"
    yield from (f"options s3 {field.name}" for field in dataclasses.fields(S3Options))
    with tffs.FileSystem(options={"file": {"cache": True}}):
        yield "options file cache"
    yield from (f"fsspec option {name}" for name in (*options._S3FS_NAMES, *options._TUNING))


def surface():
    return {*names(), *returned_objects(), *settings()}


def test_the_public_names_and_signatures_are_those_on_record():
    recorded = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert sorted(surface()) == recorded


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
