"""The plugin of docs/plugins.md, installed as a package of its own, passes the suite."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.M | re.S)


def build_wheel(directory, module):
    """What the page's pyproject.toml describes. Its build backend would need the network."""
    settings = tomllib.loads(blocks("toml")[0])
    project = settings["project"]
    [module_name] = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["include"]
    stem = f"{project['name'].replace('-', '_')}-{project['version']}"
    [(group, entries)] = project["entry-points"].items()
    metadata = {
        "METADATA": "Metadata-Version: 2.1\nName: {name}\nVersion: {version}".format(**project),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "entry_points.txt": "\n".join([f"[{group}]", *map(" = ".join, entries.items())]),
        "RECORD": "",
    }
    wheel = directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(module_name, module)
        for name, text in metadata.items():
            archive.writestr(f"{stem}.dist-info/{name}", text)
    return wheel


def test_the_documented_plugin_installs_and_conforms(tmp_path):
    module, _, tests = blocks("python")
    (tmp_path / "test_sqlite.py").write_text(tests)
    site = tmp_path / "site"

    def run(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    offline = ["--no-index", "--no-deps", "--disable-pip-version-check"]
    run("pip", "install", *offline, "--target", site, build_wheel(tmp_path, module))
    report = run("pytest", "-q", "-W", "error", "--basetemp", tmp_path / "run", "test_sqlite.py")
    assert int(re.fullmatch(r"(\d+) passed in .*", report.splitlines()[-1])[1]) > 70
