"""Pins what is public. A line may be added to public_api.txt, and never changed or removed.

A function that gains a keyword-only argument gets a second line, and its first one stays.
`python -m tests.test_public_api` prints the surface as it is now, to merge into the record.
"""

import ast
import dataclasses
import importlib.util
import inspect
import io
import re
from pathlib import Path

import click
import numpy
import pytest

import tffs
from tffs.cli.app import program
from tffs.core import Settings
from tffs.datasets import kinds
from tffs.formats.pickles import Placeholder
from tffs.integrations.fsspec import options
from tffs.integrations.fsspec.filesystem import TffsFileSystem
from tffs.integrations.fsspec.s3 import TffsS3FileSystem
from tffs.testing.base import Fixtures
from tffs_s3.options import S3Options

MODULES = ["tffs", "tffs.datasets", "tffs.gfile", "tffs.plugin", "tffs.testing"]
# It needs torch, so tests/interop/test_dcp.py checks its lines.
DCP = "tffs.integrations.dcp"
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


def exported(*modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def names():
    yield from exported(*MODULES)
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


def parse(line):
    """A signature's name, its keyword-only parameters and the rest. None for any other line."""
    if not (match := re.fullmatch(r"(.*?\w)(\((?!\)\.).*\))", line)):
        return None
    # A default such as <default> is not Python until it is quoted.
    parameters = re.sub(r"(?<==)<[^>]*>", lambda found: repr(found[0]), match[2])
    arguments = ast.parse(f"def f{parameters}: ...").body[0].args
    keywords = [
        (each.arg, default and ast.unparse(default))
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    arguments.kwonlyargs, arguments.kw_defaults = [], []
    return match[1], keywords, ast.unparse(arguments)


def extends(current, earlier):
    """Whether the only difference is new keyword-only parameters that have defaults."""
    if not (new := parse(current)) or not (old := parse(earlier)):
        return False
    (name, keywords, rest), (old_name, old_keywords, old_rest) = new, old
    kept = [(key, default) for key, default in keywords if key in dict(old_keywords) or not default]
    return (name, kept, rest) == (old_name, old_keywords, old_rest)


def broken(recorded, current):
    """The recorded lines that no longer hold."""
    gone = [line for line in recorded if line not in current]
    return [line for line in gone if not any(extends(each, line) for each in current)]


def record():
    return Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_every_public_name_and_signature_is_on_record():
    assert sorted(surface() - set(record())) == []


def test_everything_on_record_still_holds():
    assert broken([line for line in record() if not line.startswith(DCP)], surface()) == []


def test_the_record_is_sorted_and_has_no_repeats():
    assert record() == sorted(set(record()))


@pytest.mark.parametrize(
    ("earlier", "current"),
    [
        ("f()", "f(*, new=None)"),
        ("f(a, b=1)", "f(a, b=1, *, new=0)"),
        ("f(*, a=<default>, b=None)", "f(*, a=<default>, new=<default>, b=None)"),
        ("f(a, **options)", "f(a, *, new=False, **options)"),
        ("f(*paths)", "f(*paths, new='a, b')"),
        ("f().get(self)", "f().get(self, *, new=None)"),
    ],
)
def test_a_signature_may_gain_keyword_only_parameters_with_defaults(earlier, current):
    assert broken([earlier, current], {current}) == []


@pytest.mark.parametrize(
    "current",
    [
        pytest.param("f(a, *, c=2, d=<default>)", id="positional removed"),
        pytest.param("f(a, b=1, *, c=2)", id="keyword removed"),
        pytest.param("f(z, b=1, *, c=2, d=<default>)", id="positional renamed"),
        pytest.param("f(a, b=1, *, z=2, d=<default>)", id="keyword renamed"),
        pytest.param("f(a, b=0, *, c=2, d=<default>)", id="positional default changed"),
        pytest.param("f(a, b=1, *, c=2, d=None)", id="keyword default changed"),
        pytest.param("f(a, b=1, *, c, d=<default>)", id="default removed"),
        pytest.param("f(a, b=1, *, d=<default>, c=2)", id="reordered"),
        pytest.param("f(a, *, b=1, c=2, d=<default>)", id="made keyword-only"),
        pytest.param("f(a, /, b=1, *, c=2, d=<default>)", id="made positional-only"),
        pytest.param("f(a, b=1, new=0, *, c=2, d=<default>)", id="positional added"),
        pytest.param("f(a, b=1, *, c=2, d=<default>, new)", id="required keyword added"),
        pytest.param("g(a, b=1, *, c=2, d=<default>)", id="function renamed"),
        pytest.param("f", id="no longer a function"),
    ],
)
def test_any_other_change_to_a_signature_breaks_the_record(current):
    earlier = "f(a, b=1, *, c=2, d=<default>)"
    assert broken([earlier, current], {current}) == [earlier]


@pytest.mark.parametrize("line", ["tffs.Stat.size", "TFFS_STAT_TTL=5.0", "open_tensors().info()"])
def test_a_line_that_is_gone_breaks_the_record(line):
    assert broken([line], set(record()) - {line}) == [line]


if __name__ == "__main__":
    with_torch = exported(DCP) if importlib.util.find_spec("torch") else ()
    print(*sorted({*surface(), *with_torch}), sep="\n")
