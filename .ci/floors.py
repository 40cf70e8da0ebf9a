"""Prints each `name>=version` of pyproject.toml as `name==version`, for pip."""

import re
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
project = settings["project"]
extras = project["optional-dependencies"]
del extras["interop"]  # Peers that only the tests use.
for group in (settings["build-system"]["requires"], project["dependencies"], *extras.values()):
    for requirement in group:
        # A package's own extras come from the tests' usual environment.
        if floor := re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=(.+)", requirement):
            print(f"{floor[1]}=={floor[2]}")
