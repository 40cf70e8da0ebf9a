"""One module per row, found by its presence here. Import heavy libraries inside functions."""

import importlib
import pkgutil

from benchmarks.row import Row


def row_names() -> list[str]:
    modules = pkgutil.iter_modules(__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def load_row(name: str) -> Row:
    row: Row = importlib.import_module(f"{__name__}.{name}").row
    return row
