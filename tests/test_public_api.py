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
from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs_s3.options import S3Options

MODULES = ["tffs", "tffs.datasets", "tffs.gfile", "tffs.plugin", "tffs.testing"]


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
        for key, member in members.items():
            if key == "__init__" or not key.startswith("_"):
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


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    fs = tffs.FileSystem()
    tffs.save_tensors("memory://public/model.safetensors", {"w": numpy.zeros(1)}, fs=fs)
    with tffs.open_tensors("memory://public/model.safetensors", fs=fs) as tensors:
        for name, made in (
            ("open_tensors()", tensors),
            ("open_tensors().info()", tensors.info("w")),
        ):
            yield from (line for line in describe(name, type(made)) if "__init__" not in line)
    for mode in ("w", "wb", "rb"):
        with fs.open("memory://public/file", mode) as file:
            added = set(dir(file)) - set(
                dir(io.TextIOWrapper if mode == "w" else io.BufferedIOBase)
            )
            yield from (f"open({mode!r}).{name}" for name in added if not name.startswith("_"))
    yield from (f"metrics() {key}" for key in fs.metrics())
    yield from (f"options s3 {field.name}" for field in dataclasses.fields(S3Options))
    # Pickles of fsspec filesystems name the class.
    yield f"{TffsFileSystem.__module__}.{TffsFileSystem.__name__}"
    yield from describe_command("$ tffs", program)


def test_the_public_names_and_signatures_are_those_on_record():
    recorded = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert sorted(surface()) == recorded


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
