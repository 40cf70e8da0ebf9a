"""Measures the CPU time for which a process holds the GIL. Needs Linux and a C compiler."""

import ctypes
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock


def build_meter(library: Path) -> None:
    source = Path(__file__).with_name("gil_meter.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)


def run_metered(library: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` in a new process, in which `gil_seconds` works."""
    with (
        mock.patch.dict(os.environ, LD_PRELOAD=str(library)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *arguments).result()


def gil_seconds() -> float:
    """The total of all threads, since the first call."""
    read = ctypes.CDLL(None).gil_seconds
    read.restype = ctypes.c_double
    return float(read())
