"""The manual defines what is public: it names every export, and all that it names is there."""

import dataclasses
import functools
import importlib
import re

import pytest

import tffs
from tests.support.examples import ROOT
from tffs.cli.app import program
from tffs.core import Settings

MODULES = ["tffs", "tffs.datasets", "tffs.gfile", "tffs.plugin", "tffs.testing"]

# These pages describe the code and its formats, and so name private things too.
INTERNAL = ("architecture.md", "benchmarks.md", "stored-formats.md")
PAGES = [ROOT / "README.md", *(p for p in (ROOT / "docs").rglob("*.md") if p.name not in INTERNAL)]
CODE = "\n".join(
    code for page in PAGES for code in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
)


def undocumented(names):
    return [name for name in names if not re.search(rf"\b{name}\b", CODE)]


@pytest.mark.parametrize("module", MODULES)
def test_every_export_exists_and_is_documented(module):
    module = importlib.import_module(module)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert undocumented(module.__all__) == []


def test_every_setting_and_command_is_documented():
    assert undocumented(field.name for field in dataclasses.fields(Settings)) == []
    assert undocumented(program.commands) == []


def test_every_documented_name_is_exported():
    named = set(re.findall(r"(?<![\w./-])tffs(?:\.\w+)+", CODE))
    for module, names in re.findall(r"^from (tffs[\w.]*) import ([\w, ]+)", CODE, re.MULTILINE):
        named |= {f"{module}.{name.strip()}" for name in names.split(",")}
    assert {"tffs.open", "tffs.datasets.Loader"} <= named
    # The examples check the integrations, some of which need torch. The others name no module.
    others = ("tffs.integrations", "tffs.plugins", "tffs.checksum", "tffs.chunks", "tffs.state")
    missing = []
    for name in sorted(name for name in named if not name.startswith(others)):
        try:
            functools.reduce(getattr, name.split(".")[1:], tffs)
        except AttributeError:
            missing.append(name)
    assert missing == []
