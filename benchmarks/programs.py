"""Programs that are not Python packages, from PATH or from conda-forge."""

import shutil
import subprocess
from pathlib import Path

# A folder of its own, because conda refuses one that holds anything else.
_TOOLS = Path(__file__).resolve().parent.parent / ".tools" / "conda"


def find_program(name: str, package: str | None = None) -> str:
    """Returns the program on PATH or in the checkout's .tools, installing it there if need be."""
    installed, package = _TOOLS / "bin" / name, package or name
    if found := shutil.which(name) or shutil.which(installed):
        return found
    installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if installer is None:
        raise RuntimeError(
            f"Put `{name}` on PATH, or install micromamba, mamba or conda "
            f"so that conda-forge's {package} can be installed into {_TOOLS}"
        )
    action = "install" if (_TOOLS / "conda-meta").is_dir() else "create"
    command = [installer, action, "--yes", "--prefix", str(_TOOLS), "--override-channels"]
    command += ["--channel", "conda-forge", package]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if result.returncode or not installed.exists():
        raise RuntimeError(f"`{' '.join(command)}` failed:\n{result.stdout}{result.stderr}")
    return str(installed)
